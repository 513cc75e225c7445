"""Activation checkpointing, and the two options that work through it: `offload_activations` and `keep_attention`.
An indexer's choice is kept across a layer's two runs in the same way, with or without them.

The options are put into the layers' checkpoints for one forward. Nothing stays on the model, so it does not matter when
or by whom checkpointing was turned on.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from inspect import unwrap
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper, CheckpointWrapper
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.attention.exchange import attend_across_shards, attend_in_groups
from seqshard.mixers.attention.mixer import attending_with
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.kept import KEEPER, kept_attention
from seqshard.parallel.layout import Layout
from seqshard.parallel.rng import RandomState
from seqshard.patches.activations.memory_options import MemoryOptions
from seqshard.patches.activations.offload import HostArena, HostPool, Offloaded, OffloadedView
from seqshard.patches.checks.modules import is_attention
from seqshard.patches.device_map import CHECKPOINT
from seqshard.patches.state import Patch, patch_of, shadowed
from seqshard.patches.structure import layers_of

# Newer transformers deprecates the second name, and 5.17 has no other.
_API = "activation" if hasattr(PreTrainedModel, "activation_checkpointing_enable") else "gradient"
_ENABLE, _DISABLE = f"{_API}_checkpointing_enable", f"{_API}_checkpointing_disable"
_REENTRANT = (
    "keep_attention needs attention's graph from the first run of a layer, and reentrant checkpointing builds none. "
    'Turn checkpointing on with {"use_reentrant": False}.'
)
# Beside the patches, because streams and pinned memory must not be copied or pickled.
_POOLS: "WeakKeyDictionary[Patch, dict[torch.device, HostPool]]" = WeakKeyDictionary()


def enable_checkpointing(model: PreTrainedModel) -> None:
    """The non-reentrant kind, with which every memory option works."""
    getattr(model, _ENABLE)({"use_reentrant": False})


def disable_checkpointing(model: PreTrainedModel) -> None:
    getattr(model, _DISABLE)()


def drop_host_memory(patch: Patch) -> None:
    _POOLS.pop(patch, None)


def kept_across_runs(attend: Callable[[], Tensor], device: torch.device) -> Tensor:
    """For attention that includes its projections. Under `keep_attention`, a layer's second run does not call it."""
    return kept_attention(attend, device)


class LayerCheckpoints:
    """A decoder's layers, for as long as no module is added or replaced. `root` is the decoder or a model around it."""

    def __init__(self, root: nn.Module, decoder: Any) -> None:
        self._root, self._decoder, self._layers = root, decoder, layers_of(decoder)
        self._wrappers = [module for module in decoder.modules() if isinstance(module, ActivationWrapper)]

    def _checkpointed(self) -> list[nn.Module]:
        return [layer for layer in self._layers if layer.gradient_checkpointing and layer.training]

    def _is_reentrant(self) -> bool:
        return any(map(_is_reentrant, self._around_attention()))

    def _around_attention(self) -> list[Any]:
        """The checkpointing functions, of transformers and of torch's wrappers."""
        wrappers = [one for one in self._wrappers if isinstance(one, CheckpointWrapper)]
        own = [getattr(layer, CHECKPOINT) for layer in self._checkpointed()]
        return own + [one.checkpoint_fn for one in wrappers if any(map(is_attention, one.modules()))]

    def check(self) -> None:
        """Raises if checkpointing, as it is now, would lose a gradient or leave a memory option without effect."""
        patch, decoder = patch_of(self._root), self._decoder
        if not torch.is_grad_enabled():
            return
        # A reentrant checkpoint's forward builds no graph, so keys that leave it sideways would lose their gradient.
        if patch.family.layers_share_keys(decoder.config) and self._is_reentrant():
            raise UnsupportedModelError(
                "This model's last layers use the keys and values of earlier ones, whose gradient reentrant "
                f'checkpointing loses. Call model.{_ENABLE}({{"use_reentrant": False}}), or give torch\'s '
                "checkpoint_wrapper CheckpointImpl.NO_REENTRANT."
            )
        if not (names := patch.memory_options.on_checkpoints):
            return
        if self._wrappers:
            raise UnsupportedModelError(
                f"{names} cannot reach into torch's checkpoint_wrapper, which accelerate's FSDP2 plugin also applies. "
                f"Call model.{_ENABLE}() instead, or train with seqshard.Trainer, which does so."
            )
        # A stage may have only layers that `every_n_layers` passes over, and all stages must judge alike.
        is_split = patch.stage is not None
        is_on = self._checkpointed() or (is_split and decoder.training and decoder.gradient_checkpointing)
        if not is_on and (is_split or any(weight.requires_grad for weight in self._root.parameters())):
            raise UnsupportedModelError(
                f"{names} would do nothing, because no layer is checkpointed. Call model.{_ENABLE}() "
                "and model.train(), or run a forward that needs no backward under torch.no_grad()."
            )
        if patch.memory_options.keep_attention and self._is_reentrant():
            raise UnsupportedModelError(_REENTRANT)
        if patch.memory_options.keep_attention and any(map(_is_selective, self._around_attention())):
            raise UnsupportedModelError(
                "keep_attention skips operators in a layer's second run, so selective checkpointing would give their "
                "saved results to later ones. Leave out keep_attention, or the checkpoint's context_fn."
            )

    @contextmanager
    def with_memory_options(self) -> Iterator[None]:
        """Around one forward of the decoder."""
        patch = patch_of(self._root)
        keeps_choice = any(mixer.keeps_choice for mixer in patch.family.mixers)
        if not ((patch.memory_options.on_checkpoints or keeps_choice) and torch.is_grad_enabled()):
            yield
            return
        forward, layers = _Forward(patch), self._checkpointed()
        offloaded = patch.memory_options.offloaded_layers(len(layers), backward_follows=patch.mesh.is_last_stage)
        with ExitStack() as stack:
            stack.callback(forward.release)
            for index, layer in enumerate(layers):
                with_options = partial(forward.checkpoint, getattr(layer, CHECKPOINT), index < offloaded)
                stack.enter_context(shadowed(layer, CHECKPOINT, with_options))
            for wrapper in self._wrappers:
                if isinstance(wrapper, CheckpointWrapper):
                    keeping = partial(forward.checkpoint, wrapper.checkpoint_fn, False)
                    stack.enter_context(shadowed(wrapper, "checkpoint_fn", keeping))
            yield


def _settings(function: Any) -> dict[str, Any] | None:
    """Of torch's `checkpoint`, as far as can be told before it runs. None for another function."""
    function = unwrap(function, stop=lambda one: isinstance(one, partial))
    return function.keywords if isinstance(function, partial) and function.func is checkpoint else None


def _is_reentrant(function: Any) -> bool:
    return (settings := _settings(function)) is not None and settings.get("use_reentrant") is not False


def _is_selective(function: Any) -> bool:
    """Then the second run must call the same operators as the first, as saved results are found by their order."""
    return "context_fn" in (_settings(function) or ())


class _Forward:
    """One forward's checkpointed calls, which share its host memory."""

    def __init__(self, patch: Patch) -> None:
        self._pools, self._memory_options = _POOLS.setdefault(patch, {}), patch.memory_options
        self._arenas: dict[torch.device, HostArena] = {}
        self._leaving: list[Offloaded] = []

    @torch.compiler.disable
    def checkpoint(self, stock: Callable[..., Any], offloads: bool, /, *args: Any, **options: Any) -> Any:
        earlier = [ref(offloaded) for offloaded in self._leaving]
        call = _LayerCall(self._arena_of if offloads else None, self._memory_options, earlier, _is_selective(stock))
        output, leaving = call.checkpoint(stock, *args, **options)
        # A layer late, so that each copy has a layer's work to hide behind.
        self.release()
        self._leaving = leaving
        return output

    def release(self) -> None:
        for offloaded in self._leaving:
            offloaded.release()
        self._leaving = []

    def _arena_of(self, device: torch.device) -> HostArena:
        if device not in self._pools:
            self._pools[device] = HostPool(device)
        return self._arenas.setdefault(device, HostArena(self._pools[device]))


class _Kept(NamedTuple):
    output: Tensor | OffloadedView
    requires_grad: bool
    random: RandomState | None
    """After attention's dropout, which later dropout must follow as it did the first time."""


class _LayerCall:
    """One checkpointed call of a layer. Only the checkpoint holds it, so it ends with the layer's backward."""

    def __init__(
        self,
        arena_of: Callable[[torch.device], HostArena] | None,
        memory_options: MemoryOptions,
        earlier: list[ref[Offloaded]],
        is_selective: bool,
    ) -> None:
        """Without `arena_of`, nothing is offloaded. `earlier` is what the layer before has offloaded."""
        self._arena_of, self._memory_options, self._earlier = arena_of, memory_options, earlier
        self._offloaded: dict[tuple[int, torch.dtype], Offloaded] = {}
        self._kept: list[_Kept] = []
        self._choices: list[Tensor | OffloadedView] = []
        self._replays: list[_Kept] | None = None
        self._has_run, self._is_selective = False, is_selective

    def checkpoint(
        self, checkpoint: Callable[..., Any], function: Callable[..., Any], *inputs: Any, **options: Any
    ) -> tuple[Any, list[Offloaded]]:
        """The layer's output, and what is on its way to the host."""
        saved: list[None] = []

        def pack_input(tensor: Tensor) -> Tensor | OffloadedView:
            saved.append(None)
            packed = self._pack(tensor)
            self._send()
            return packed

        def run(*args: Any, **kwargs: Any) -> Any:
            if self._has_run:
                self._replays = list(self._kept)
                self._prefetch()
            self._has_run = True
            # Within the function that is checkpointed, so that the second run has it too, on whichever thread.
            token = KEEPER.set(self)
            try:
                with attending_with(self.attend):
                    return function(*args, **kwargs)
            finally:
                KEEPER.reset(token)

        try:
            with nullcontext() if self._arena_of is None else saved_tensors_hooks(pack_input, _unpack):
                output = checkpoint(run, *inputs, **options)
            if self._arena_of is not None and not saved and inputs[0].requires_grad:
                raise UnsupportedModelError(
                    "This checkpointing function stores a layer's input by itself, so offload_activations cannot. "
                    "Turn checkpointing on with transformers' own function, and without its offload=True."
                )
            return output, list(self._offloaded.values())
        finally:
            self._offloaded, self._arena_of = {}, None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
        if not self._memory_options.keep_attention:
            # Without tiles the peak is the MLP's, to which the groups' outputs would only add.
            attend = attend_across_shards if self._memory_options.tile_tokens is None else attend_in_groups
            return attend(query, key, value, layout, scoring)
        return self.keep_attention(
            lambda: attend_across_shards(query, key, value, layout, scoring).contiguous(),
            query.device if scoring.dropout else None,
        )

    def keep_choice(self, choose: Callable[[], Tensor]) -> Tensor:
        if self._is_selective:
            return choose()
        if self._replays is not None:
            # Given up now, as a reentrant checkpoint lasts as long as the loss. With `retain_graph` it is made anew.
            return _unpack(self._choices.pop(0)) if self._choices else choose()
        choice = choose()
        self._choices.append(self._pack(choice, is_large=True))
        self._send()
        return choice

    def keep_attention(self, attend: Callable[[], Tensor], draws_on: torch.device | None) -> Tensor:
        """`attend()`, or in the layer's second run what it gave in the first. It may have dropout on that device."""
        if not self._memory_options.keep_attention:
            return attend()
        if self._replays is not None:
            kept = self._replays.pop(0)
            if kept.random is not None:
                kept.random.restore()
            # Backward follows the first run's graph. This one only has to save the same tensors.
            return _unpack(kept.output).detach().requires_grad_(kept.requires_grad)
        if not torch.is_grad_enabled():
            raise UnsupportedModelError(_REENTRANT)
        # The innermost hooks win, so checkpointing never learns of what attention saves.
        with saved_tensors_hooks(self._pack, _unpack):
            output = attend()
        random = None if draws_on is None else RandomState(draws_on)
        self._kept.append(_Kept(self._pack(output), output.requires_grad, random))
        self._send()  # only now, because attention may save a buffer before it has filled all of it
        return output

    def _pack(self, tensor: Tensor, *, is_large: bool = False) -> Tensor | OffloadedView:
        if self._arena_of is None or tensor.ndim < 2 or not tensor.numel():
            return tensor.detach()
        if (key := (tensor.untyped_storage().data_ptr(), tensor.dtype)) not in self._offloaded:
            # The others are small, and shared by all layers: offsets, seeds, sinks.
            if not (is_large or tensor.is_floating_point()):
                return tensor.detach()
            self._offloaded[key] = Offloaded(tensor)
        return self._offloaded[key].view(tensor)

    def _send(self) -> None:
        for offloaded in self._offloaded.values():
            assert self._arena_of is not None
            offloaded.send(self._arena_of(offloaded.device))

    def _prefetch(self) -> None:
        for reference in self._earlier:
            if (offloaded := reference()) is not None:
                offloaded.fetch()


def _unpack(packed: Tensor | OffloadedView) -> Tensor:
    return packed.read() if isinstance(packed, OffloadedView) else packed
