"""Routing replay: record the experts that a rollout's routers choose, and have a later forward use the same.

Whatever a router computes before and after, it chooses with one `topk` over all experts. So a torch function mode
around the stock router notes that call's indices, or gives it the recorded ones with their present scores. The gate
weights, and their gradients, then come from the family's own code.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointWrapper
from torch.overrides import TorchFunctionMode

from seqshard.errors import BatchError, UnsupportedModelError
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.documents import Documents
from seqshard.parallel.layout import Layout, with_filler
from seqshard.patches.device_map import CHECKPOINT
from seqshard.patches.routers import routed_layers
from seqshard.patches.state import patch_of, shadowed
from seqshard.patches.structure import backbone_of, decoder_within

FREE = -1
"""In the place of all of a token's experts in a layer, it leaves the choice to the router."""
_MALFORMED = torch.iinfo(torch.int16).max
_HASH_BASE = 0x1E3779B97F4A7C15


class _Run(NamedTuple):
    experts: Tensor
    marks: Tensor
    largest: Tensor


class RoutedExperts:
    """The experts that tokens were given: [tokens, routed layers, top k], on the host.

    It is held in runs, so that the samples of one prompt share that prompt's. Nor do wrappers move it to the device.
    """

    def __init__(self, runs: Iterable[_Run]) -> None:
        self._runs = list(runs)

    @classmethod
    def of(cls, experts: Tensor) -> "RoutedExperts":
        """From [tokens, routed layers, top k] of integers."""
        tokens, layers, top_k = experts.shape
        kept, marks, largest = torch.empty(experts.shape, dtype=torch.int16), *torch.zeros(2, tokens, dtype=torch.long)
        for layer in range(layers):  # as the whole may be too large for int64
            own = experts[:, layer].to("cpu", torch.long).sort().values
            is_valid = (own == FREE).all(1) | ((own[:, 0] >= 0) & own.diff().all(1))
            kept[:, layer], largest = own, largest.maximum(own[:, -1].where(is_valid, _MALFORMED))
            for place in range(top_k):
                marks = (marks ^ (marks >> 31)) * _HASH_BASE + own[:, place]
        return cls([_Run(kept, marks & (2**63 - 1), largest)])

    @classmethod
    def join(cls, parts: Iterable["RoutedExperts"]) -> "RoutedExperts":
        """End to end, as the documents of a packed row are."""
        return cls(run for part in parts for run in part._runs)

    def tensor(self) -> Tensor:
        return torch.cat([run.experts for run in self._runs])

    @property
    def shape(self) -> tuple[int, ...]:
        return sum(len(run.experts) for run in self._runs), *self._runs[0].experts.shape[1:]

    @property
    def marks(self) -> Tensor:
        """[tokens]: a hash of each one's experts. Tokens that differ in it cannot be computed as one."""
        return torch.cat([run.marks for run in self._runs])

    @property
    def largest(self) -> Tensor:
        """[tokens]: each one's largest expert, or more than any if its choices are malformed."""
        return torch.cat([run.largest for run in self._runs])

    def at(self, tokens: Tensor) -> Tensor:
        edges = torch.tensor([0, *(len(run.experts) for run in self._runs)]).cumsum(0)
        owners = torch.bucketize(tokens, edges, right=True) - 1
        found = torch.empty(len(tokens), *self.shape[1:], dtype=torch.int16)
        for owner in owners.unique().tolist():
            places = (owners == owner).nonzero()[:, 0]
            found[places] = self._runs[owner].experts[tokens[places] - edges[owner]]
        return found


def as_routed_experts(given: Any, shape: tuple[int, ...]) -> RoutedExperts:
    """A forward's argument, for a batch of this `shape`."""
    if isinstance(given, Tensor) and given.ndim == 4 and given.shape[:2] == shape and given.shape[2:].numel():
        if given.is_floating_point():
            raise BatchError(f"routed_experts is {given.dtype}. Pass the experts' numbers as integers.")
        return RoutedExperts.of(given.flatten(0, 1))
    if isinstance(given, RoutedExperts) and given.shape[0] == shape[0] * shape[1]:
        return given
    found = f"has shape {list(given.shape)}" if isinstance(given, Tensor | RoutedExperts) else "is not a tensor"
    raise BatchError(
        f"routed_experts {found}, but the batch is {list(shape)}. Pass [batch, length, routed layers, top k], or the "
        "samples' RoutedExperts joined in the order of the tokens."
    )


def check_replay(root: nn.Module) -> None:
    """Raises unless this parallelized model's routing can be recorded and replayed exactly."""
    patch = patch_of(root)
    family, decoder = patch.family, _decoder(root)
    if not patch.has_routers:
        raise UnsupportedModelError(f"{type(root).__name__} has no routers, so there is no routing to replay.")
    if patch.stage is not None:
        raise UnsupportedModelError(
            "Routing replay follows a rollout, which needs all layers in one process. Use pp=1."
        )
    if obstacle := family.replay_obstacle:
        raise UnsupportedModelError(
            f"{obstacle}, so the routing of a {decoder.config.model_type} model cannot be replayed. Train without that."
        )
    for layer in routed_layers(decoder, family):
        wrappers = (module for module in layer.modules() if isinstance(module, CheckpointWrapper))
        if any(family.is_router(module) for wrapper in wrappers for module in wrapper.modules()):
            raise UnsupportedModelError(
                f"Part of a {type(layer).__name__} is checkpointed by itself, and in backward its router would choose "
                "anew. For routing replay, checkpoint entire layers."
            )


def check_routed_experts(root: nn.Module, experts: RoutedExperts, documents: Documents) -> None:
    """Whatever stands at padding is not looked at."""
    family = patch_of(root).family
    decoder = _decoder(root)
    sizes, layers = family.router_sizes(decoder.config), len(routed_layers(decoder, family))
    if experts.shape[1:] != (layers, sizes.top_k):
        raise BatchError(
            f"routed_experts has {experts.shape[1]} layers of {experts.shape[2]} experts for each token, but the model "
            f"has {layers} routed layers that choose {sizes.top_k}. Record them with this model."
        )
    if len(faulty := (documents.real(experts.largest) >= sizes.choices).nonzero()):
        row, place = divmod(int(documents.slots[faulty[0]]), documents.shape[1])
        raise BatchError(
            f"routed_experts is wrong at row {row}, position {place}. In each layer, give a token different experts "
            f"from 0 to {sizes.choices - 1}, or only {FREE} to leave the choice to the router."
        )


def _decoder(root: nn.Module) -> Any:
    family = patch_of(root).family
    return decoder_within(backbone_of(root, family), family)


class Choices:
    """What a forward does about its routers' choices. A routed layer hands itself to `run`."""

    def __init__(self, root: nn.Module) -> None:
        self._family = patch_of(root).family
        decoder = _decoder(root)
        self.sizes = self._family.router_sizes(decoder.config)
        self.layers = {layer: number for number, layer in enumerate(routed_layers(decoder, self._family))}
        self._running: set[nn.Module] = set()

    def choose(self, layer: int, scores: Tensor, own: Any) -> Any:
        """The result of a router's top-k. `own` is torch's, and `scores` are without any mask on groups of experts."""
        raise NotImplementedError

    def run(self, layer: nn.Module, forward: Callable[..., Any], *args: Any) -> Any:
        """Also within what the layer checkpoints, so that its second run has the same experts."""
        checkpoint: Any = getattr(layer, CHECKPOINT, None)

        def watched(function: Callable[..., Any], *inputs: Any) -> Any:
            with self._watching(layer):
                return function(*inputs)

        with shadowed(layer, CHECKPOINT, lambda function, *inputs: checkpoint(partial(watched, function), *inputs)):
            return watched(forward, *args)

    @contextmanager
    def _watching(self, layer: nn.Module) -> Iterator[None]:
        if layer in self._running:
            yield
            return
        mode = _FinalTopK(self, self.layers[layer])
        with ExitStack() as stack:
            self._running.add(layer)
            stack.callback(self._running.remove, layer)
            for owner, name in self._family.choosers(layer):
                stack.enter_context(shadowed(owner, name, partial(_call_in, mode, getattr(owner, name))))
            yield
        if not mode.has_chosen:
            raise UnsupportedModelError(
                f"The router of a {type(layer).__name__} took no top {self.sizes.top_k} of {self.sizes.choices} "
                "experts with torch.topk, so its choices cannot be recorded or replayed. Load the model without "
                "kernels that replace the router, or train without routing replay."
            )


class Recording(Choices):
    """Serves one forward after another."""

    def __init__(self, root: nn.Module) -> None:
        super().__init__(root)
        self._chosen: dict[int, Tensor] = {}

    def choose(self, layer: int, scores: Tensor, own: Any) -> Any:
        self._chosen[layer] = own.indices.flatten(0, -2).short()
        return own

    def take(self) -> Tensor:
        """The last forward's [held tokens, routed layers, top k]."""
        chosen, self._chosen = self._chosen, {}
        return torch.stack([chosen[layer].to(chosen[0].device) for layer in self.layers.values()], 1)


class Replay(Choices):
    def __init__(self, root: nn.Module, experts: RoutedExperts, layout: Layout) -> None:
        super().__init__(root)
        local = experts.at(layout.computed(layout.documents.slots, layout.local_range))
        self._local = send_ahead(with_filler(local, FREE), layout.device)

    def choose(self, layer: int, scores: Tensor, own: Any) -> Any:
        given = self._local[:, layer].to(scores.device).reshape(own.indices.shape)
        indices = own.indices.where(given == FREE, given)
        return torch.return_types.topk((own.values.where(given == FREE, scores.gather(-1, indices)), indices))


class _FinalTopK(TorchFunctionMode):
    def __init__(self, choices: Choices, layer: int) -> None:
        super().__init__()
        self._choices, self._layer, self.has_chosen = choices, layer, False
        self.masking: tuple[Tensor, Tensor] | None = None
        """The last `masked_fill`'s input and result."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, sizes = func(*args, **(kwargs or {})), self._choices.sizes
        if func in (torch.masked_fill, Tensor.masked_fill):
            self.masking = args[0], result
        elif func in (torch.topk, Tensor.topk):
            scores = args[0] if args else kwargs["input"]
            # Any other top-k is within groups of experts, or among those groups.
            if (scores.shape[-1], result.indices.shape[-1]) == (sizes.choices, sizes.top_k):
                # DeepSeek-V2 zeroes the scores outside the best groups, where a replayed expert may lie by now.
                if self.masking is not None and self.masking[1] is scores:
                    scores = self.masking[0]
                self.has_chosen = True
                return self._choices.choose(self._layer, scores, result)
        return result


@torch.compiler.disable
def _call_in(mode: _FinalTopK, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        result = function(*args, **kwargs)
    mode.masking = None
    return result
