# Small enough for two CPU ranks. Point data.train at your own chat file.
version: 1
sp: 2
output_dir: outputs/smollm2-135m

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: recipes/data/sample.jsonl
  max_length: 1024

train:
  epochs: 1
  learning_rate: 1e-4
  schedule: linear
