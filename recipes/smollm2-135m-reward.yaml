# Learns to score the short, right answer to a sum highest. Small enough for two CPU ranks.
version: 1
method: reward
sp: 2
output_dir: outputs/smollm2-135m-reward

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: recipes/data/sums/pairs-train.jsonl
  eval: recipes/data/sums/pairs-eval.jsonl
  max_length: 1024

reward:
  center_coefficient: 0.01

train:
  batch_size: 4
  learning_rate: 2e-5
  schedule: linear
