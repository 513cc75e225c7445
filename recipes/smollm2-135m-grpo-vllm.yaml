# GRPO with its responses sampled by a vLLM server, which gets the adapter after each step. Start that first, on a GPU
# of its own and a private network, and wait until its /health answers:
#
#   VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 CUDA_VISIBLE_DEVICES=1 \
#     vllm serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1 --logprobs-mode processed_logprobs \
#     --enable-lora --max-lora-rank 16
version: 1
method: grpo
output_dir: outputs/smollm2-135m-grpo-vllm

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
  overlap_steps: 1

vllm:
  url: http://127.0.0.1:8000

train:
  batch_size: 4
  learning_rate: 5e-4
  schedule: constant
