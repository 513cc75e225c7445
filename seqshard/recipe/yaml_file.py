"""Read a recipe's YAML file, with its numbers and dates left as text."""

import json
from pathlib import Path
from typing import Any

import yaml

from seqshard.errors import RecipeError, one_line, shortened

MAX_BYTES, MAX_VALUES, MAX_NESTING = 2**20, 20_000, 20


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return _read(path)
    except RecipeError as error:
        raise RecipeError(one_line(str(error))) from None


def read_value(text: str) -> Any:
    """Raises `yaml.YAMLError`."""
    _check_size(text)
    return yaml.load(text, _Loader)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise RecipeError(f"{path}: {error.strerror}. Give the path of a YAML recipe.") from None
    if len(content) > MAX_BYTES:
        raise RecipeError(f"{path}: it has more than {MAX_BYTES:,} bytes. Give the path of a YAML recipe.")
    try:
        settings = read_value(text := content.decode(json.detect_encoding(content)))
    except yaml.MarkedYAMLError as error:
        raise RecipeError(f"{path}, {_where_and_why(error, text)}. Fix the YAML there.") from None
    except (yaml.YAMLError, OverflowError, ValueError):
        raise RecipeError(f"{path} cannot be read as YAML. Save it as plain UTF-8 text.") from None
    if not isinstance(settings, dict):
        raise RecipeError(f"{path} holds no keys. docs/recipes.md shows a recipe.")
    return settings


def _where_and_why(error: Any, text: str) -> str:
    """What PyYAML cannot scan is quoted with the line before, which shows a tab or a no-break space in either."""
    if not isinstance(error, yaml.scanner.ScannerError):
        return f"line {error.problem_mark.line + 1}: {error.problem}"
    mark: Any = error.context_mark or error.problem_mark  # where the token starts
    quoted = "\n".join(shortened(one, 80) for one in text.splitlines()[max(mark.line - 1, 0) : mark.line + 1])
    return f"line {mark.line + 1}: {error.problem} in {quoted!r}"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML would keep the last of two equal keys without a word."""
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _as_text(loader: _Loader, node: Any) -> str:
    return loader.construct_scalar(node)


def _true_false_or_text(loader: _Loader, node: Any) -> bool | str:
    text = _as_text(loader, node)
    return {"true": True, "false": False}.get(text.lower(), text)


# Text is left for the key's own type to read. To PyYAML, 010 is eight, and neither no nor 2026-01-31 is a folder.
_Loader.add_constructor("tag:yaml.org,2002:bool", _true_false_or_text)
for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_text)


def _check_size(text: str) -> None:
    """Before anything is built: a few lines of aliases can stand for billions of values."""
    count = 0
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            sizes[event.anchor] = MAX_VALUES  # for an alias inside its own anchor
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = count - before
        count += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if count > MAX_VALUES or len(opened) > MAX_NESTING:
            problem = f"it has more than {MAX_VALUES:,} values with its aliases written out, or {MAX_NESTING} levels"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
