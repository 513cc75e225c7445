# The hooks use the ruff and mypy in .venv, as .ci/run does. Make it first: scripts/setup.sh dev
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(seqshard/.*\.py|pyproject\.toml)$
        pass_filenames: false
