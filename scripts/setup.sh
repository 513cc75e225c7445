#!/usr/bin/env bash
# Make .venv and install the checkout into it: scripts/setup.sh [EXTRA [FURTHER REQUIREMENTS]]
# It does nothing when that is already done for this pyproject.toml. PYTHON chooses the interpreter, VENV another folder.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=${VENV:-.venv}
extra=${1:-}
stamp=$venv/.installed${extra:+-$extra}
wanted="$PWD $(cksum < pyproject.toml)${2:+ ${*:2}}"
[[ -f $stamp && $(< "$stamp") == "$wanted" ]] && exit 0

if [[ ! -x $venv/bin/pip ]]; then
    python=${PYTHON:-python3}
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "seqshard needs Python 3.11 or later. Set PYTHON to one." >&2
        exit 1
    fi
    "$python" -m venv "$venv"
fi
echo "Installing into $venv; the first time takes a few minutes." >&2
if ! "$venv/bin/python" -m pip install --no-compile --editable ".${extra:+[$extra]}" "${@:2}" &> "$venv/install.log"; then
    tail -n 40 "$venv/install.log" >&2
    exit 1
fi
# pip would compile on one core, and the packages' own tests too. Some ship templates that are not valid Python.
"$venv/bin/python" -m compileall -qq -j 0 -x '/tests?/' "$venv/lib" seqshard || true
echo "$wanted" > "$stamp"
