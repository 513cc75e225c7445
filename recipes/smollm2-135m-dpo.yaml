# Learns to prefer the short, right answer to a sum. Small enough for two CPU ranks.
version: 1
method: dpo
sp: 2
output_dir: outputs/smollm2-135m-dpo

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: recipes/data/sums/pairs-train.jsonl
  eval: recipes/data/sums/pairs-eval.jsonl
  max_length: 1024

dpo:
  beta: 0.1

train:
  batch_size: 4
  learning_rate: 5e-6
  schedule: linear
