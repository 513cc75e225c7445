"""flash-linear-attention's kernels for Gated DeltaNet, on this rank's pieces."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from packaging.version import Version
from torch import Tensor

from seqshard.parallel.crossings import Crossings
from seqshard.parallel.devices import on_device
from seqshard.parallel.layout import Spans
from seqshard.parallel.precision import HALF_DTYPES, is_ampere_or_later

OLDEST_VERSION = "0.6"


def runs_fla(states: Tensor) -> bool:
    """In fp32 its products would be TF32, and its exchange between ranks is written for NVIDIA alone."""
    return states.dtype in HALF_DTYPES and is_ampere_or_later(states.device) and not torch.version.hip and has_fla()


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


def fla_convolution(states: Tensor, weight: Tensor, pieces: Spans) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d

    with on_device(states.device):
        output, _ = causal_conv1d(
            states[None], weight, activation="silu", cu_seqlens=pieces.offsets, cu_seqlens_cpu=pieces.host_offsets
        )
    return output.squeeze(0)


def fla_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, crossings: Crossings
) -> Tensor:
    """Its context parallelism also combines affine maps. Only its builder needs equal shards, so that is passed by."""
    from fla.ops.cp import FLACPContext
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    pieces = {"cu_seqlens": crossings.pieces.offsets, "cu_seqlens_cpu": crossings.pieces.host_offsets}
    context = None
    if crossings.mesh.sp_size > 1:
        context = FLACPContext(
            group=crossings.mesh.sp_group,
            is_first_rank=not crossings.ranks_before,
            pre_num_ranks=crossings.ranks_before,
            is_last_rank=not crossings.ranks_after,
            post_num_ranks=crossings.ranks_after,
            **pieces,
        )
    rows = (states[None] for states in (query, key, value, log_decay, rate))
    with on_device(query.device):
        output, _ = chunk_gated_delta_rule(*rows, use_qk_l2norm_in_kernel=True, cp_context=context, **pieces)
    return output.squeeze(0)
