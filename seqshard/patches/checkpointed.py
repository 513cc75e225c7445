"""One checkpointed call of a layer: what it saves goes to the host, and its attention runs only once."""

from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from seqshard.errors import UnsupportedModelError
from seqshard.parallel.layout import Layout
from seqshard.parallel.scoring import Scoring
from seqshard.parallel.ulysses import ulysses_attention
from seqshard.patches.head_groups import attend_in_groups
from seqshard.patches.host_memory import Parked, ParkedView, Shelf
from seqshard.patches.levers import Levers
from seqshard.patches.replay import RandomState

# Set within the function that is checkpointed, so the second run has it too, on whichever thread.
_RUNNING: ContextVar["LayerCall | None"] = ContextVar("seqshard_layer_call", default=None)


class _Kept(NamedTuple):
    output: Tensor | ParkedView
    requires_grad: bool
    random: RandomState | None
    """After attention's dropout, which later dropout must follow as it did the first time."""


class LayerCall:
    """Only the checkpoint holds it, so it ends with the layer's backward."""

    def __init__(
        self, shelf_of: Callable[[torch.device], Shelf] | None, levers: Levers, earlier: list[ref[Parked]]
    ) -> None:
        """Without `shelf_of`, nothing is offloaded. `earlier` is what the layer before has offloaded."""
        self._shelf_of, self._levers, self._earlier = shelf_of, levers, earlier
        self._parked: dict[tuple[int, torch.dtype], Parked] = {}
        self._kept: list[_Kept] = []
        self._replays: list[_Kept] | None = None
        self._has_run = False

    def checkpoint(
        self, checkpoint: Callable[..., Any], function: Callable[..., Any], *inputs: Any, **options: Any
    ) -> tuple[Any, list[Parked]]:
        """The layer's output, and what is on its way to the host."""
        saved: list[None] = []

        def pack_input(tensor: Tensor) -> Tensor | ParkedView:
            saved.append(None)
            packed = self._pack(tensor)
            self._send()
            return packed

        def run(*args: Any, **kwargs: Any) -> Any:
            if self._has_run:
                self._replays = list(self._kept)
                self._prefetch()
            self._has_run = True
            token = _RUNNING.set(self)
            try:
                return function(*args, **kwargs)
            finally:
                _RUNNING.reset(token)

        try:
            with nullcontext() if self._shelf_of is None else saved_tensors_hooks(pack_input, _unpack):
                output = checkpoint(run, *inputs, **options)
            if self._shelf_of is not None and not saved and inputs[0].requires_grad:
                raise UnsupportedModelError(
                    "This checkpointing function stores a layer's input by itself, so offload_activations cannot. "
                    "Turn checkpointing on with transformers' own function, and without its offload=True."
                )
            return output, list(self._parked.values())
        finally:
            self._parked, self._shelf_of = {}, None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
        if not self._levers.keep_attention:
            # Without tiles the peak is the MLP's, to which the groups' outputs would only add.
            attend = _attend if self._levers.tile_tokens is None else attend_in_groups
            return attend(query, key, value, layout, scoring)
        if self._replays is not None:
            kept = self._replays.pop(0)
            if kept.random is not None:
                kept.random.restore()
            # Backward follows the first run's graph. This one only has to save the same tensors.
            return _unpack(kept.output).detach().requires_grad_(kept.requires_grad)
        if not torch.is_grad_enabled():
            raise UnsupportedModelError(REENTRANT)
        # The innermost hooks win, so checkpointing never learns of what attention saves.
        with saved_tensors_hooks(self._pack, _unpack):
            output = _attend(query, key, value, layout, scoring)
        random = RandomState(query.device) if scoring.dropout else None
        self._kept.append(_Kept(self._pack(output), output.requires_grad, random))
        self._send()  # only now, because attention may save a buffer before it has filled all of it
        return output

    def _pack(self, tensor: Tensor) -> Tensor | ParkedView:
        # The others are small, and shared by all layers: offsets, seeds, sinks.
        if self._shelf_of is None or tensor.ndim < 2 or not tensor.is_floating_point() or not tensor.numel():
            return tensor.detach()
        key = (tensor.untyped_storage().data_ptr(), tensor.dtype)
        if key not in self._parked:
            self._parked[key] = Parked(tensor)
        return self._parked[key].view(tensor)

    def _send(self) -> None:
        for parked in self._parked.values():
            assert self._shelf_of is not None
            parked.send(self._shelf_of(parked.device))

    def _prefetch(self) -> None:
        for reference in self._earlier:
            if (parked := reference()) is not None:
                parked.fetch()


REENTRANT = (
    "keep_attention needs attention's graph from the first run of a layer, and reentrant checkpointing builds none. "
    'Turn checkpointing on with {"use_reentrant": False}.'
)


@torch.compiler.disable
def attend_once(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    """Ulysses attention, or in a layer's second run under `keep_attention`, what it gave in the first."""
    call = _RUNNING.get()
    return (_attend if call is None else call.attend)(query, key, value, layout, scoring)


def _attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
    return ulysses_attention(query, key, value, layout, scoring).contiguous()


def _unpack(packed: Tensor | ParkedView) -> Tensor:
    return packed.read() if isinstance(packed, ParkedView) else packed
