"""What in Llama 4's layers depends on a token's row: the attention temperature, and the experts' input."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.integrations.moe import _grouped_mm

from seqshard.mixers.base import MIXING_ARGUMENT, Mixing
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import matmul_dtype
from seqshard.patches.arguments import CACHES


def tuned_attention_forward(attention: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The stock temperature follows a token's row plus the cache's length. So a stand-in cache has one for each row."""
    if (mixing := kwargs.get(MIXING_ARGUMENT)) is not None:
        kwargs |= {name: _Offsets(mixing) for name in CACHES if name in kwargs}
    return type(attention).forward(attention, *args, **kwargs)


class _Offsets:
    def __init__(self, mixing: Mixing) -> None:
        self._mixing = mixing

    @torch.compiler.disable
    def get_seq_length(self, layer: int) -> Tensor:
        """[local tokens]: how many tokens of its document come before each, less its row."""
        layout = self._mixing.layout
        # A rollout numbers each prompt from 0.
        depths = layout.local_positions if self._mixing.is_cached else _local_depths(layout)
        return depths - torch.arange(len(depths), device=depths.device)

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        return key, value


def _local_depths(layout: Layout) -> Tensor:
    if _Offsets not in layout.plans:
        parts = [layout.spans.paths.token_depths[one.start : one.stop] for one in layout.shards[layout.mesh.sp_rank]]
        layout.plans[_Offsets] = send_ahead(torch.from_numpy(np.concatenate(parts)), layout.device)
    return layout.plans[_Offsets]


def moe_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """The stock block runs every expert on every token, times a score that is 0 unless the expert was chosen."""
    states = hidden_states.flatten(0, -2)
    scores, logits = block.router(states)
    chosen = scores.detach().topk(block.top_k).indices
    return block.shared_expert(states) + block.experts(states, chosen, scores.gather(1, chosen)), logits


def experts_forward(experts: Any, states: Tensor, chosen: Tensor, scores: Tensor) -> Tensor:
    """[tokens, hidden], and twice [tokens, top k] -> [tokens, hidden]. A score scales its expert's input."""
    numbers, order = chosen.flatten().sort()
    rows = states[order // chosen.shape[1]] * scores.flatten()[order, None]
    ends = torch.searchsorted(numbers, torch.arange(experts.num_experts, device=rows.device), right=True).int()
    if isinstance(experts, nn.ModuleList):  # as a quantised model has them
        parts = rows.tensor_split(ends[:-1].tolist())
        results = torch.cat([expert(part) for expert, part in zip(experts, parts, strict=True)])
    else:
        gate, up = _by_expert(rows, experts.gate_up_proj, ends).chunk(2, 1)
        results = _by_expert(experts.act_fn(gate) * up, experts.down_proj, ends)
    return results[order.argsort()].unflatten(0, chosen.shape).sum(1, dtype=results.dtype)


def _by_expert(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    dtype = matmul_dtype(rows, weights)
    rows, weights = rows.to(dtype), weights.to(dtype)
    if dtype == torch.float64 or any(size % 8 for size in weights.shape[1:]):  # torch has no grouped GEMM for these
        return torch.cat(list(map(torch.mm, rows.tensor_split(ends[:-1].tolist()), weights)))
    return _grouped_mm(rows, weights, ends)
