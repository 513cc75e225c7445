# Rows of 32,768 tokens on eight 80 GB GPUs: four replicas of two ranks.
# It has not run on a GPU or on these weights.
# By arithmetic, a rank holds 54 GB of weights, gradients and optimizer state: see docs/scaling.md.
#   seqshard train recipes/glm-4.1v-9b.yaml --ranks 8
version: 1
sp: 2
output_dir: outputs/glm-4.1v-9b

model:
  name: zai-org/GLM-4.1V-9B-Thinking
  dtype: bfloat16
  activation_checkpointing: true

data:
  train: recipes/data/vision/sample.jsonl
  max_length: 32768
  workers: 2

vision:
  freeze_tower: true
  image_pixels: 1003520  # 1,280 tokens
  frame_pixels: 150528  # 192 tokens for each pair of frames
  video_fps: 2
  max_frames: 256

train:
  epochs: 1
  learning_rate: 1e-5
  warmup_steps: 10
