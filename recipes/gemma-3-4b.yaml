# Chats with images, in rows of 32,768 tokens on eight 80 GB GPUs: two replicas of four ranks.
# It has not run on a GPU or on these weights. Accept the model's licence on the Hub first.
#   seqshard train recipes/gemma-3-4b.yaml --ranks 8
version: 1
sp: 4
sharding: fsdp2
output_dir: outputs/gemma-3-4b

model:
  name: google/gemma-3-4b-it
  activation_checkpointing: true

data:
  train: recipes/data/vision/images.jsonl
  max_length: 32768
  workers: 2

vision:
  freeze_tower: false  # true trains only the language model

train:
  epochs: 1
  learning_rate: 1e-5
  warmup_steps: 10
  mixed_precision: bf16
