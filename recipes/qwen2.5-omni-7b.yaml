# Chats with audio, in rows of 32,768 tokens on eight 80 GB GPUs: two replicas of four ranks.
# The thinker trains, and is saved with the talker and the vocoder as they came.
# The data has no image or video, so the vision encoder is frozen.
# It has not run on a GPU or on these weights.
#   seqshard train recipes/qwen2.5-omni-7b.yaml --ranks 8
version: 1
sp: 4
sharding: fsdp2
output_dir: outputs/qwen2.5-omni-7b

model:
  name: Qwen/Qwen2.5-Omni-7B
  activation_checkpointing: true

data:
  train: recipes/data/audio/sample.jsonl
  max_length: 32768
  workers: 2

vision:
  video_sound: false  # true also gives the model the sound of each video

train:
  epochs: 1
  learning_rate: 1e-5
  warmup_steps: 10
  mixed_precision: bf16
