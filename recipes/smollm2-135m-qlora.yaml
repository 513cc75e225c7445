# QLoRA: learns to answer a sum briefly, with the base model in 4 bits. Small enough for two CPU ranks.
# It needs the bitsandbytes extra.
version: 1
sp: 2
output_dir: outputs/smollm2-135m-qlora

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  quantization: nf4

data:
  train: recipes/data/sums/chats-train.jsonl
  eval: recipes/data/sums/chats-eval.jsonl
  max_length: 512

lora:
  rank: 8

train:
  learning_rate: 5e-4
  schedule: linear
