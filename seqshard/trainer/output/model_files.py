"""Which of a run's inputs lie where it writes, also by way of symbolic links."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

# What saving a model may write or remove: its weights and configs, a tokenizer, and what is kept of its source.
SAVED_FILE = re.compile(
    r"(\w+_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|value_head\.safetensors"
    r"|tokenizer\.(json|model.*)|(special_tokens_map|added_tokens|vocab|tekken|trainer_state)\.json|spiece\.model"
    r"|(vocab|merges)\.txt|chat_template\.(jinja|json)|additional_chat_templates|custom_generate"
    r"|training_args\.bin|README\.md|model\.unfinished|_base-\w+"
)


def model_folder(name: str) -> Path | None:
    """`name` itself, or a Hub model's newest snapshot in the cache. It needs no network."""
    if os.path.isdir(name):
        return Path(name)
    for mark in ("config.json", "adapter_config.json"):
        with suppress(HFValidationError):
            if isinstance(found := try_to_load_from_cache(name, mark), str):
                return Path(found).parent
    return None


def weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])


def model_paths(name: str) -> list[Path]:
    """A model's folder and the files in it. Those of an adapter's base model too, which it goes on needing."""
    paths: list[Path] = []
    while (folder := model_folder(name)) is not None and folder not in paths:
        paths += [folder, *(path for path in folder.iterdir() if not path.is_dir())]
        with suppress(OSError, ValueError, KeyError, TypeError):
            name = str(json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"])
    return paths


def entries_used(folder: Path, inputs: Iterable[Path]) -> set[str]:
    """The names in `folder` that one of `inputs` is, lies in, or is reached through."""
    if not folder.is_dir():
        return set()
    steps = {step for path in inputs if os.path.exists(path) for step in _steps(path.absolute())}
    home = {parent for parent in {step.parent for step in steps} if parent.samefile(folder)}
    # A run also writes through a link to a folder.
    linked = {path.name for path in folder.iterdir() if path.is_symlink() and path.is_dir() and path.resolve() in steps}
    return linked | {step.name for step in steps if step.parent in home}


def _steps(path: Path) -> Iterator[Path]:
    """Each directory entry that opening `path` looks up, under its parent's real path."""
    for part in (path, *path.parents):
        yield (step := part.parent.resolve() / part.name)
        if step.is_symlink():
            yield from _steps(step.parent / step.readlink())
