# Rows of 32,768 tokens on 128 GPUs of 141 GB: 32 replicas of four ranks. Each 16 ranks share out the experts.
# It has not run on a GPU or on these weights. Launch it on sixteen nodes, as slurm.sh does.
# The published weights are in FP8, and each rank dequantises its own shard as it reads it.
# By arithmetic, a rank holds 84 GB of weights, gradients and optimizer state: see docs/scaling.md.
version: 1
sp: 4
# Without it, FSDP2 would gather 22 GB of experts for each layer, and their gradient would not fit beside them.
ep: 16
sharding: fsdp2
output_dir: outputs/deepseek-v3

model:
  name: deepseek-ai/DeepSeek-V3
  dtype: bfloat16
  activation_checkpointing: true

data:
  train: recipes/data/sample.jsonl
  max_length: 32768

moe:
  # The model has no load-balancing loss. A bias keeps the experts' loads even, and with them the ranks'.
  bias_update_rate: 0.001

train:
  epochs: 1
  learning_rate: 5e-6
  warmup_steps: 10
