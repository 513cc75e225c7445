# LoRA on rows of 65,536 tokens, on sixty-four 141 GB GPUs: eight stages of eight ranks.
# It has not run on a GPU or on these weights. Launch it with accelerate/ddp.yaml.
# By arithmetic, a rank holds at most 10 of the 78 layers with half their experts, which is 101 GB of weights.
version: 1
sp: 8
pp: 8
# Without it, the weights would need twice as many stages, which wait twice as long.
ep: 2
output_dir: outputs/glm-5-lora

model:
  name: zai-org/GLM-5
  dtype: bfloat16
  activation_checkpointing: true

data:
  train: recipes/data/sample.jsonl
  max_length: 65536

lora:
  # On every linear layer but the indexers', which only choose keys and take no gradient.
  rank: 32

train:
  epochs: 1
  # The stages wait for (pp - 1) / (accumulation_steps + pp - 1) of a step.
  accumulation_steps: 64
  learning_rate: 1e-4
  warmup_steps: 10
