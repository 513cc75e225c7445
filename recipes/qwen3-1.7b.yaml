# Rows of 32,768 tokens on eight GPUs: two replicas of four ranks. It has not run on a GPU or on these weights.
#   seqshard train recipes/qwen3-1.7b.yaml --ranks 8
version: 1
sp: 4
output_dir: outputs/qwen3-1.7b

model:
  name: Qwen/Qwen3-1.7B
  activation_checkpointing: true

data:
  train: recipes/data/sample.jsonl
  max_length: 32768

train:
  epochs: 1
  accumulation_steps: 2
  learning_rate: 1e-5
  warmup_steps: 10
  mixed_precision: bf16
