"""Save a model that was trained in fp32 in the dtypes of its source's weights."""

from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from seqshard.notices import say_once
from seqshard.trainer.export.extra_weights import FLOATS, float_weights, loaded_as
from seqshard.trainer.export.source import read_json, write_json


def cast_as_source(state: dict[str, Tensor], model: PreTrainedModel, source: Path) -> torch.dtype | None:
    """Replaces the entries of `model`'s state dict. Gives the dtype of most, or None if they stay as they are."""
    theirs, sizes = float_weights(source), Counter[torch.dtype]()
    for name, weight in theirs.items():
        sizes[weight.dtype] += weight.numel() if name.endswith("weight") else 0  # and not a quantisation's scales
    if not sizes:
        return None
    ((usual, _),) = sizes.most_common(1)
    unusual = [name for name, weight in theirs.items() if weight.dtype != usual]
    exceptions = {ours: theirs[name].dtype for name, ours in loaded_as(source, model, unusual).items()}
    dtypes = {name: exceptions.get(name, usual) for name, tensor in state.items() if tensor.dtype in FLOATS.values()}
    if name := next((name for name, dtype in dtypes.items() if _overflows(state[name], dtype)), ""):
        say_once(f"{name} has outgrown the source's float16, so the model is saved in the dtype that it trained in.")
        return None
    # transformers tells tied weights from their shared storage.
    places = {name: (state[name].device, state[name].data_ptr(), state[name].shape) for name in dtypes}
    cast: dict[Any, Tensor] = {}
    for name, place in places.items():
        if place not in cast:
            is_same = state[name].dtype == dtypes[name]
            cast[place] = state[name] if is_same else state[name].detach().to("cpu", dtypes[name])
        state[name] = cast[place]
    return usual


def write_dtype(folder: Path, dtype: torch.dtype | None) -> None:
    """`save_pretrained` has noted the dtype of the model in memory, also in the configs of its parts."""
    if dtype is not None and (config := read_json(folder / CONFIG_NAME)):
        name = str(dtype).removeprefix("torch.")
        write_json(folder / CONFIG_NAME, _with_dtype(config, name) | {"dtype": name})


def _with_dtype(config: dict[str, Any], name: str) -> dict[str, Any]:
    parts = {key: _with_dtype(part, name) for key, part in config.items() if isinstance(part, dict)}
    return config | parts | ({"dtype": name} if config.get("dtype") else {})


def _overflows(tensor: Tensor, dtype: torch.dtype) -> bool:
    """A bias may be -inf on purpose."""
    return dtype == torch.float16 and bool((tensor.to(dtype).isinf() & tensor.isfinite()).any())
