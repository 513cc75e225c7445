"""The state-space scan on flash-linear-attention's simple GLA kernel, which has no context parallelism of its own.

Every run of tokens starts from 0, and so gives its affine map. The maps give the true first states.
"""

import numpy as np
import torch
from torch import Tensor

from seqshard.mixers.recurrent.decay_scan import Links
from seqshard.parallel.devices import on_device
from seqshard.parallel.layout import Spans


def simple_gla(
    query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor, links: Links, after: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The output, and without a tree the fp32 states after the local tokens `after`, each of which ends a document."""
    log_decay, value = log_decay.float(), (value * rate[..., None]).to(value.dtype)
    if links.runs is not None:
        return _on_tree([query, key, value, log_decay], links), None
    pieces, gives_last = links.halo.pieces, links.is_needed or after is not None
    output, last = _run([query, key, value, log_decay], pieces, None, gives_last)
    if links.is_needed:
        # The output is linear in the first state, so one matmul adds its part, and the kernel runs only once.
        reached = pieces.lengths[0]
        # Tokens last, because a GPU's cumsum along the first axis takes them one after another.
        from_start = log_decay[:reached].T.contiguous().cumsum(1).exp().T
        first = links.first_states(from_start[-1:], last[-1:])[0]
        by_group = first.view(key.shape[1], -1, key.shape[2]).to(query.dtype)
        of_first = (query[:reached].transpose(0, 1) @ by_group.mT).transpose(0, 1).reshape(reached, *value.shape[1:])
        continued = torch.addcmul(output[:reached], of_first, from_start[..., None].to(output.dtype))
        output = continued if reached == len(output) else torch.cat([continued, output[reached:]])
        if after is not None:
            last[0] += from_start[-1, :, None, None] * first
    return output, None if after is None else last[torch.bucketize(after, pieces.offsets[1:].long(), right=True)]


def _on_tree(inputs: list[Tensor], links: Links) -> Tensor:
    """Two calls, whatever the tree: one for the runs' maps, and one from their first states."""
    runs, calls = links.runs, links.halo.pieces.calls
    assert runs is not None
    if simple_gla not in calls:
        order = runs.starts.argsort()
        numbers = links.on_device(order.argsort())
        owners = links.on_device(np.arange(len(order)).repeat(runs.lengths[order]))
        spans = Spans.of(runs.lengths[order].tolist(), runs.device)
        calls[simple_gla] = spans, owners, numbers[links.inner], numbers[links.continuing]
    spans, owners, inner, continuing = calls[simple_gla]
    _, last = _run(inputs, spans, None, True)
    decays = last.new_zeros(last.shape[:2]).index_add(0, owners, inputs[3])[inner].exp()
    first = torch.zeros_like(last).index_copy(0, continuing, links.first_states(decays, last[inner]))
    return _run(inputs, spans, first, False)[0]


def _run(inputs: list[Tensor], spans: Spans, first: Tensor | None, gives_last: bool) -> tuple[Tensor, Tensor]:
    from fla.ops.simple_gla import chunk_simple_gla

    query, key, value, log_decay = inputs
    # The kernel wants a query and a key for each head.
    query, key = (states.repeat_interleave(value.shape[1] // key.shape[1], 1) for states in (query, key))
    with on_device(value.device):
        output, last = chunk_simple_gla(
            *(states[None] for states in (query, key, value, log_decay)),
            scale=1.0,
            initial_state=first,
            output_final_state=gives_last,
            state_v_first=True,
            cu_seqlens=spans.offsets,
            cu_seqlens_cpu=spans.host_offsets,
        )
    return output.squeeze(0), last
