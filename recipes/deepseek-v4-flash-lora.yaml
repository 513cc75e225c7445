# LoRA on rows of 65,536 tokens, on sixteen 141 GB GPUs: eight stages of two ranks that share out the experts.
# It has not run on a GPU or on these weights. Launch it with accelerate/ddp.yaml.
# The published weights are quantised, and each stage dequantises its own layers to bf16 as it reads them.
# By arithmetic, a rank holds at most 6 of the 43 layers with half their experts, which is 41 GB of weights.
version: 1
sp: 2
pp: 8
ep: 2
output_dir: outputs/deepseek-v4-flash-lora

model:
  name: deepseek-ai/DeepSeek-V4-Flash
  dtype: bfloat16
  activation_checkpointing: true
  # The first stage holds the layers' inputs of eight micro-batches.
  offload_activations: true

data:
  train: recipes/data/sample.jsonl
  # The model has no chat template of its own.
  chat_template: recipes/deepseek-v4.jinja
  max_length: 65536

lora:
  rank: 32

train:
  epochs: 1
  # The stages wait for (pp - 1) / (accumulation_steps + pp - 1) of a step.
  accumulation_steps: 32
  learning_rate: 1e-4
  warmup_steps: 10
