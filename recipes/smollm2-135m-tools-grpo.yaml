# Learns to call a tool for a product, and to answer with its result. Small enough for two CPU ranks.
version: 1
method: grpo
sp: 2
output_dir: outputs/smollm2-135m-tools-grpo

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  # This model was not tuned for tools, so it needs a template that has them, and an example in each prompt.
  train: recipes/data/products/prompts-train.jsonl
  eval: recipes/data/products/prompts-eval.jsonl
  chat_template: recipes/chatml.jinja
  max_length: 1024

lora:
  rank: 16

rl:
  tools: [recipes.tools:multiply]
  reward_functions: [recipes.rewards:correct]
  num_samples: 4
  max_new_tokens: 80
  temperature: 0.7

train:
  batch_size: 4
  learning_rate: 5e-4
  schedule: constant
