#!/usr/bin/env bash
# Run the tests on the oldest dependencies that pyproject.toml admits: scripts/test-oldest.sh [PYTEST ARGUMENTS]
# They go into .venv-oldest. Some have no wheels for a Python after 3.11; PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."

oldest=$("${PYTHON:-python3}" - << 'END'
import re, tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
for requirement in project["dependencies"] + project["optional-dependencies"]["vision"]:
    print(re.match(r"([\w.-]+)>=([\d.]+)", requirement).expand(r"\1==\2"))
END
)
# shellcheck disable=SC2086  # one word for each requirement
VENV=.venv-oldest scripts/setup.sh vision $oldest "pytest>=8" pytest-xdist

PATH="$PWD/.venv-oldest/bin:$PATH" exec python -m pytest -m "not extras and not hub and not recent" "$@"
