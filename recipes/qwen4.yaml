# Rows of 262,144 tokens on eight 80 GB GPUs: one replica of eight ranks. The chats may have images and video.
# It has not run on a GPU or on these weights. For speed, install the flash-linear-attention extra.
# The sizes are planned for the dense model of transformers' default config. For another, run seqshard plan on this file.
#   seqshard train recipes/qwen4.yaml --ranks 8
version: 1
sp: 8
sharding: fsdp2
output_dir: outputs/qwen4

model:
  name: Qwen/Qwen4
  dtype: bfloat16
  activation_checkpointing: true

data:
  train: recipes/data/vision/sample.jsonl
  max_length: 262144
  workers: 2

vision:
  freeze_tower: true
  image_pixels: 1310720  # 1,280 tokens

train:
  epochs: 1
  learning_rate: 1e-5
  warmup_steps: 10
