# Rows of 32,768 tokens on eight 80 GB GPUs: two replicas of four ranks.
# It has not run on a GPU or on these weights.
# By arithmetic, a rank holds 46 GB of weights, gradients and optimizer state: see docs/scaling.md.
#   seqshard train recipes/qwen2.5-vl-7b-sp4.yaml --ranks 8
version: 1
sp: 4
output_dir: outputs/qwen2.5-vl-7b-sp4

model:
  name: Qwen/Qwen2.5-VL-7B-Instruct
  dtype: bfloat16
  activation_checkpointing: true

data:
  train: recipes/data/vision/sample.jsonl
  max_length: 32768
  workers: 2

vision:
  image_pixels: 1003520  # 1,280 tokens
  frame_pixels: 150528  # 192 tokens for each pair of frames
  video_fps: 2
  max_frames: 256

train:
  epochs: 1
  learning_rate: 1e-5
  warmup_steps: 10
