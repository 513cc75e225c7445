# Learns to answer a sum rightly and briefly. Small enough for two CPU ranks.
version: 1
method: ppo
sp: 2
output_dir: outputs/smollm2-135m-ppo

model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: recipes/data/sums/prompts-train.jsonl
  eval: recipes/data/sums/prompts-eval.jsonl
  max_length: 1024

lora:
  rank: 16

rl:
  reward_functions: [recipes.rewards:correct, recipes.rewards:brief]
  reward_weights: [1, 0.5]
  num_samples: 4
  max_new_tokens: 16
  kl_coefficient: 0.01

ppo:
  value_learning_rate: 1e-3

train:
  batch_size: 4
  learning_rate: 5e-4
  schedule: constant
