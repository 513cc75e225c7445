# The base model learns to chat from its instruction-tuned sibling. Small enough for two CPU ranks.
# With distill.on_policy and prompts as data, it would learn on its own answers.
version: 1
method: distill
sp: 2
output_dir: outputs/smollm2-135m-distill

model:
  name: HuggingFaceTB/SmolLM2-135M

distill:
  teacher: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  train: recipes/data/sums/chats-train.jsonl
  eval: recipes/data/sums/chats-eval.jsonl
  chat_template: recipes/chatml.jinja
  max_length: 512

train:
  learning_rate: 1e-4
  schedule: linear
