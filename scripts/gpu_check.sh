#!/usr/bin/env bash
# Check seqshard on one GPU within 10 minutes, with no network and no install: scripts/gpu_check.sh [STAGE]... [OPTIONS]
# Beforehand, on a connected machine: scripts/gpu_check.sh wheels --python 3.12
# PYTHON chooses the interpreter. The default is .venv's if there is one, and else python3.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

python=python3
[[ -x $root/.venv/bin/python ]] && python=$root/.venv/bin/python
python=${PYTHON:-$python}
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
    echo "seqshard needs Python 3.11 or later. Set PYTHON to one." >&2
    exit 2
fi
module=gpu_check
if [[ ${1:-} == wheels ]]; then
    module=gpu_check.wheels
    shift
fi
PYTHONPATH=$root/scripts:$root${PYTHONPATH:+:$PYTHONPATH} exec "$python" -m "$module" "$@"
