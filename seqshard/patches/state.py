"""What `parallelize` leaves on a model, and the reversible ways in which seqshard changes a module."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from inspect import Signature, signature
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from seqshard.errors import UnsupportedModelError
from seqshard.loss.fused import TokenScores
from seqshard.parallel.arrangement import Freedom
from seqshard.parallel.mesh import Mesh
from seqshard.patches.activations.memory_options import MemoryOptions
from seqshard.patches.checks.authors import authors
from seqshard.patches.families.base import Family
from seqshard.patches.pipeline.stage import Stage

PATCH_ATTRIBUTE = "_seqshard"
# Beside the patches, because a lock cannot be copied or pickled.
_TURNS: "WeakKeyDictionary[Patch, RLock]" = WeakKeyDictionary()


class _Uncopied(dict[Any, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _Uncopied, ()


@dataclass(eq=False)
class Patch:
    """One instance's settings, shared by all the modules that were patched. A copy of it takes no module along."""

    mesh: Mesh
    family: Family
    position_limit: int | None
    """The length of the model's table of learned positions, if it has one."""
    length_dependent_rotaries: list[str]
    """Names, within the decoder, of rotary modules whose frequencies follow the largest position."""
    has_routers: bool
    had_kernels: bool
    """Whether the stock model used kernels from the Hub."""
    loss_backend: str = "auto"
    attention_kernel: str = "auto"
    exchange: str = "auto"
    share_prefixes: bool = True
    memory_options: MemoryOptions = field(default_factory=MemoryOptions)
    frozen: set[str] = field(default_factory=set)
    """Names of the weights that were frozen because they take no gradient."""
    stage: Stage | None = None
    """Once the layers have been split over ranks."""
    reduces_experts: bool = False
    """Whether a trainer is there to average and clip the gradients of split experts."""
    rotary_states: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What each of `length_dependent_rotaries` held after this rank's last sharded forward."""
    checked: dict[Any, Any] = field(default_factory=_Uncopied)
    """What was found when the model, its backbone, its head and its experts were last checked."""
    scores: TokenScores | None = None
    """Where the fused head notes its targets' scores, while a trainer wants them."""
    expert_loads: dict[nn.Module, Tensor] | None = None
    """Where forwards with gradients add up each routed layer's load on this rank, while a trainer wants that."""
    fed_encoders: int = 0
    """A bit for each encoder that may have had media on some rank, in a forward with gradients. A trainer clears it."""
    neftune_alpha: float = 0.0
    """NEFTune's `neftune_noise_alpha`, while a trainer trains with it."""
    _stock_calls: list[None] = field(default_factory=list)

    @property
    def turn(self) -> RLock:
        """A forward shadows the head and others for a while, so threads that share the model must take turns."""
        return _TURNS.setdefault(self, RLock())

    @property
    def freedom(self) -> Freedom:
        """A family's own mixers pass their state from rank to rank, which needs contiguous shards."""
        return "none" if self.exchange == "all_to_all" else "order" if self.family.mixers else "zigzag"

    @property
    def runs_stock(self) -> bool:
        return bool(self._stock_calls)

    @property
    def is_between_passes(self) -> bool:
        """Whether a forward would have to start a pass through the stages."""
        return self.stage is not None and self.stage.visit is None

    @contextmanager
    def as_stock(self) -> Iterator[None]:
        """Within this, the model is the stock one. Calls may nest, or overlap in several threads."""
        if self.stage is not None:
            raise self.stage.refusal("Decoding")
        self._stock_calls.append(None)
        try:
            yield
        finally:
            self._stock_calls.pop()

    @contextmanager
    def scoring(self, scores: TokenScores) -> Iterator[None]:
        previous, self.scores = self.scores, scores
        try:
            yield
        finally:
            self.scores = previous


def patch_of(module: nn.Module) -> Patch:
    return vars(module)[PATCH_ATTRIBUTE]


def is_patched(module: nn.Module) -> bool:
    return PATCH_ATTRIBUTE in vars(module)


def stock_mixer_forward(mixer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """For a family's own forward of a token mixer that was not given a `Mixing`, as in `generate`."""
    if not patch_of(mixer).runs_stock:
        raise UnsupportedModelError(
            f"{type(mixer).__name__} was not given the batch's layout, so it cannot see the other shards. "
            "Call the model or its decoder, not a layer."
        )
    return type(mixer).forward(mixer, *args, **kwargs)


class _Override:
    """A function that stands in for a class's method, under that method's name and signature."""

    def __init__(self, function: Callable[..., Any], owner: type, name: str) -> None:
        self.function, self.owner, self.__name__ = function, owner, name

    @property
    def __signature__(self) -> Signature:
        return signature(getattr(self.owner, self.__name__))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def override(module: nn.Module, name: str, function: Callable[..., Any], attribute: str | None = None) -> None:
    """Make `function(module, ...)` this one instance's method, in a way that survives deepcopy and pickle."""
    # A closure would go on calling the original after a deepcopy, and a bound method would unpickle as the
    # class's own. With `__func__`, accelerate's autocast wrapper is a bound method and not such a closure.
    unbound = _Override(function, type(module), name)
    method = partial(unbound, module)
    vars(method).update(__func__=unbound, __self__=module, __name__=name)
    setattr(module, attribute or name, method)


def is_overridden(method: Any) -> bool:
    """Whether `override` made this method, or one that it wraps."""
    return _Override.__module__ in authors(method)


@contextmanager
def shadowed(owner: object, name: str, value: Any) -> Iterator[None]:
    """For a while, `value` hides this instance's attribute, method or child module."""
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has its own mode again, where `train()` would give them all the same."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def reshard(model: nn.Module, *hook_arguments: Any) -> None:
    """A forward without a backward leaves FSDP2's root unsharded, and so it would miss the next optimizer step."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
