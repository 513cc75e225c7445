# Rows of 65,536 tokens on eight 80 GB GPUs: two replicas of four ranks.
# It has not run on a GPU or on these weights.
# By arithmetic, a rank holds 34 GB of fp32 weights, gradients and AdamW state: see docs/scaling.md.
#   seqshard train recipes/qwen3-vl-2b.yaml --ranks 8
version: 1
sp: 4
output_dir: outputs/qwen3-vl-2b

model:
  name: Qwen/Qwen3-VL-2B-Instruct
  activation_checkpointing: true

data:
  train: recipes/data/vision/sample.jsonl
  max_length: 65536
  workers: 2

vision:
  image_pixels: 1310720  # 1,280 tokens
  frame_pixels: 196608  # 192 tokens for each pair of frames
  video_fps: 2
  max_frames: 512

train:
  epochs: 1
  learning_rate: 1e-5
  warmup_steps: 10
  mixed_precision: bf16
