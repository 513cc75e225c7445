# Rows of 16,384 tokens on eight 80 GB GPUs: four replicas of two ranks.
# It has not run on a GPU or on these weights.
# By arithmetic, a rank holds 43 GB of weights, gradients and optimizer state: see docs/scaling.md.
#   seqshard train recipes/qwen2.5-vl-7b-sp2.yaml --ranks 8
version: 1
sp: 2
output_dir: outputs/qwen2.5-vl-7b-sp2

model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  dtype: bfloat16
  activation_checkpointing: true

data:
  train: recipes/data/vision/sample.jsonl
  max_length: 16384
  workers: 2

vision:
  freeze_tower: true
  image_pixels: 1003520  # 1,280 tokens
  frame_pixels: 150528  # 192 tokens for each pair of frames
  video_fps: 2
  max_frames: 128

train:
  epochs: 1
  learning_rate: 1e-5
  warmup_steps: 10
