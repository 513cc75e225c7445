#!/usr/bin/env bash
# Fine-tune SmolLM2-135M-Instruct at sp=2 on Python's docstrings: scripts/demo.sh [KEY=VALUE]...
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh

# Two ranks need two GPUs, so a machine with one trains on its CPU.
if .venv/bin/python -c 'import sys, torch; sys.exit(torch.accelerator.device_count() != 1)'; then
    export ACCELERATE_USE_CPU=1
fi
run=outputs/demo-$(date +%Y%m%d-%H%M%S)
.venv/bin/python scripts/docstring_chats.py "$run"
exec .venv/bin/seqshard train recipes/smollm2-135m.yaml --ranks 2 \
    data.train="$run/train.jsonl" data.eval="$run/eval.jsonl" train.max_steps=10 output_dir="$run/model" "$@"
