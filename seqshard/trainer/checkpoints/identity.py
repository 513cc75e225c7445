"""What a checkpoint does not hold, and a resumed run must therefore load alike: configs and frozen weights."""

import dataclasses
import inspect
import io
import json
import os
import pickle
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import IterableDataset
from transformers import PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin

from seqshard.data.digests import digest_of, files_digest
from seqshard.parallel.mesh import Mesh
from seqshard.patches.parallelize import transformers_model
from seqshard.trainer.checkpoints.folders import Checkpoint
from seqshard.trainer.checkpoints.integrity import from_all_ranks
from seqshard.trainer.output.model_files import model_folder, weight_files

MODEL = "the model"
# They do not change what the model computes, or loading, Trainer and saving rewrite them. The weights' shapes are
# compared apart, and cover those that say which weights there are.
_IGNORED = {
    *("architectures", "auto_map", "name_or_path", "transformers_version", "transformers.js_config"),
    *("dtype", "torch_dtype", "use_cache", "return_dict", "output_attentions", "output_hidden_states"),
    *("attn_implementation", "gradient_checkpointing", "distributed_config", "initializer_range"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "problem_type", "tie_word_embeddings"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "inference_mode", "runtime_config"),
    *("task_type", "init_lora_weights", "target_modules", "exclude_modules", "target_parameters", "modules_to_save"),
}
_SAMPLED_VALUES = 16


def source_fingerprints(name: str) -> list[str]:
    """A Hub name and its commit, or a digest of the ends of a folder's weight files, wherever that folder is.

    The first is the one to save. The others may have been saved for the same model.
    """
    folder = model_folder(name)
    if not Path(name).is_dir():
        return [f"{name}@{folder and folder.name}", f"{name}@None"]
    digest = files_digest(weight_files(Path(name)), whole=False)
    match Path(name).resolve().parts:
        case (*_, repository, "snapshots", commit) if repository.startswith("models--"):
            name = repository.removeprefix("models--").replace("--", "/")
            return [f"{name}@{commit}", f"{name}@None", digest]
    return [digest]


@dataclass(frozen=True)
class ModelIdentity:
    """Its keys are the names that an error gives."""

    settings: dict[str, Any]
    defaults: dict[str, Any]
    frozen: dict[str, str]
    """The first values of each frozen weight."""

    @classmethod
    def of(cls, models: Mapping[str, nn.Module], mesh: Mesh) -> "ModelIdentity":
        """Every rank must make this call."""
        settings, defaults, frozen = dict[str, Any](), dict[str, Any](), dict[str, str]()
        for label, model in models.items():
            adapters = getattr(model, "peft_config", {}).values()
            configs = {label: transformers_model(model).config}
            configs |= {f"{label}'s adapter" + f" {n + 1}" * bool(n): config for n, config in enumerate(adapters)}
            for owner, config in configs.items():
                settings |= _flattened(config.to_dict(), f"{owner}'s ")
                defaults |= _flattened(_defaults(config), f"{owner}'s ")
            if dist.get_rank(mesh.stage_group) == 0:  # which holds each weight's start, however it is sharded
                frozen |= {f"{label}'s frozen weight {name}": start for name, start in _frozen_starts(model)}
        return cls(settings, defaults, {name: start for own in from_all_ranks(frozen) for name, start in own.items()})

    def record(self) -> dict[str, Any]:
        return {"libraries": _libraries(), "settings": self.settings, "frozen": self.frozen}

    def difference(self, checkpoint: Checkpoint) -> str | None:
        exported = _exported_settings(checkpoint)
        record = checkpoint.manifest.get("models", {"libraries": None, "settings": exported, "frozen": {}})
        saved, is_same_release = record["settings"], record["libraries"] == _libraries()
        # Another release may add, drop or rename keys, so then only those that both have are compared.
        keys = saved.keys() | self.settings.keys() if is_same_release else saved.keys() & self.settings.keys()
        for key in sorted(keys, key=lambda key: (key not in saved or key not in self.settings, key)):
            before, now = saved.get(key), self.settings.get(key)
            is_new_default = key not in saved and now == self.defaults.get(key)
            # A script may load the model from the checkpoint that it resumes.
            is_exported = key in exported and now == exported[key]
            if before != now and not is_new_default and not is_exported:
                return f"{key} was {before}, and is now {now}"
        for name in sorted(record["frozen"].keys() & self.frozen.keys()):
            before, now = (np.frombuffer(bytes.fromhex(one[name]), "<f4") for one in (record["frozen"], self.frozen))
            # One of the two may have been rounded to bf16 or fp16.
            if not np.allclose(before, now, rtol=2**-7, atol=2**-23, equal_nan=True):
                return f"{name} has other values than it had"
        return None


def _exported_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Those of its stock model or adapter, unless that export was cut short. Format 1 has no others."""
    settings: dict[str, Any] = {}
    for name, owner in (("config.json", MODEL), ("adapter_config.json", f"{MODEL}'s adapter")):
        try:
            settings |= _flattened(json.loads((checkpoint.path / name).read_bytes()), f"{owner}'s ")
        except (OSError, ValueError):
            continue
    return settings


def _libraries() -> dict[str, str]:
    return {name: version(name) for name in ("transformers", "peft")}


def _flattened(settings: Mapping[Any, Any], prefix: str) -> dict[str, Any]:
    """As JSON gives them back. None and empty text count as absent, and so does what JSON cannot hold."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key in _IGNORED or str(key).startswith("_"):
            continue
        if isinstance(value, Mapping):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif (plain := json.loads(json.dumps(value, default=lambda _: None), parse_constant=str)) not in (None, ""):
            flat[f"{prefix}{key}"] = plain
    return flat


def _defaults(config: Any) -> dict[str, Any]:
    parts = {name: _defaults(part) for name, part in vars(config).items() if isinstance(part, PreTrainedConfig)}
    return {field.name: field.default for field in dataclasses.fields(config)} | parts


def _frozen_starts(model: nn.Module) -> Iterator[tuple[str, str]]:
    for name, weight in model.named_parameters():
        # PEFT keeps the unused original of a module that it trains, and a new head's is random.
        if weight.requires_grad or ".original_module." in name or not weight.is_floating_point():
            continue
        local = getattr(weight, "ds_tensor", weight).detach()
        local = local.to_local() if isinstance(local, DTensor) else local
        if not local.is_meta and local.numel() >= _SAMPLED_VALUES:
            start = local.flatten()[:_SAMPLED_VALUES].to("cpu", torch.float32)
            yield name, start.numpy().astype("<f4").tobytes().hex()


# Tell a script's training data from other data of its length, by the content of some of its samples.
#
# `datasets`' own fingerprint will not do: it changes with paths, versions and functions that cannot be pickled.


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
