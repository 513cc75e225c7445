"""A stage's place in the model, and what stands in for the modules that other stages hold.

The stock decoder runs on every stage. The layers before the stage's own give the state that has arrived, and the
first layer after them takes the updated state and ends the forward.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from seqshard.errors import BoundaryError, UnsupportedModelError
from seqshard.loss.router_aux import RouterStats
from seqshard.parallel.layout import Layout
from seqshard.parallel.pipeline import Boundary

Role = Literal["token embeddings", "position embeddings", "before", "earlier layer", "later layer", "after"]


class StageEnd(BaseException):
    """Unwinds a forward that has passed its stage's last layer. No `except Exception` on the way may take it."""


@dataclass(eq=False)
class Visit:
    """One micro-batch's forward on this stage."""

    arrived: Boundary | None
    layout: Layout
    has_begun: bool = False
    ids: Tensor | None = None
    router_stats: RouterStats | None = None
    streams: Tensor | None = None
    """What the stage's last layer gave, unless this is the last stage."""


@dataclass(eq=False)
class Stage:
    ranges: list[range]
    """The layers of each stage."""
    index: int
    tied: list[tuple[str, str]]
    """The weights that both ends of the model hold, by their names on the first stage and on the last."""
    routed: list[bool]
    """For each layer, whether it has a router."""
    experts: int
    adapters: frozenset[str]
    """Those that the model had when it was split."""
    layer_output: Callable[[Tensor], Any]
    """The family's."""
    steps: int = 0
    visit: Visit | None = None
    objection: Exception | None = None
    """What this rank has found during a pass, for all ranks to raise at its end."""

    @property
    def layers(self) -> range:
        return self.ranges[self.index]

    @property
    def is_last(self) -> bool:
        return self.index == len(self.ranges) - 1

    def take_objection(self) -> Exception | None:
        objection, self.objection = self.objection, None
        return objection

    def refusal(self, what: str) -> UnsupportedModelError:
        return UnsupportedModelError(
            f"{what} needs the full model, but at pp={len(self.ranges)} this rank holds only layers "
            f"[{self.layers.start}, {self.layers.stop}). Load the saved model at pp=1, with a device_map if it is "
            "too large for one device."
        )

    def begin(self, inputs: dict[str, Tensor], router_stats: RouterStats | None) -> dict[str, Tensor]:
        """Before the decoder runs. Gives its per-token inputs."""
        if (visit := self.visit) is None:
            raise self.refusal("A direct call of the decoder")
        if visit.has_begun:
            raise BoundaryError("The boundary state is stale: a forward has used it. Call the model once for a batch.")
        arrived = visit.arrived
        if arrived is not None and arrived.ids is not None:
            inputs = {**inputs, "input_ids": arrived.ids}
        if arrived is not None and router_stats is not None:
            router_stats.earlier = arrived.routing
        visit.has_begun, visit.ids, visit.router_stats = True, inputs.get("input_ids"), router_stats
        return inputs


class StandIn(nn.Module):
    """Has the plain attributes of the module that it replaces, and none of its weights."""

    like: Tensor
    role: Role
    stage: Stage
    width: int

    def __init__(self, skeleton: nn.Module, role: Role, stage: Stage, width: int, like: Tensor) -> None:
        super().__init__()
        plain = {name: value for name, value in vars(skeleton).items() if isinstance(value, int | float | str)}
        vars(self).update({name: value for name, value in plain.items() if not name.startswith("_")})
        # Past `__setattr__`, so that the skeleton is no child.
        vars(self).update(skeleton=skeleton, role=role, stage=stage, width=width)
        self.register_buffer("like", like, persistent=False)  # it follows the model to another dtype

    @property
    def weight(self) -> Tensor:
        """Empty. Llama 4 asks its embeddings' for the device."""
        return self.like

    def extra_repr(self) -> str:
        return f"{type(self.skeleton).__name__} on another stage"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if (visit := self.stage.visit) is None:
            raise self.stage.refusal("This call")
        given: Any = args[0] if args else kwargs.get("hidden_states")
        if self.role == "later layer":
            visit.streams = given
            raise StageEnd
        if self.role == "after" or visit.arrived is None:
            raise UnsupportedModelError(
                f"A {type(self.skeleton).__name__} of the last stage was called before the layers. Name it in the "
                "family's before_layers: docs/design.md."
            )
        if self.role == "earlier layer":
            # Autocast would take a leaf for a weight, share one cast of it, and so add up its gradients in bf16.
            return self.stage.layer_output(visit.arrived.streams.view_as(visit.arrived.streams))
        if self.role == "before":
            return given
        # The decoder needs only their shape and dtype. If it used their values, the loss would show it.
        shape = (*given.shape, self.width) if self.role == "token embeddings" else ()
        return torch.full(shape, torch.nan, dtype=self.like.dtype, device=visit.arrived.streams.device)


@contextmanager
def full_structure(model: nn.Module) -> Iterator[None]:
    """Within this the other stages' modules are back, on the meta device, for code that saves or checks a model."""
    places = [
        (parent, name, child)
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, StandIn)
    ]
    for parent, name, stand_in in places:
        parent.register_module(name, vars(stand_in)["skeleton"])
    try:
        yield
    finally:
        for parent, name, stand_in in places:
            parent.register_module(name, stand_in)
