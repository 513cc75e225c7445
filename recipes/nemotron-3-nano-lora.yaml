# LoRA on rows of 262,144 tokens, on eight 80 GB GPUs: one replica of eight ranks.
# It has not run on a GPU or on these weights. For speed, install the flash-linear-attention extra.
#   seqshard train recipes/nemotron-3-nano-lora.yaml --ranks 8
version: 1
sp: 8
sharding: fsdp2
output_dir: outputs/nemotron-3-nano-lora

model:
  name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  dtype: bfloat16
  activation_checkpointing: true

data:
  train: recipes/data/sample.jsonl
  max_length: 262144

lora:
  # On every linear layer but Mamba's out_proj, which PEFT refuses. The routed experts are no linear layers.
  rank: 32

train:
  epochs: 1
  learning_rate: 1e-4
  warmup_steps: 10
