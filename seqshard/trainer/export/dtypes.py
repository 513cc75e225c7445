"""Save a model that was trained in fp32 in the dtypes of its source's weights."""

import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from seqshard.notices import say_once
from seqshard.patches.families.base import registered_family
from seqshard.patches.lazy_weights import meta_like
from seqshard.patches.pipeline.stage import full_structure
from seqshard.trainer.export.extra_weights import FLOATS, float_weights, loaded_as
from seqshard.trainer.export.source import read_json, write_json
from seqshard.trainer.sharding.collect import Weights

_CHUNK = 2**22


class _Outgrown(Exception):
    """A weight has a value that its source's dtype cannot hold."""


class SourceDtypes(NamedTuple):
    usual: torch.dtype
    exceptions: dict[str, torch.dtype]
    """By the trained model's names."""


def source_dtypes(model: PreTrainedModel, source: Path, *, updated_biases: bool = False) -> SourceDtypes | None:
    """With `updated_biases` the routing biases stay in fp32, as their steps are below the spacing of 16 bits."""
    theirs, sizes = float_weights(source), Counter[torch.dtype]()
    for name, weight in theirs.items():
        sizes[weight.dtype] += weight.numel() if name.endswith("weight") else 0  # and not a quantisation's scales
    if not sizes:
        return None
    ((usual, _),) = sizes.most_common(1)
    unusual = [name for name, weight in theirs.items() if weight.dtype != usual]
    exceptions = {ours: theirs[name].dtype for name, ours in loaded_as(source, model, unusual).items()}
    with full_structure(model):
        endings = registered_family(model).routing_biases if updated_biases else ()
        exceptions |= {name: torch.float32 for name in model.state_dict() if name.endswith(endings)}
    return SourceDtypes(usual, exceptions)


def write_in_dtypes(
    write: Callable[[Weights], None],
    weights: Weights,
    dtypes: SourceDtypes | None,
    compute_dtype: torch.dtype | None = None,
) -> torch.dtype | None:
    """Gives the dtype of most, or None if they stay as they are.

    Under mixed precision the run has computed with each weight's nearest value in `compute_dtype`, so that is kept.
    """
    if dtypes is not None:
        try:
            write(_cast(weights, dtypes, compute_dtype))
        except _Outgrown as name:
            say_once(
                f"{name} has outgrown the source's float16, so the model is saved in the dtype that it trained in."
            )
        else:
            return dtypes.usual
    write(weights)
    return None


def _cast(weights: Weights, dtypes: SourceDtypes, compute_dtype: torch.dtype | None) -> Weights:
    firsts = weights.first_names()
    cast = {
        name: meta_like(one, dtype=dtypes.exceptions.get(name, dtypes.usual) if one.dtype in FLOATS.values() else None)
        for name, one in weights.layout.items()
    }

    def read(name: str) -> Tensor:
        weight, dtype = weights.read(name), cast[first := firsts[name]].dtype
        if weight.dtype != dtype and _overflows(weight, dtype):
            raise _Outgrown(first)
        return weight.to(dtype) if dtype == compute_dtype else round_stochastically(weight, dtype, first)

    return Weights({name: cast[first] for name, first in firsts.items()}, read)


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
    parts = tensor.flatten().split(_CHUNK) if dtype == torch.float16 else ()
    return any((part.to(dtype).isinf() & part.isfinite()).any() for part in parts)
