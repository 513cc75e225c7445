"""Tell a script's training data from other data of its length, by the content of some of its samples.

`datasets`' own fingerprint will not do: it changes with paths, versions and functions that cannot be pickled.
"""

import inspect
import io
import json
import os
import pickle
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from types import FunctionType, ModuleType
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import IterableDataset
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from seqshard.data.digests import digest_of

# If a sample has columns of one of these groups, its others may be ids or times that differ from launch to launch.
_CONTENT = (
    ("input_ids", "labels"),
    ("messages", "conversations", "prompt", "completion", "chosen", "rejected", "text"),
)
_LAZY_SAMPLES, _STORED_SAMPLES, _STORED_CHARACTERS = 16, 4096, 2**24
_STRIDE = 2**61 - 1  # a prime, so that its multiples visit each index once


@dataclass(frozen=True)
class DataIdentity:
    first: list[str]
    """A digest of each of the first samples that are read. Empty for data that cannot be read without changing it."""
    stored: str | None = None
    """A digest of many more, for a list or an Arrow table, where no code of the script's makes the samples."""
    copy: Any = None

    @classmethod
    def of(cls, dataset: Any) -> "DataIdentity":
        """Changes neither the dataset nor any random stream."""
        try:
            if isinstance(dataset, list | tuple | datasets.Dataset):
                return cls._of_stored(dataset)
            copy = _private_copy(dataset)
            return cls(_read_lazy(copy), copy=copy)
        except Exception:  # it may work only in a worker. If it is broken, training says so, and at which sample.
            return cls([])

    @classmethod
    def _of_stored(cls, dataset: Any) -> "DataIdentity":
        if is_arrow := isinstance(dataset, datasets.Dataset):  # with no transform, and no image decoded
            dataset = dataset.with_format("arrow", _content_columns(dataset.column_names))
        digests, characters = list[str](), 0
        for index in _spread(len(dataset), _STORED_SAMPLES):
            text = _text(dataset[index].to_pylist()[0] if is_arrow else dataset[index])
            digests.append(digest_of(text))
            if (characters := characters + len(text)) > _STORED_CHARACTERS:
                break
        return cls([], digest_of(digests))

    def record(self) -> dict[str, Any]:
        return {"first": self.first, "stored": self.stored}

    def differs(self, saved: Mapping[str, Any]) -> bool:
        if self.stored and saved["stored"]:
            return bool(self.stored != saved["stored"])
        pairs = list(zip(self.first, saved["first"], strict=False))
        if 2 * sum(now != before for now, before in pairs) <= len(pairs):
            return False
        # A dataset with a random generator of its own gives other samples at each reading, so they prove nothing.
        try:
            return _read_lazy(self.copy) == self.first
        except Exception:  # as in `of`
            return False


def _spread(length: int, count: int) -> list[int]:
    return [number * _STRIDE % length for number in range(min(length, count))]


def _read_lazy(dataset: Any) -> list[str]:
    with _seeded():
        if not isinstance(dataset, IterableDataset):
            return [digest_of(_text(dataset[index])) for index in _spread(len(dataset), _LAZY_SAMPLES)]
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(0)
        return [digest_of(_text(sample)) for sample in islice(dataset, _LAZY_SAMPLES)]


@contextmanager
def _seeded() -> Iterator[None]:
    """So that an augmentation that draws from the global streams gives the same samples at every launch."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(0)
        np.random.seed(0)
        torch.default_generator.manual_seed(0)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def _content_columns(names: Any) -> list[str]:
    return next(filter(None, ([name for name in group if name in names] for group in _CONTENT)), list(names))


def _text(sample: Any) -> str:
    if isinstance(sample, Mapping):
        sample = {name: sample[name] for name in _content_columns(sample)}
    return json.dumps(_portable(sample), sort_keys=True, default=lambda _: None)


def _portable(value: Any) -> Any:
    """Without what differs between machines: the folders of media files, and computed floats such as pixels."""
    if isinstance(value, Mapping):
        return {str(key): plain for key, item in value.items() if (plain := _portable(item)) is not None}
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        return _portable(value.tolist()) if value.ndim < 3 else None
    if isinstance(value, list | tuple):
        return value if value and type(value[0]) is int else [_portable(item) for item in value]
    if isinstance(value, str):
        is_path = "\n" not in value and value.startswith(("/", "file://", "http://", "https://"))
        return os.path.basename(value.partition("?")[0]) if is_path else value
    return value if isinstance(value, int) else None


def _private_copy(dataset: Any) -> Any:
    """One with its own position, generators and lazily opened files, that shares the data itself.

    Raises if it holds what can be read only once, such as a running generator or an open file.
    """
    shared: list[Any] = []
    bulky = (pa.Table, datasets.Dataset, torch.nn.Module, PreTrainedTokenizerBase, ProcessorMixin)

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if isinstance(value, FunctionType):
                _check_no_iterator(value)
            if type(value) in (list, dict, tuple) and len(value) > 1000:
                shared.append(type(value)(value))  # a stream may shuffle or empty it
            elif isinstance(value, (*bulky, type, FunctionType, ModuleType)):
                shared.append(value)
            elif isinstance(value, np.ndarray):  # it may be a file's map, or indices that are shuffled in place
                shared.append(value.copy() if value.nbytes <= 2**20 else _read_only(value))
            elif isinstance(value, torch.Tensor):  # `datasets` keeps a stream's epoch in a small one
                shared.append(value if value.numel() > 2**16 else value.clone())
            else:
                return None
            return len(shared) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, number: int) -> Any:
            return shared[number]

    if isinstance(method := getattr(type(dataset), "__iter__", None), FunctionType):
        _check_no_iterator(method)
    Writer(buffer := io.BytesIO()).dump(dataset)
    return Reader(io.BytesIO(buffer.getvalue())).load()


def _read_only(array: Any) -> Any:
    (view := array.view()).flags.writeable = False
    return view


def _check_no_iterator(function: FunctionType) -> None:
    seen = inspect.getclosurevars(function)
    if any(isinstance(value, Iterator) for value in (*seen.nonlocals.values(), *seen.globals.values())):
        raise TypeError(f"{function.__name__} reads from an iterator that a copy would share.")
