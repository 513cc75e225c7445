# Rows of 65,536 tokens of text on eight 141 GB GPUs: two replicas of four ranks.
# It has not run on a GPU or on these weights. For speed, install the flash-linear-attention extra.
# By arithmetic, a rank holds 70 GB of weights, gradients and optimizer state: see docs/scaling.md.
#   seqshard train recipes/qwen3.5-35b-a3b.yaml --ranks 8
version: 1
sp: 4
sharding: fsdp2
output_dir: outputs/qwen3.5-35b-a3b

model:
  name: Qwen/Qwen3.5-35B-A3B
  dtype: bfloat16
  activation_checkpointing: true

data:
  train: recipes/data/sample.jsonl
  max_length: 65536

vision:
  freeze_tower: true

moe:
  balance_coefficient: 0.001

train:
  epochs: 1
  learning_rate: 1e-5
  warmup_steps: 10
