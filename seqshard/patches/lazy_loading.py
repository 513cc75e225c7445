"""`from_pretrained` on lazy weights: transformers names, casts, ties and checks them as ever, but reads no values.

Its own sharded loading cuts a saved tensor before it is converted. That is right only where the conversion leaves the
first axis alone, needs a model that is sharded already, and keeps every file mapped to the end.
"""

import os
from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar
from unittest.mock import patch
from zipfile import is_zipfile

import torch
from accelerate.utils import patch_environment
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from transformers import PreTrainedModel, modeling_utils
from transformers.core_model_loading import MergeModulelist, Transpose, WeightConverter
from transformers.modeling_utils import load_state_dict

from seqshard.errors import CheckpointError, UnsupportedModelError
from seqshard.notices import say_once
from seqshard.patches.lazy_weights import in_pieces, lazy_weight, read, read_weights

Loaded = TypeVar("Loaded")
Inputs = dict[str, list[Tensor]]
"""A conversion's saved tensors, by the pattern that their names have matched."""

WEIGHT_FILES = "_seqshard_weight_files"
"""The attribute in which a lazily loaded model lists its files."""

_convert, _load_files = WeightConverter.convert, PreTrainedModel._load_pretrained_model
# By name, because not every version of transformers has them all.
_CUTTING_OR_JOINING = {"Chunk", "Concatenate", "Split"}
_ALONG_ONE_AXIS = {*_CUTTING_OR_JOINING, "Interleave"}
_DEQUANTIZING = {"Fp8Dequantize", "Mxfp4Dequantize"}


class NotLazyError(UnsupportedModelError):
    """`from_pretrained` itself can load this model, but not with its weights left in their files."""


def load_lazily(load: Callable[..., Loaded], *args: Any, **options: Any) -> Loaded:
    """`load(*args, **options)`, a `from_pretrained`, with the weights left in their files.

    The result is the stock model, to which PEFT can be applied. `Trainer` then reads on each rank only what that rank
    holds under FSDP2, `ep` and `pp`. Under ZeRO-3 the weights are read at once, one at a time.
    """
    if "device_map" in options:
        raise ValueError("load_lazily leaves it to Trainer to place the weights. Leave device_map out.")
    with (
        patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(_load_lazy_state)),
        patch.object(WeightConverter, "convert", _convert_lazily),
        patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"),  # or all ranks but one would get zeros
    ):
        return load(*args, **options)


def _load_lazy_state(
    model: Any, state_dict: Any, checkpoint_files: list[str] | None, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    """In place of `PreTrainedModel._load_pretrained_model`."""
    if (quantizer := load_config.hf_quantizer) and not getattr(quantizer.quantization_config, "dequantize", False):
        raise NotLazyError(
            "Quantised weights cannot be loaded in parts. Call from_pretrained itself, or for an FP8 or MXFP4 "
            "checkpoint pass a quantization_config with dequantize=True."
        )
    if load_config.disable_mmap or not load_config.weights_only:
        raise NotLazyError("A weight's part is read from a mapped file. Leave disable_mmap and weights_only out.")
    if state_dict is None and checkpoint_files:
        paths = list(map(os.path.abspath, checkpoint_files))
        if obstacle := next(filter(None, map(_why_not_mapped, paths)), None):
            say_once(f"{obstacle}, so every rank reads the full model. Use .safetensors files on an ordinary disk.")
        else:
            state_dict = {name: weight for path in paths for name, weight in _weights_in(path).items()}
        vars(model).setdefault(WEIGHT_FILES, []).extend(paths)  # an adapter's come after its base model's
    result = _load_files(model, state_dict, checkpoint_files, load_config, *args, **kwargs)
    read_weights(model, but=model.parameters())  # every rank holds all of a buffer
    return result


def _why_not_mapped(path: str) -> str | None:
    if modeling_utils._is_on_hf_mount(path):
        return f"{path} is on hf-mount, where mapping a file can hang"
    if not path.endswith(".safetensors") and not is_zipfile(path):
        return f"{path} is in torch's old format, which can only be read in full"
    return None


def _weights_in(path: str) -> dict[str, Tensor]:
    stamp = _stamp(path)
    if path.endswith(".safetensors"):  # transformers' reader of the header lacks some dtypes
        with safe_open(path, "pt") as file:
            headers = {name: file.get_slice(name) for name in file.offset_keys()}
            # One tensor of each dtype, because getting one maps some of its pages.
            samples = {header.get_dtype(): name for name, header in headers.items()}
            dtypes = {kind: file.get_tensor(name).dtype for kind, name in samples.items()}
            saved = {
                name: torch.empty(header.get_shape(), dtype=dtypes[header.get_dtype()], device="meta")
                for name, header in headers.items()
            }
    else:
        saved = load_state_dict(path, map_location="meta")
    return {name: lazy_weight(_Saved(path, stamp, name, one), one.shape, one.dtype) for name, one in saved.items()}


@dataclass(frozen=True, eq=False)
class _Saved:
    """The `Source` of a tensor in a file."""

    path: str
    stamp: tuple[int, int] | None
    name: str
    like: Tensor

    def __call__(self, rows: range, device: torch.device) -> Iterator[Tensor]:
        """The file is mapped anew for each piece, because the pages of a mapping count as memory until it ends."""
        if not rows:
            yield self._mapped().to(device)
        elif not self.path.endswith(".safetensors"):  # which is slow to open
            yield self._mapped()[rows.start : rows.stop].to(device)
        else:
            for piece in in_pieces(rows, self.like.nbytes // len(self.like)):
                yield self._mapped()[piece.start : piece.stop].to(device)

    def _mapped(self) -> Tensor:
        if _stamp(self.path) != self.stamp:
            raise CheckpointError(
                f"{self.path} was changed or removed after its model was loaded, and {self.name} is yet to be read "
                "from it. Leave the model's files as they are until the first training step."
            )
        if not self.path.endswith(".safetensors"):
            return load_state_dict(self.path)[self.name]
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.name)[...]


def _stamp(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_size, status.st_mtime_ns


def _convert_lazily(converter: WeightConverter, name: str, model: Any = None, **options: Any) -> dict[str, Any]:
    """In place of `WeightConverter.convert`."""
    if all(type(step).__name__ in _CUTTING_OR_JOINING and step.dim == 0 for step in converter.operations):
        return _convert(converter, name, model=model, **options)  # which keeps lazy weights lazy
    inputs = converter.materialize_tensors()
    try:
        likes = _run(converter, name, inputs, torch.device("meta"), model, options | {"loading_info": None})
    except Exception:  # it needs values, or else it fails again, and transformers reports the saved tensors
        likes = _run(converter, name, inputs, torch.device("cpu"), model, options)
    likes = {target: torch.empty_like(like, device="meta") for target, like in likes.items()}
    state = {target: _tensor_at(model, target) for target in {name, *likes}}
    expected = {target: torch.empty_like(one, device="meta") for target, one in state.items() if one is not None}
    conversion = _Conversion(converter, name, inputs, likes, expected, options | {"loading_info": None})
    return {key: lazy_weight(partial(conversion.rows, key), like.shape, like.dtype) for key, like in likes.items()}


@dataclass(frozen=True, eq=False)
class _Conversion:
    """A conversion of transformers' that is put off. It must not need the model, which PEFT and FSDP2 will change."""

    converter: WeightConverter
    name: str
    inputs: Inputs
    results: dict[str, Tensor]
    expected: dict[str, Tensor]
    """The model's own tensors, from which some steps take a shape or a dtype. These and `results` have no values."""
    options: dict[str, Any]

    def rows(self, target: str, rows: range, device: torch.device) -> Iterator[Tensor]:
        if not rows or not self._is_by_rows():
            full = self._result(target, self.inputs, self.expected, device)
            yield full[rows.start : rows.stop] if rows else full
            return
        like = self.results[target]
        for piece in in_pieces(rows, like.nbytes // len(like)):
            cut = slice(piece.start, piece.stop)
            inputs = {key: saved[cut] if self._is_stacked else [saved[0][cut]] for key, saved in self.inputs.items()}
            yield self._result(target, inputs, {name: one[cut] for name, one in self.expected.items()}, device)

    def _result(self, target: str, inputs: Inputs, expected: dict[str, Tensor], device: torch.device) -> Tensor:
        place = torch.device("cpu") if self.converter.force_cpu else device
        return _run(self.converter, self.name, inputs, place, _holding(expected), self.options)[target].to(device)

    @property
    def _is_stacked(self) -> bool:
        """Whether each row, which is an expert, is saved as tensors of its own."""
        return any(type(step) is MergeModulelist for step in self.converter.operations)

    def _is_by_rows(self) -> bool:
        """Whether each row of the results comes from only the same row of the inputs."""
        if self._is_stacked:
            counts: set[tuple[int, ...]] = {(len(saved),) for saved in self.inputs.values()}
        elif all(len(saved) == 1 for saved in self.inputs.values()):
            counts = {tuple(saved.shape[:1]) for saved in tree_leaves(self.inputs)}
        else:
            return False
        counts |= {tuple(like.shape[:1]) for like in self.results.values()}
        return len(counts) == 1 and all(map(_spares_first_axis, self.converter.operations))


def _spares_first_axis(step: Any) -> bool:
    if type(step) is MergeModulelist:
        return bool(step.dim == 0)
    if type(step) is Transpose:
        return bool(min(step.dim0, step.dim1) > 0)
    return step.dim > 0 if type(step).__name__ in _ALONG_ONE_AXIS else type(step).__name__ in _DEQUANTIZING


def _run(
    converter: WeightConverter, name: str, inputs: Inputs, device: torch.device, model: Any, options: dict[str, Any]
) -> dict[str, Tensor]:
    converter = copy(converter)
    converter.collected_tensors = tree_map(lambda saved: partial(_on, saved, device), inputs)
    results = _convert(converter, name, model=model, **options)
    return {target: (one[0] if isinstance(one, list) else one).detach() for target, one in results.items()}


def _on(saved: Tensor, device: torch.device) -> Tensor:
    return torch.empty(saved.shape, dtype=saved.dtype, device=device) if device.type == "meta" else read(saved, device)


def _tensor_at(model: nn.Module, name: str) -> Any:
    try:
        owner, _, attribute = name.rpartition(".")
        return getattr(model.get_submodule(owner), attribute)
    except AttributeError:  # transformers reports it as unexpected
        return None


def _holding(tensors: dict[str, Tensor]) -> nn.Module:
    """Bare modules, with only those tensors."""
    root = nn.Module()
    for name, tensor in tensors.items():
        module, (*path, attribute) = root, name.split(".")
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Module())
            module = getattr(module, part)
        module.register_parameter(attribute, nn.Parameter(tensor, requires_grad=False))
    return root
