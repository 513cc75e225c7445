# Rows of 65,536 tokens on eight 80 GB GPUs: one replica of eight ranks. The chats may have images and video.
# It has not run on a GPU or on these weights. For speed, install the flash-linear-attention extra.
# By arithmetic, a rank holds 50 GB of weights, gradients and optimizer state: see docs/scaling.md.
#   seqshard train recipes/qwen3.5-9b.yaml --ranks 8
version: 1
sp: 8
output_dir: outputs/qwen3.5-9b

model:
  name: Qwen/Qwen3.5-9B
  dtype: bfloat16
  activation_checkpointing: true

data:
  train: recipes/data/vision/sample.jsonl
  max_length: 65536
  workers: 2

vision:
  freeze_tower: true
  image_pixels: 1310720  # 1,280 tokens
  frame_pixels: 196608  # 192 tokens for each pair of frames
  video_fps: 2
  max_frames: 512

train:
  epochs: 1
  learning_rate: 1e-5
  warmup_steps: 10
