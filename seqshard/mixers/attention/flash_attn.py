"""The flash-attn packages (FlashAttention 2, 3 and 4): which are installed, and how each is called."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from seqshard.mixers.attention.fused_sdpa import Call, States, one_head_size
from seqshard.mixers.attention.options import Scoring
from seqshard.parallel.devices import on_device

GENERATIONS = {f"flash_attn_{generation}": generation for generation in (2, 3, 4)}
_MODULES = {2: "flash_attn", 3: "flash_attn_interface", 4: "flash_attn.cute"}
# Before 2.6.2, backward ignores the soft cap. Early betas of 4 leave sinks without a gradient.
_OLDEST = {2: ("flash-attn", "2.6.2"), 4: ("flash-attn-4", "4.0.0b43")}


def flash_attention(
    generation: int, query: Tensor, key: Tensor, value: Tensor, calls: Sequence[Call], scoring: Scoring
) -> Tensor:
    """Takes [tokens, heads, dim]. A document with more keys than queries ends with its queries."""
    query, key, value = one_head_size(query, key, value)
    if len(calls) == 1:  # the backward of a split copies, even that of a split into one
        return _run(generation, (query, key, value), calls[0], scoring)
    queries = [call.queries.stop - call.queries.start for call in calls]
    keys = [call.keys.stop - call.keys.start for call in calls]
    parts = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
    return torch.cat([_run(generation, states, call, scoring) for states, call in zip(parts, calls, strict=True)])


def _run(generation: int, states: States, call: Call, scoring: Scoring) -> Tensor:
    spans = call.documents
    assert spans is not None
    unbounded = None if generation == 4 else -1
    # By name, as each generation has an order of its own.
    arguments = {
        "cu_seqlens_q": spans.offsets,
        "cu_seqlens_k": spans.key_offsets,
        "max_seqlen_q": spans.longest,
        "max_seqlen_k": spans.longest_keys,
        "softmax_scale": scoring.scale,
        "causal": scoring.causal,
        "window_size": (scoring.window - 1, 0) if scoring.window else (unbounded, unbounded),
        "softcap": scoring.softcap or 0.0,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if scoring.dropout:
        arguments["dropout_p"] = scoring.dropout
    if scoring.sinks is not None:
        arguments["learnable_sink"] = scoring.sinks.contiguous()
    with on_device(states[0].device):
        output = _varlen_function(generation)(*states, **arguments)
    return output[0] if isinstance(output, tuple) else output  # 4, and early builds of 3, add the log-sum-exp


@cache
def installed_generations() -> dict[int, frozenset[str]]:
    """Each with the features that its build leaves out."""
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
