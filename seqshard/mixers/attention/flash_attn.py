"""The flash-attn packages (FlashAttention 2, 3 and 4): which are installed, and how each is called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.attention.fused_sdpa import Call, States, one_head_size, own_head_sizes, start_graph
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


@dataclass(frozen=True)
class FlashAttn:
    """A package as a `Kernel`, whose backward takes a merged output and log-sum-exp.

    No package has a public function for that, and their private ones change with each release. But each saves the
    queries, keys, values, output and log-sum-exp for its backward. So a call keeps its graph, emptied of those five,
    and backward puts in others.
    """

    generation: int

    def forward(self, states: States, call: Call, scoring: Scoring) -> tuple[Tensor, Tensor, Any]:
        saved: list[Tensor] = []

        def pack(tensor: Tensor) -> Tensor | int:
            if tensor.ndim < 2 or not tensor.is_floating_point():
                return tensor
            saved.append(tensor.detach())
            return len(saved) - 1

        hooks = saved_tensors_hooks(pack, lambda packed: saved[packed] if isinstance(packed, int) else packed)
        with torch.inference_mode(False), torch.enable_grad(), hooks:
            inputs = start_graph(*(_savable(one).detach() for one in one_head_size(*states)))
            output = _run(self.generation, inputs, call, replace(scoring, sinks=None))
            edges = [get_gradient_edge(one) for one in (output, *inputs)]
        if [one.shape for one in saved] != [*(one.shape for one in (*inputs, output)), output.shape[1::-1]]:
            raise UnsupportedModelError(
                f"This build of flash-attn {self.generation} does not save what attention to a shared prefix needs, "
                "or that within an image. Choose another attention_kernel, or for text set share_prefixes to false."
            )
        output, lse = saved[3:]
        saved.clear()
        return output[..., : states[2].shape[2]], lse, (saved, edges)

    def backward(
        self, states: States, call: Call, scoring: Scoring, output: Tensor, lse: Tensor, kept: Any, upstream: Tensor
    ) -> States:
        saved, (result, *inputs) = kept
        upstream, *tensors = one_head_size(upstream, *states, output)
        saved[:] = *tensors, lse.contiguous()
        with on_device(upstream.device):
            gradients = torch.autograd.grad([result], inputs, [upstream], retain_graph=True)
        saved.clear()
        return own_head_sizes(gradients, states)


def _savable(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.is_inference() and torch.is_grad_enabled() else tensor


def _run(generation: int, states: States, call: Call, scoring: Scoring) -> Tensor:
    spans = call.documents
    assert spans is not None
    unbounded = None if generation == 4 else -1
    # By name, as each generation has an order of its own.
    arguments = {
        "cu_seqlens_q": _savable(spans.offsets),
        "cu_seqlens_k": _savable(spans.key_offsets),
        "max_seqlen_q": max(spans.longest, 2),  # at 1 it takes the call for decoding, and rearranges the heads
        "max_seqlen_k": spans.longest_keys,
        "softmax_scale": scoring.scale,
        "causal": call.causal,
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
