"""Weights of the source that training does not load, such as multi-token prediction layers or Qwen-Omni's talker."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME

from seqshard.atomic import replacing
from seqshard.notices import say_once
from seqshard.patches.structure import is_classifier
from seqshard.trainer.export.source import read_json, text_config, write_json
from seqshard.trainer.export.weight_files import file_names, in_files, tensor_bytes

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
"""By safetensors' names."""
# Tables that old versions of transformers saved, and heads that read hidden states which training has changed.
_OBSOLETE = re.compile(
    r"(inv_freq|position_ids|masked_bias|causal_mask|\.(attn|attention)\.bias)$|^(lm_head|score|v_head|value_head)\."
)
_SHARED_KEYS = ("dtype", "tie_word_embeddings", "transformers_version")
_LAYER = re.compile(r"(?<!mtp)\.(layers|h)\.\d+\.")


def was_loaded(model: PreTrainedModel) -> bool:
    """Or made from a config. Only `from_pretrained` notes conversions."""
    return getattr(model, "_weight_conversions", None) is not None


def add_extra_weights(source: Path, staging: Path, model: PreTrainedModel) -> None:
    """Copies them, as they are, into further shards of the model in `staging`, which was loaded from `source`."""
    if is_classifier(model) or not (staging / "config.json").exists():
        return
    old, new = (read_json(folder / "config.json") for folder in (source, staging))
    is_dequantised = old.get("quantization_config") and not new.get("quantization_config")
    if "thinker_config" in old and "thinker_config" not in new and not is_dequantised:
        _add_prefix(staging, "thinker.")
        _write_as_part(staging, old, new, "thinker_config")
    saved, theirs = _weight_map(staging), _weight_map(source)
    if theirs.keys() <= saved.keys():
        return
    unused = theirs.keys() - saved.keys() - loaded_as(source, model, theirs).keys()
    if not (extra := {name for name in unused if not _OBSOLETE.search(name)}):
        return
    if text_config(source).get("num_hidden_layers") not in (None, text_config(staging).get("num_hidden_layers")):
        extra = {name for name in extra if not _LAYER.search(name) or "mtp." in name}  # their numbers no longer fit
    is_text_part = "text_config" in old and "text_config" not in new
    if is_dequantised:
        _say_left_out(source, extra, "are quantised, and the saved model is not")
    elif is_text_part and not all(name in theirs or "lm_head" in name for name in saved):
        _say_left_out(source, extra, f"have no place in a {type(model).__name__}. Load the full model to keep them")
    elif extra:
        _add_shards(staging, saved, {name: theirs[name] for name in sorted(extra)})
        if is_text_part:  # with its encoders back, it is the source's kind of model again
            _write_as_part(staging, old, new, "text_config")


def _write_as_part(staging: Path, full: dict[str, Any], part: dict[str, Any], key: str) -> None:
    """The source's config, with the trained model's under `key`."""
    shared = {name: value for name, value in part.items() if name in _SHARED_KEYS}
    full = {name: value for name, value in full.items() if name != "torch_dtype"}
    part = {name: value for name, value in part.items() if name != "architectures"}
    write_json(staging / "config.json", full | shared | {key: part})


def _add_prefix(staging: Path, prefix: str) -> None:
    """transformers drops it as it loads a part of a model, and does not always put it back as it saves."""
    saved = _weight_map(staging)
    names = {name: prefix + name.removeprefix(prefix) for name in saved}
    for path in {path for name, path in saved.items() if names[name] != name}:
        with replacing(path) as renamed:
            save_file({names[name]: one for name, one in load_file(path).items()}, renamed, {"format": "pt"})
    if index := read_json(staging / SAFE_WEIGHTS_INDEX_NAME):
        files = {names[name]: file for name, file in index["weight_map"].items()}
        write_json(staging / SAFE_WEIGHTS_INDEX_NAME, index | {"weight_map": files})


def _say_left_out(source: Path, names: set[str], cause: str) -> None:
    if names := {name for name in names if "scale" not in name.rpartition(".")[2]}:
        say_once(f"{len(names):,} unused weights of {source}, such as {min(names)}, are not saved: they {cause}.")


def _weight_map(folder: Path) -> dict[str, Path]:
    """By the name of each weight, from the files that transformers would choose."""
    for single, index in ((SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME), (WEIGHTS_NAME, WEIGHTS_INDEX_NAME)):
        if (path := folder / single).is_file():
            return dict.fromkeys(_read(path, None), path)
        if (folder / index).is_file():
            return {name: folder / file for name, file in read_json(folder / index)["weight_map"].items()}
    return {}


def _read(path: Path, names: Collection[str] | None) -> dict[str, Any]:
    """Without `names`, only the keys are read."""
    if path.suffix != ".safetensors":
        state = torch.load(path, "meta" if names is None else "cpu", weights_only=True, mmap=names is not None)
        return state if names is None else {name: state[name].clone().contiguous() for name in names}
    with safe_open(path, "pt") as file:
        return dict.fromkeys(file.keys()) if names is None else {name: file.get_tensor(name) for name in names}


def float_weights(folder: Path) -> dict[str, Tensor]:
    """Those in a model's files that are not quantised, on the meta device."""
    weights: dict[str, Tensor] = {}
    for path in set(_weight_map(folder).values()):
        if path.suffix != ".safetensors":
            weights |= {name: one for name, one in _read(path, None).items() if one.dtype in FLOATS.values()}
            continue
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if dtype := FLOATS.get((header := file.get_slice(name)).get_dtype()):
                    weights[name] = torch.empty(header.get_shape(), dtype=dtype, device="meta")
    return weights


def loaded_as(source: Path, model: PreTrainedModel, names: Collection[str]) -> dict[str, str]:
    """The model's name for each of these weights of the source that it loads.

    Judged by a new model from the source's config, so that what the run has tied, renamed or cut stays gone.
    """
    if not names:
        return {}
    kind = next(kind for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
    config = type(model.config).from_pretrained(source, attn_implementation="eager")
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        fresh = kind(config)
    state, conversions = fresh.state_dict(), get_model_conversion_mapping(fresh)
    renamings = [one for one in conversions if isinstance(one, WeightRenaming)]
    converters = [one for one in conversions if isinstance(one, WeightConverter)]

    def own_name(name: str) -> str:
        converted, _ = rename_source_key(name, renamings, converters, fresh.base_model_prefix, state)
        return converted if converted in state else rename_source_key(name, [], [], fresh.base_model_prefix, state)[0]

    return {name: own for name in names if (own := own_name(name)) in state}


def _add_shards(staging: Path, saved: dict[str, Path], extra: dict[str, Path]) -> None:
    """Memory holds one of them at a time."""
    ours, theirs = sorted(set(saved.values())), list[tuple[Path, list[str]]]()
    for path in sorted(set(extra.values())):
        sizes = _sizes(path, [name for name, home in extra.items() if home == path])
        theirs += [(path, names) for names in in_files(sizes)]
    files = file_names(len(ours) + len(theirs))
    moves = dict(zip(ours, files, strict=False))
    contents = {name: moves[path] for name, path in saved.items()}
    for (path, names), file in zip(theirs, files[len(ours) :], strict=True):
        save_file(_read(path, names), part := staging / f"{file}.part", {"format": "pt"})
        moves[part] = file
        contents |= dict.fromkeys(names, file)
    # Only now, so that a failure above leaves the trained model as it was.
    for path, file in moves.items():
        path.rename(staging / file)
    metadata = {"total_size": sum(tensor_bytes(staging / file) for file in files)}
    write_json(staging / SAFE_WEIGHTS_INDEX_NAME, {"metadata": metadata, "weight_map": contents})


def _sizes(path: Path, names: list[str]) -> dict[str, int]:
    """A safetensors file is mapped, so this reads no value."""
    state = _read(path, names if path.suffix == ".safetensors" else None)
    return {name: state[name].nbytes for name in names}
