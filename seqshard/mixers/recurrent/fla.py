"""flash-linear-attention's kernels for the convolution, Gated DeltaNet and KDA, on this rank's pieces."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from packaging.version import Version
from torch import Tensor
from torch.autograd.function import once_differentiable

from seqshard.mixers.recurrent.halo import Halo
from seqshard.mixers.recurrent.runs import Runs
from seqshard.mixers.recurrent.scan import compose_across_ranks, lies_within_document
from seqshard.parallel.devices import on_device
from seqshard.parallel.layout import Spans
from seqshard.parallel.precision import HALF_DTYPES, is_ampere_or_later

OLDEST_VERSION = "0.6"


def runs_fla(states: Tensor) -> bool:
    return fla_obstacle(states) is None


def fla_obstacle(states: Tensor) -> str | None:
    """Why its kernels cannot take these states, and any remedy."""
    if not has_fla_device(states.device):
        return "flash-linear-attention passes state between ranks only on NVIDIA GPUs from Ampere (sm_80) on."
    install = "`pip install flash-linear-attention`"
    if states.dtype not in HALF_DTYPES:
        return (
            f"flash-linear-attention would round {states.dtype} to TF32. Train in bf16 (in a recipe, "
            f"train.mixed_precision: bf16){'' if find_spec('fla') else f', and run {install}'}."
        )
    return None if has_fla() else f"flash-linear-attention is not installed. Run {install}."


def has_fla_device(device: torch.device) -> bool:
    return is_ampere_or_later(device) and not torch.version.hip


@cache
def has_fla() -> bool:
    if not find_spec("fla"):
        return False
    version = import_module("fla").__version__
    # Its functions swallow arguments that they do not know, so an old one could drop the state at a shard's edge.
    if Version(version) < Version(OLDEST_VERSION):
        raise ImportError(
            f"flash-linear-attention {version} is installed, but seqshard needs {OLDEST_VERSION} or later to pass "
            "state between shards. Upgrade it, or uninstall it to use the slower kernels in plain torch."
        )
    return True


def fla_convolution(
    states: Tensor, weight: Tensor, pieces: Spans, bias: Tensor | None = None, activation: str | None = "silu"
) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    offsets = {"cu_seqlens": pieces.offsets, "cu_seqlens_cpu": pieces.host_offsets}
    with on_device(states.device):
        output, _ = causal_conv1d(states[None], weight, bias=bias, activation=activation, **offsets)
    return output.squeeze(0)


def _kernel(log_decay: Tensor) -> Callable[..., tuple[Tensor, Tensor]]:
    """The two take the same arguments."""
    if log_decay.ndim == 3:
        return import_module("fla.ops.kda").chunk_kda
    return import_module("fla.ops.gated_delta_rule").chunk_gated_delta_rule


def fla_delta_rule(query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo) -> Tensor:
    """By fla's own context parallelism. Its context is filled in here, because its builder needs equal shards."""
    from fla.ops.cp import FLACPContext

    pieces = {"cu_seqlens": halo.pieces.offsets, "cu_seqlens_cpu": halo.pieces.host_offsets}
    context = None
    if halo.mesh.sp_size > 1:
        context = FLACPContext(
            group=halo.mesh.sp_group,
            is_first_rank=not halo.ranks_before,
            pre_num_ranks=halo.ranks_before,
            is_last_rank=not halo.ranks_after,
            post_num_ranks=halo.ranks_after,
            **pieces,
        )
    rows = (states[None] for states in (query, key, value, log_decay, rate))
    with on_device(query.device):
        output, _ = _kernel(log_decay)(*rows, use_qk_l2norm_in_kernel=True, cp_context=context, **pieces)
    return output.squeeze(0)


@torch.no_grad()
def fla_delta_rule_with_states(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo
) -> tuple[Tensor, Tensor]:
    """The output, and the state after each piece in fp32.

    fla's context parallelism gives no final state. So its kernel first computes the shard's affine map, and then runs
    from the state that the earlier ranks' maps give.
    """

    def run(value: Tensor, first: Tensor | None, start: int = 0, **pieces: Tensor) -> tuple[Tensor, Tensor]:
        rows = (states[None, start:] for states in (query, key, value, log_decay, rate))
        with on_device(query.device):
            output, last = _kernel(log_decay)(
                *rows, initial_state=first, output_final_state=True, use_qk_l2norm_in_kernel=True, **pieces
            )
        return output.squeeze(0), last

    pieces, first = halo.pieces, None
    (tokens, heads, value_dim), key_dim = value.shape, key.shape[2]
    if halo.mesh.sp_size > 1:
        first = value.new_zeros(len(pieces.lengths), heads, key_dim, value_dim, dtype=torch.float32)
        offset = run(value, None, tokens - pieces.lengths[-1])[1][0] if halo.ranks_after else first[0]
        transition = None
        if lies_within_document(halo):  # with values of 0, the map takes the identity to its transition
            identity = torch.eye(key_dim, dtype=first.dtype, device=first.device).expand(1, heads, -1, -1)
            transition = run(value.new_zeros(tokens, heads, key_dim), identity)[1][0]
        with torch.autocast(value.device.type, enabled=False):
            first[0] = compose_across_ranks(transition, offset, halo, backward=False)
    return run(value, first, cu_seqlens=pieces.offsets, cu_seqlens_cpu=pieces.host_offsets)


def fla_delta_rule_on_tree(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, halo: Halo
) -> Tensor:
    """fla's context parallelism knows no forks, so this is up to three varlen calls, whatever the tree.

    Roots run from 0. Runs that continue one and are continued give their maps. Then all but the roots run from the
    states that those give.
    """
    if _TreeCalls not in halo.pieces.calls:
        halo.pieces.calls[_TreeCalls] = _TreeCalls(halo)
    calls, inputs = halo.pieces.calls[_TreeCalls], (query, key, value, log_decay, rate)
    (_, heads, value_dim), key_dim = value.shape, key.shape[2]
    of_roots, last = calls.roots.run(calls.roots.select(inputs), None, gives_last=True)

    # The state [I | 0], with values of [0 | v], ends as [transition | offset].
    query, key, value, *gates = calls.between.select(inputs)
    identity = torch.eye(key_dim, key_dim + value_dim, dtype=last.dtype, device=last.device)
    widened = (query, key, F.pad(value, (key_dim, 0)), *gates)
    _, maps = calls.between.run(widened, identity.expand(calls.between.count, heads, -1, -1), gives_last=True)
    transitions, offsets = maps.split([key_dim, value_dim], 3)

    first = _FirstStates.apply(transitions, torch.cat([last, offsets])[calls.inner], calls, *inputs)
    of_others, _ = calls.continuing.run(calls.continuing.select(inputs), first, gives_last=False)
    return torch.cat([of_roots, of_others]).index_select(0, calls.places)


class _Call:
    """The kernel's call on some of the runs, perhaps on none."""

    def __init__(self, runs: Runs, is_chosen: np.ndarray) -> None:
        self.count = int(is_chosen.sum())
        self.host_tokens = runs.tokens(is_chosen)[0]
        self._tokens = runs.on_device(self.host_tokens)
        self._spans = Spans.of(runs.lengths[is_chosen].tolist(), runs.device) if self.count else None

    def select(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        return [states.index_select(0, self._tokens) if self.count else states.detach()[:0] for states in inputs]

    def run(self, inputs: Sequence[Tensor], first: Tensor | None, gives_last: bool) -> tuple[Tensor, Tensor]:
        _, key, value, log_decay, _ = inputs
        if self._spans is None:
            if first is None:
                first = value.new_zeros(0, value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)
            # No tokens, but they keep `first` in the graph, so that this rank takes part in backward's exchange.
            return first[:, :, 0].to(value.dtype), first
        with on_device(value.device):
            output, last = _kernel(log_decay)(
                *(states[None] for states in inputs),
                initial_state=first,
                output_final_state=gives_last,
                use_qk_l2norm_in_kernel=True,
                cu_seqlens=self._spans.offsets,
                cu_seqlens_cpu=self._spans.host_offsets,
            )
        return output.squeeze(0), last


class _TreeCalls:
    def __init__(self, halo: Halo) -> None:
        self.runs = runs = Runs(halo)
        is_between = runs.is_inner & ~runs.is_root
        self.roots, self.between, self.continuing = (
            _Call(runs, is_chosen) for is_chosen in (runs.is_root, is_between, ~runs.is_root)
        )
        self.places = runs.on_device(np.concatenate([self.roots.host_tokens, self.continuing.host_tokens]).argsort())
        """Of the local tokens, among the outputs of the roots and then of the others."""
        rows = np.where(runs.is_root, runs.is_root.cumsum(), self.roots.count + is_between.cumsum()) - 1
        self.inner = runs.on_device(rows[runs.is_inner])
        """Of the inner runs, among the roots and then the runs between."""
        self.between_in_inner = runs.on_device(np.flatnonzero(is_between[runs.is_inner]))
        self.between_in_continuing = runs.on_device(np.flatnonzero(is_between[~runs.is_root]))


class _FirstStates(torch.autograd.Function):
    """`inputs` get no gradient. They give it a backward on all ranks or on none, even on a rank without maps."""

    @staticmethod
    def forward(ctx: Any, transitions: Tensor, offsets: Tensor, calls: _TreeCalls, *inputs: Tensor) -> Tensor:
        with torch.autocast(offsets.device.type, enabled=False):
            first, factors = calls.runs.first_states(transitions, offsets)
        ctx.save_for_backward(first, *factors)
        ctx.calls, ctx.inputs = calls, len(inputs)
        return first

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        (first, *factors), calls = ctx.saved_tensors, ctx.calls
        with torch.autocast(first.device.type, enabled=False):
            last = calls.runs.last_gradients(gradients, factors)
            of_transitions = last[calls.between_in_inner] @ first[calls.between_in_continuing].mT
        return of_transitions, last, None, *[None] * ctx.inputs
