# LoRA on rows of 32,768 tokens on eight 80 GB GPUs: one replica of eight ranks.
# It has not run on a GPU or on these weights.
# By arithmetic, a rank holds 19 GB of weights, gradients and optimizer state: see docs/scaling.md.
#   seqshard train recipes/qwen2.5-72b-lora.yaml --ranks 8
version: 1
sp: 8
sharding: fsdp2
output_dir: outputs/qwen2.5-72b-lora

model:
  name: Qwen/Qwen2.5-72B-Instruct
  dtype: bfloat16
  activation_checkpointing: true

data:
  train: recipes/data/sample.jsonl
  max_length: 32768

lora:
  rank: 16

train:
  epochs: 1
  learning_rate: 1e-4
  warmup_steps: 10
  save_steps: 100
