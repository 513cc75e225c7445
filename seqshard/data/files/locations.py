"""Find the data that a name stands for: a file, a folder, a pattern, or a dataset of the `datasets` library."""

import glob
import mimetypes
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from seqshard.data.digests import digest_of, files_digest
from seqshard.data.files.hub import Choice, HubDataset, is_dataset_folder
from seqshard.data.files.readers import KINDS, PLAIN_TEXT, TRAJECTORY, DataFile, identify
from seqshard.data.files.records import Record, in_order
from seqshard.data.files.text_files import COMPRESSIONS
from seqshard.data.formats.sft import Schema
from seqshard.errors import DataError

_HUB_NAME = re.compile(r"[\w-][\w.-]*(/[\w.-]+)?")
_MEDIA_SUFFIXES = (".webp", ".mkv", ".flac", ".ogg", ".m4a")
"""Those that `mimetypes` knows only from a system's own tables."""
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e)(\.\w+)?|dataset_infos?\.json|thumbs\.db|desktop\.ini|_success|_seqshard\.\w+", re.IGNORECASE
)
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|eval|dev)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Files:
    files: tuple[DataFile, ...]
    passed_over: int = 0

    def records(self, seed: int | None) -> Iterator[Record]:
        for file in in_order(self.files, seed):
            yield from file.records()

    def identity(self, full: bool) -> str:
        """Changes with the content. Unless `full`, only what is cheap to read is looked at."""
        content = files_digest((file.path for file in self.files), full)
        # Checkpoints hold the short form. The token cache must also see a name that has changed the separator.
        return digest_of(content, [(file.layout, file.details) if full else file.layout for file in self.files])

    def describe(self) -> str:
        kinds = Counter(f"{file.layout} ({file.details})" if file.details else file.layout for file in self.files)
        found = ", ".join(kind if len(self.files) == 1 else f"{n:,} file(s) of {kind}" for kind, n in kinds.items())
        return found + (f"; {self.passed_over:,} README, licence or media file(s) left out" if self.passed_over else "")


Location = Files | HubDataset
Opened = Mapping[tuple[Path, Choice], HubDataset]


def open_hub_datasets(names: Iterable[Path], choice: Choice) -> Opened:
    return {(name, choice): HubDataset(name.as_posix(), choice) for name in dict.fromkeys(names) if _is_on_hub(name)}


def check_takes(key: str, names: Sequence[Path], setting: str) -> None:
    """One of these must be a dataset that has a "split", a "subset" or a "revision"."""
    takes, fault = {
        "split": (_may_have_splits, "is no dataset with splits"),
        "subset": (_may_have_subsets, "is no dataset with subsets"),
        "revision": (_is_on_hub, "is not on the hub"),
    }[key]
    if not any(map(takes, names)):
        raise DataError(f"{setting} is set, but {names[0]} {fault}. Remove the key.")


@contextmanager
def pointing_to_entry(own_keys: Sequence[str]) -> Iterator[None]:
    """A remedy names a key such as `data.columns`, which has no effect on a source that has its own."""
    try:
        yield
    except DataError as error:
        if not (keys := [key for key in own_keys if key in str(error)]):
            raise
        own = re.split("[._]", keys[0])[-1]
        raise DataError(f"{error} This source's entry has its own {own}, so make the change there.") from None


def _path(name: Path) -> Path:
    return Path(os.path.expanduser(name))


def _may_have_splits(name: Path) -> bool:
    return _is_on_hub(name) or os.path.isdir(_path(name))


def _may_have_subsets(name: Path) -> bool:
    return _is_on_hub(name) or is_dataset_folder(_path(name))


def _is_on_hub(name: Path) -> bool:
    """A misspelt file name is not sent to the hub."""
    is_file_name = name.suffix.lower() in KINDS | COMPRESSIONS
    is_local = os.path.exists(name) or is_file_name or (name.parts[1:] and os.path.isdir(name.parent))
    return bool(_HUB_NAME.fullmatch(name.as_posix())) and not is_local


def locate(name: Path, schema: Schema, choice: Choice) -> Location:
    if _is_on_hub(name):
        return HubDataset(name.as_posix(), choice)
    path = _path(name)
    if os.path.isdir(path):
        if choice.split or is_dataset_folder(path):
            dataset = HubDataset(str(path), choice)
            return _several(name, dataset.files, schema, check_splits=False) if dataset.has_plain_files else dataset
        files = [file for file in sorted(path.rglob("*")) if not _is_hidden(file.relative_to(path))]
        return _several(name, files, schema, check_splits=True)
    if not os.path.exists(path) and (matches := sorted(map(Path, glob.glob(str(path), recursive=True)))):
        return _several(name, matches, schema, check_splits=False)
    return Files((identify(path, schema),))


def _is_hidden(relative: Path) -> bool:
    return any(part.startswith(".") or part == "__MACOSX" for part in relative.parts)


def _is_beside_data(path: Path) -> bool:
    kind = mimetypes.guess_type(path.name)[0] or ""
    is_medium = kind.startswith(("image/", "video/", "audio/")) or path.suffix.lower() in _MEDIA_SUFFIXES
    return (is_medium and path.suffix != ".ts") or bool(_NOT_DATA.fullmatch(path.name))


def _several(name: Path, paths: Sequence[Path], schema: Schema, check_splits: bool) -> Files:
    paths = [path for path in paths if not path.is_dir()]
    files = tuple(identify(path, schema) for path in paths if not _is_beside_data(path))
    if not files:
        raise DataError(f"{name} holds no data file. Give a folder of JSON, CSV, Parquet or text files.")
    prose = [file.path for file in files if file.layout == PLAIN_TEXT]
    tables = [file.path for file in files if file.layout != PLAIN_TEXT and file.path.stat().st_size]
    if prose and tables:
        raise DataError(
            f"{name} holds both plain text ({prose[0]}) and samples ({tables[0]}). Choose some with a pattern such "
            f"as '*{tables[0].suffix}', or set data.format: files to read every file as one text."
        )
    names = [path.relative_to(_path(name)) for path in prose or tables] if check_splits else []
    held_out = [path for path in names if _is_held_out(path, is_one_sample=bool(prose) or TRAJECTORY in path.suffixes)]
    if 0 < len(held_out) < len(names):
        raise DataError(
            f"{name} holds both training data and {held_out[0]}. Choose some with a pattern such as '{name}/train*', "
            "or set data.train_split or data.eval_split."
        )
    return Files(files, len(paths) - len(files))


def _is_held_out(path: Path, is_one_sample: bool) -> bool:
    """A text may be about a test, and a task be called pytest-dev__pytest-1, so there the mark is the entire name."""
    if is_one_sample:
        return any(_HELD_OUT.fullmatch(part.partition(".")[0]) for part in path.parts)
    return any(map(_HELD_OUT.search, path.parts))
