"""The JSON file of figures. A run replaces the cases that it measures, and keeps the others."""

import json
from pathlib import Path
from typing import Any

FORMAT = 1


def load(path: Path) -> dict[str, Any]:
    """Each case's record, by name."""
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_text())
    except (OSError, ValueError):
        content = None
    if not isinstance(content, dict) or content.get("format") != FORMAT:
        raise ValueError(f"{path} is not a file of benchmark figures in format {FORMAT}. Choose another file.")
    return content["cases"]


def save(path: Path, name: str, record: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.partial")
    draft.write_text(json.dumps({"format": FORMAT, "cases": load(path) | {name: record}}, indent=1) + "\n")
    # A run that is cut off here keeps the old file intact.
    draft.replace(path)
