"""Read a recipe's YAML, as people save it and within limits."""

import errno
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from seqshard.trainer.recipe import Recipe, RecipeError, make_recipe
from seqshard.wording import one_line

MAX_BYTES, MAX_VALUES, MAX_NESTING = 2**20, 20_000, 20


def is_recipe(name: str | os.PathLike[str]) -> bool:
    """For a command that takes either a model or a recipe."""
    return Path(name).suffix.lower() in (".yaml", ".yml")


def load_recipe(path: Path, overrides: Sequence[str] = ()) -> Recipe:
    try:
        return make_recipe(_read(path), overrides, str(path))
    except RecipeError as error:
        raise RecipeError(one_line(str(error))) from None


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


def _as_text(loader: _Loader, node: Any) -> Any:
    return loader.construct_scalar(node)


# These stay text, which the key's own type then reads. To YAML, 010 is eight and 2026-01-31 is no folder.
for _kind in ("int", "float", "timestamp"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _as_text)


def _check_size(text: bytes) -> None:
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


def _invisible_cause(text: bytes, line: int) -> str | None:
    """What came along when the recipe was copied, on the line of an error or the one before."""
    lines = text.decode().splitlines()
    if any(one.startswith("```") for one in lines):
        return "it has a Markdown code fence"
    near = "".join(one.partition("#")[0] for one in lines[max(line - 1, 0) : line + 1])
    causes = {"\t": "a tab", "\xa0": "a no-break space"}
    return next((f"it has {name} where YAML needs spaces" for mark, name in causes.items() if mark in near), None)


def _read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) > MAX_BYTES:
            raise OSError(errno.EFBIG, f"it has more than {MAX_BYTES:,} bytes")
        text = text.decode(json.detect_encoding(text)).encode()
        _check_size(text)
        settings = yaml.load(text, _Loader)
    except OSError as error:
        raise RecipeError(f"{path}: {error.strerror}. Give the path of a YAML recipe.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        problem = _invisible_cause(text, line) or error.problem
        raise RecipeError(f"{path}, line {line + 1}: {problem}. Mend the YAML there.") from None
    except (yaml.YAMLError, KeyError, RecursionError, ValueError):
        raise RecipeError(f"{path} cannot be read as YAML. Save it as plain UTF-8 text.") from None
    if not isinstance(settings, dict):
        raise RecipeError(f"{path} holds no keys. docs/recipes.md shows a recipe.")
    return settings
