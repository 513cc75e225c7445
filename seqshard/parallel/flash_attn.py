"""flash-attn's kernels: which installed generation has all that a layer needs, and how each is called."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from seqshard.parallel.devices import on_device
from seqshard.parallel.layout import Spans
from seqshard.parallel.precision import HALF_DTYPES
from seqshard.parallel.scoring import Scoring

_MODULES = {2: "flash_attn", 3: "flash_attn_interface", 4: "flash_attn.cute"}
# Before 2.6.2, backward ignores the soft cap. Early betas of 4 leave sinks without a gradient.
_OLDEST = {2: ("flash-attn", "2.6.2"), 4: ("flash-attn-4", "4.0.0b43")}
_MAX_DIM = 256
_HOPPER = 9
_BLACKWELL = (10, 11)
# Each generation is slower than the one made for the device. On Hopper, 4 also has to compile at its first call.
_PREFERENCE = (3, 4, 2)


@dataclass(frozen=True)
class FlashKernel:
    """Takes [tokens, heads, dim], of one aligned dim. A document with more keys than queries ends with its queries."""

    generation: int

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scoring: Scoring) -> Tensor:
        with on_device(query.device):
            output = _varlen_function(self.generation)(query, key, value, **self.arguments(spans, scoring))
        return output[0] if isinstance(output, tuple) else output  # 4, and early builds of 3, add the log-sum-exp

    def arguments(self, spans: Spans, scoring: Scoring) -> dict[str, Any]:
        """By name, as each generation has an order of its own."""
        unbounded = None if self.generation == 4 else -1
        arguments = {
            "cu_seqlens_q": spans.offsets,
            "cu_seqlens_k": spans.key_offsets,
            "max_seqlen_q": spans.longest,
            "max_seqlen_k": spans.longest_keys,
            "softmax_scale": scoring.scale,
            "causal": True,
            "window_size": (scoring.window - 1, 0) if scoring.window else (unbounded, unbounded),
            "softcap": scoring.softcap or 0.0,
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        }
        if scoring.dropout:
            arguments["dropout_p"] = scoring.dropout
        if scoring.sinks is not None:
            arguments["learnable_sink"] = scoring.sinks.contiguous()
        return arguments


@dataclass(frozen=True)
class Workload:
    """What the choice depends on, apart from the scoring."""

    capability: tuple[int, int]
    dtype: torch.dtype
    dim: int
    rocm: bool = False
    deterministic: bool = False


def flash_kernel(query: Tensor, scoring: Scoring) -> FlashKernel | None:
    """The best installed generation that does all of `scoring` on this device, forward and backward."""
    if query.device.type != "cuda" or not (installed := installed_generations()):
        return None
    workload = Workload(
        torch.cuda.get_device_capability(query.device),
        query.dtype,
        query.shape[2],
        rocm=bool(torch.version.hip),
        deterministic=torch.are_deterministic_algorithms_enabled(),
    )
    generation = choose_generation(installed, workload, scoring)
    return None if generation is None else FlashKernel(generation)


def choose_generation(installed: Mapping[int, frozenset[str]], workload: Workload, scoring: Scoring) -> int | None:
    """`installed` gives, for each generation, the features that were left out of its build."""
    if workload.dtype not in HALF_DTYPES or workload.dim > _MAX_DIM or workload.capability < (8, 0):
        return None
    supports = {2: _second_supports, 3: _third_supports, 4: _fourth_supports}
    for generation in _PREFERENCE:
        built = generation in installed and not installed[generation] & _build_features(workload, scoring)
        if built and supports[generation](workload, scoring):
            return generation
    return None


def _second_supports(workload: Workload, scoring: Scoring) -> bool:
    if scoring.sinks is not None or (scoring.softcap and scoring.dropout):
        return False
    if workload.rocm:  # one of its two backends drops the soft cap without a word, and the other lacks windows
        return not scoring.softcap and not scoring.window
    # The other devices have too little shared memory for that backward.
    return not (scoring.dropout and workload.dim > 192) or workload.capability in ((8, 0), (9, 0))


def _third_supports(workload: Workload, scoring: Scoring) -> bool:
    if workload.rocm or workload.capability[0] != _HOPPER or scoring.dropout or scoring.sinks is not None:
        return False
    return not (workload.deterministic and workload.dim > 192)


def _fourth_supports(workload: Workload, scoring: Scoring) -> bool:
    if workload.rocm or workload.capability[0] not in (_HOPPER, *_BLACKWELL) or scoring.dropout:
        return False
    # Its backward takes larger heads only in some sizes, and not with every grouping or mask.
    return workload.dim <= 128 and not workload.deterministic


def _build_features(workload: Workload, scoring: Scoring) -> set[str]:
    """Named as in the `FLASH_ATTENTION_DISABLE_*` switches of 3's build."""
    size = next(size for size in (64, 96, 128, 192, _MAX_DIM) if size >= workload.dim)
    optional = {"LOCAL": scoring.window, "SOFTCAP": scoring.softcap, "FP16": workload.dtype == torch.float16}
    return {"BACKWARD", "VARLEN", f"HDIM{size}", *(name for name, needed in optional.items() if needed)}


@cache
def installed_generations() -> dict[int, frozenset[str]]:
    # 2 and 4 share a package, and 2 ships an early draft of 4, so only their distributions tell them apart.
    installed = {generation: frozenset[str]() for generation, oldest in _OLDEST.items() if _is_installed(*oldest)}
    if find_spec("flash_attn_3") and find_spec(_MODULES[3]):
        flags = import_module("flash_attn_config").CONFIG["build_flags"] if find_spec("flash_attn_config") else {}
        installed[3] = frozenset(name.rpartition("_DISABLE_")[2] for name, is_set in flags.items() if is_set)
    return installed


def _is_installed(distribution: str, oldest: str) -> bool:
    try:
        return Version(metadata.version(distribution)) >= Version(oldest)
    except metadata.PackageNotFoundError:
        return False


@cache
def _varlen_function(generation: int) -> Callable[..., Any]:
    try:
        return import_module(_MODULES[generation]).flash_attn_varlen_func
    except ImportError as error:
        raise ImportError(
            f"flash-attn {generation} is installed but cannot be imported ({error}). Most often it was built for "
            "another version of torch. Reinstall it, or uninstall it to use torch's own kernels."
        ) from error
