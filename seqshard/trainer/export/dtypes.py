"""Save a model that was trained in fp32 in the dtypes of its source's weights."""

import zlib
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

_CHUNK = 2**22


def cast_as_source(
    state: dict[str, Tensor], model: PreTrainedModel, source: Path, compute_dtype: torch.dtype | None = None
) -> torch.dtype | None:
    """Replaces the entries of `model`'s state dict. Gives the dtype of most, or None if they stay as they are.

    Under mixed precision the run has computed with each weight's nearest value in `compute_dtype`, so that is kept.
    """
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
            weight, dtype = state[name].detach(), dtypes[name]
            is_nearest = dtype == compute_dtype
            cast[place] = weight.to("cpu", dtype) if is_nearest else round_stochastically(weight, dtype, name)
        state[name] = cast[place]
    return usual


def round_stochastically(weight: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """To either neighbour, so that the mean is right. The same values and `name` give the same result.

    A low rate moves most weights by less than half of bf16's spacing, and the nearest value is then the source's.
    """
    if dtype.itemsize >= weight.element_size():
        return weight.to(dtype)
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    rounded = torch.empty(weight.shape, dtype=dtype, device="cpu")
    for part, target in zip(weight.flatten().split(_CHUNK), rounded.view(-1).split(_CHUNK), strict=True):
        nearest = (exact := part.cpu()).to(dtype)
        error = exact - nearest
        other = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
        draws = torch.rand(len(exact), generator=generator, device="cpu")
        torch.where(draws < error / (other.to(exact) - nearest), other, nearest, out=target)
    return rounded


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
