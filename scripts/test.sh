#!/usr/bin/env bash
# Run the tests: scripts/test.sh [--quick] [PYTEST ARGUMENTS]
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev

if [[ ${1:-} == --quick ]]; then
    shift
    set -- -m "not slow" "$@"
fi
# DeepSpeed looks for ninja on PATH.
PATH="$PWD/.venv/bin:$PATH" exec python -m pytest "$@"
