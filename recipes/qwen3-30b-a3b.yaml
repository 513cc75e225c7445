# Rows of 32,768 tokens on eight 80 GB GPUs: one replica of eight ranks, in pairs that share out the experts.
# It has not run on a GPU or on these weights.
# By arithmetic, a rank holds 61 GB of weights, gradients and optimizer state: see docs/scaling.md.
#   seqshard train recipes/qwen3-30b-a3b.yaml --ranks 8
version: 1
sp: 8
# With 4,096 tokens on a rank, a layer's work would not hide the gathering of all its experts.
ep: 2
sharding: fsdp2
output_dir: outputs/qwen3-30b-a3b

model:
  name: Qwen/Qwen3-30B-A3B
  dtype: bfloat16
  activation_checkpointing: true

data:
  train: recipes/data/sample.jsonl
  max_length: 32768

moe:
  balance_coefficient: 0.001

train:
  epochs: 1
  learning_rate: 1e-5
  warmup_steps: 10
