"""Expert parallelism in a dry run. The dispatch is the real one, but a router without values cannot count its rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import ceil
from typing import Any
from unittest.mock import patch

from torch import Tensor, nn

from seqshard.parallel import dispatch
from seqshard.parallel.mesh import Mesh
from seqshard.patches import experts
from seqshard.patches.structure import base_of
from seqshard.plan.meter import Meter, Routed


@contextmanager
def fake_dispatch(model: Any, mesh: Mesh, meter: Meter, load: float) -> Iterator[None]:
    """Splits the experts for a while. This rank routes evenly, and gets `load` times an even share if there is that."""
    counts = {module: module.num_experts for module in experts.routed_experts(model)}
    modules = [module for module in model.modules() if base_of(module) in counts]
    wrapped = {module.base_layer for module in modules if module not in counts}
    ep, pairs_in_a_row = mesh.ep_size, 0.0

    def note(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        states, *others = (one for one in (*args, *kwargs.values()) if isinstance(one, Tensor))
        if others:
            tokens, top_k = states.shape[:-1].numel(), others[0].shape[-1]
            meter.routed.append(Routed(tokens, counts[base_of(module)], top_k, states.shape[-1] * states.itemsize))

    def exchange_counts(outgoing: Tensor, mesh: Mesh) -> dispatch.Counts:
        nonlocal pairs_in_a_row
        call = meter.routed[-1]
        sent = ceil(call.rows_for_a_rank(ep))
        received = min(ceil(load * sent), call.tokens)
        pairs = ceil(call.tokens * min(load * call.top_k, ep * min(call.top_k, call.experts // ep)))
        pairs_in_a_row = pairs / (ep * received)
        return dispatch.Counts([sent] * ep, [received] * ep, pairs)

    def exchange_rows(tensors: tuple[Tensor, ...], sent: list[int], received: list[int], mesh: Mesh) -> Any:
        meter.dispatched += min(sent[0], received[0]) * sum(rows.shape[1] * rows.itemsize for rows in tensors)
        return tuple(rows.new_empty(sum(received), rows.shape[1]) for rows in tensors)

    def pairs_by_tile(numbers: Tensor, rows: int) -> list[int]:
        return [ceil(min(rows, len(numbers) - start) * pairs_in_a_row) for start in range(0, len(numbers), rows)]

    with ExitStack() as stack:
        for module in modules:
            if module not in wrapped:
                stack.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        if ep > 1:
            stack.enter_context(_restored(modules))
            stack.enter_context(patch.multiple(dispatch, exchange_counts=exchange_counts, exchange_rows=exchange_rows))
            stack.enter_context(patch.object(experts, "pairs_by_tile", pairs_by_tile))
            experts.split_experts(model, mesh)
        yield


@contextmanager
def _restored(modules: list[nn.Module]) -> Iterator[None]:
    """On the meta device a split loses no values, so it can be undone."""
    values = {weight: weight.data for module in modules for weight in module.parameters()}
    attributes = {module: dict(vars(module)) for module in modules}
    try:
        yield
    finally:
        for module, own in attributes.items():
            module.__dict__ = own
        for weight, data in values.items():
            weight.data = data
