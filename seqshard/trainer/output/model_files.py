"""A model as a folder of files: where a name leads, which files hold weights, and how a new model replaces the old."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id

from seqshard.atomic import flush, removed_on_error
from seqshard.trainer.output.disk import UNFINISHED, files_in, make_empty, writing

UNFINISHED_MODEL = f"model{UNFINISHED}"
BASE_QUANTIZATION = "base_quantization_config.json"
"""Beside an adapter whose base was quantised as it loaded, which PEFT does not record."""
# Each file that says "a model is here", and the weights that it stands for.
_MODEL_MARKS = {
    "config.json": re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"),
    "adapter_config.json": re.compile(rf"adapter_model\.safetensors|{re.escape(BASE_QUANTIZATION)}"),
}
# What saving a model may write or remove: its weights and configs, a tokenizer, and what is kept of its source.
SAVED_FILE = re.compile(
    r"(\w+_)?config\.json|(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|value_head\.safetensors"
    r"|tokenizer\.(json|model.*)|(special_tokens_map|added_tokens|vocab|tekken|trainer_state)\.json|spiece\.model"
    r"|(vocab|merges)\.txt|chat_template\.(jinja|json)|additional_chat_templates|custom_generate"
    r"|training_args\.bin|spk_dict\.pt|README\.md|model\.unfinished|_base-\w+"
)


def model_folder(name: str, revision: str | None = None) -> Path | None:
    """`name` itself, or a Hub model's snapshot in the cache. It needs no network.

    Of several snapshots it is one that has weights: that of `revision`, or of the main branch, or else the newest.
    """
    if os.path.isdir(name):
        return Path(name)
    try:
        validate_repo_id(name)
    except HFValidationError:
        return None
    commit = cached_commit(name, revision or "main")
    return max(
        filter(holds_model, _repository(name).glob("snapshots/*")),
        key=lambda one: (bool(weight_files(one)), one.name == commit, one.stat().st_mtime),
        default=None,
    )


def cached_commit(name: str, revision: str) -> str:
    """The commit that a Hub model's branch or tag stood for when it was last loaded. A commit stands for itself."""
    return ref.read_text().strip() if (ref := _repository(name) / "refs" / revision).is_file() else revision


def _repository(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"


def weight_files(folder: Path) -> list[Path]:
    return sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")])


def model_paths(name: str, revision: str | None = None) -> list[Path]:
    """A model's folder and the files in it. Those of an adapter's base model too, which it goes on needing."""
    paths: list[Path] = []
    while (folder := model_folder(name, revision)) is not None and folder not in paths:
        paths += [folder, *(path for path in folder.iterdir() if not path.is_dir())]
        with suppress(OSError, ValueError, KeyError, TypeError):
            name = str(json.loads((folder / "adapter_config.json").read_bytes())["base_model_name_or_path"])
    return paths


def holds_model(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _MODEL_MARKS)


def remove_model(folder: Path, mark: str) -> None:
    (folder / mark).unlink(missing_ok=True)
    for path in folder.iterdir():
        if _MODEL_MARKS[mark].fullmatch(path.name):
            path.unlink()


@contextmanager
def new_model(folder: Path, name: str | None = None) -> Iterator[Path]:
    """Gives a place to write a model, whose files then move into `folder`.

    The config goes first and arrives last, so a folder that has one has the weights that belong to it.
    """
    staging = folder / UNFINISHED_MODEL
    with writing(folder, name):
        with removed_on_error(staging):
            make_empty(staging)
            yield staging
            flush(*files_in(staging))
        _move_model(staging, folder)


def _move_model(staging: Path, folder: Path) -> None:
    files = files_in(staging, links=True)
    for path in files:
        if path.name in _MODEL_MARKS and (home := (folder / path.relative_to(staging)).parent).is_dir():
            remove_model(home, path.name)
    if (staging / "chat_template.jinja").exists():  # a processor would prefer an earlier save's legacy file
        (folder / "chat_template.json").unlink(missing_ok=True)
    for path in sorted(files, key=lambda path: (path.name in _MODEL_MARKS, path.parent == staging)):
        target = folder / path.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        path.replace(target)
    flush(folder)
    shutil.rmtree(staging)
