"""`Mixer`, which is all that seqshard knows of a kind of token mixer, and `Mixing`, by which a layer runs one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor

from seqshard.mixers.step import Step, Tensors, tokens_kept
from seqshard.mixers.store import Store
from seqshard.parallel.layout import Layout

MIXING_ARGUMENT = "seqshard_mixing"

Prefilled = tuple[Tensor, dict[str, Sequence[Tensor]]]
"""A layer's output, and under each name of its state a tensor for each document that this rank will decode."""


@dataclass(frozen=True)
class Mixer:
    """A kind of token mixer: its plan, its sharded forward, its prefill and its decode cache.

    An instance has only settings, and the layers with equal ones share a plan. `forward`, `prefill` and the cache's
    `decode` take the same `inputs`, of which the first is a tensor on the layer's device, and give the same output.
    """

    kind: ClassVar[str]
    axes: ClassVar[dict[str, tuple[str, ...]]]
    """Of each tensor of its state. Handoffs store these names and `kind`, so they must not change."""
    is_recurrent: ClassVar[bool] = False
    """Whether decoding overwrites its state. If not, a step may take back some of the tokens that the last one fed."""
    shared: ClassVar[tuple[str, ...]] = ()
    """The tensors of its state that decoding only reads, so that one copy serves all the samples of a prompt."""
    keeps_choice: ClassVar[bool] = False
    """Whether it calls `kept_choice`. Its layers' checkpoints then have a `Keeper` even without a memory option."""

    window: int | None
    """How many tokens it reads, the newest included. None means all."""

    def plan(self, layout: Layout) -> Any:
        """What its layers need to know of the batch, worked out on the host, once for a forward and device.

        It must follow `layout.tree`. There `layout.spans` are branches, and `layout.spans.paths` says what comes before
        each, which may be on any earlier rank. `Halo` does so.
        """
        return layout

    def forward(self, plan: Any, *inputs: Any, **options: Any) -> Tensor:
        """[local tokens, ...] -> the same. Every rank must run the same collectives, in backward too."""
        raise NotImplementedError

    def prefill(self, plan: Any, route: "RouteOf", *inputs: Any, **options: Any) -> Prefilled:
        """As `forward`, without gradients or a tree. A `route` takes the state to the ranks that decode."""
        raise NotImplementedError

    def cache(self, store: Store) -> "LayerCache":
        """One layer's. It keeps its tensors in `store`, which has the prompts' states and follows the rows."""
        raise NotImplementedError

    @property
    def extents(self) -> dict[str, "Extent"]:
        """The axes whose size follows the number of tokens. Each ends with the latest one."""
        return {"token": Extent(self.window)}

    @property
    def shared_axes(self) -> dict[str, int]:
        """The axis along the tokens, of each `shared` tensor."""
        return {name: at for name in self.shared for at, axis in enumerate(self.axes[name]) if axis in self.extents}

    @property
    def header(self) -> dict[str, Any]:
        """What a handoff records of a layer, as JSON. It serves only a model whose layer gives the same."""
        return {"kind": self.kind, "window": self.window}

    def lengths(self, tokens: int) -> dict[str, int]:
        return {axis: tokens_kept(tokens // rate, window) for axis, (window, rate) in self.extents.items()}

    def shared_plan(self, layout: Layout, device: torch.device) -> Any:
        layout = layout.to(device)
        if self not in layout.plans:
            # From a copy, because a plan that held its own holder would wait for the garbage collector.
            layout.plans[self] = self.plan(replace(layout))
        return layout.plans[self]


class Mixing:
    """What each layer of a forward finds under `MIXING_ARGUMENT`. In a rollout, `cached` runs the mixers.

    It must not be a dataclass: FSDP2 would copy it on the way into each layer, and the layout would lose its plans.
    """

    def __init__(self, layout: Layout, cached: Callable[..., Tensor] | None = None) -> None:
        self.layout, self.holes, self._cached = layout, layout.local_holes, cached

    @property
    def is_cached(self) -> bool:
        return self._cached is not None

    # A plan differs with each batch's documents, so no graph of it could be used twice.
    @torch.compiler.disable
    def mix(self, mixer: Mixer, *inputs: Any) -> Tensor:
        if self._cached is not None:
            return self._cached(mixer, *inputs)
        return mixer.forward(mixer.shared_plan(self.layout, inputs[0].device), *inputs)


class Extent(NamedTuple):
    """An entry for each `rate` tokens of a document, and of those the ones that a `window` of entries still reads."""

    window: int | None
    rate: int = 1


class Route(Protocol):
    """The one all-to-all that brings an extent of each document to the ranks that decode it."""

    rows: Tensor
    """The local entries to send. One for several tokens is on the rank that holds its last."""

    def __call__(self, rows: Tensor) -> Sequence[Tensor]:
        """[those rows, ...] -> [its extent, ...] for each document that this rank decodes."""


RouteOf = Callable[[Extent], Route]


class LayerCache(Protocol):
    """One layer's KV cache or recurrent state, for the samples that one rank decodes together. Each is a row."""

    def decode(self, step: Step, *inputs: Any, **options: Any) -> Tensor:
        """[rows × width, ...] -> the same."""

    def state(self) -> Tensors:
        """Of a lone row, after its prompt and all that it has fed."""


@dataclass(frozen=True, eq=False)
class LayerState:
    """What one layer keeps of a prompt. It is never written to, so samples may share it."""

    mixer: Mixer
    tensors: Tensors


State = list[LayerState]
"""One prompt's, in the order in which the layers run. Empty if no token came before."""
