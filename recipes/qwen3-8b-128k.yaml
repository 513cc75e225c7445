# Extends Qwen3-8B's context to 131,072 tokens on eight 80 GB GPUs: one replica of eight ranks.
# It has not run on a GPU or on these weights. Point data.train at documents of about that length.
#   seqshard train recipes/qwen3-8b-128k.yaml --ranks 8
version: 1
sp: 8
sharding: fsdp2
output_dir: outputs/qwen3-8b-128k

model:
  name: Qwen/Qwen3-8B
  dtype: bfloat16
  rope_scaling: yarn
  config:
    # Qwen3 was pretrained on this length, though its config says 40,960. The factor is then 4.
    max_position_embeddings: 32768
  activation_checkpointing: true

data:
  train: recipes/data/sample.jsonl
  max_length: 131072

train:
  epochs: 1
  learning_rate: 1e-5
  warmup_steps: 10
