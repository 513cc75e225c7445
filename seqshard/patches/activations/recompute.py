"""Put the levers into the checkpointing of a decoder's layers, for one forward.

Nothing stays on the model, so it does not matter when or by whom checkpointing was turned on.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from inspect import unwrap
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.attention.ulysses import attend_in_groups, ulysses_attention
from seqshard.parallel.layout import Layout
from seqshard.parallel.rng import RandomState
from seqshard.patches.activations.memory_options import MemoryOptions
from seqshard.patches.activations.offload import HostArena, HostPool, Offloaded, OffloadedView
from seqshard.patches.device_map import CHECKPOINT
from seqshard.patches.state import Patch, patch_of, shadowed

# One checkpointed call of a layer: what it saves goes to the host, and its attention runs only once.


# Set within the function that is checkpointed, so the second run has it too, on whichever thread.
_RUNNING: ContextVar["LayerCall | None"] = ContextVar("seqshard_layer_call", default=None)


class _Kept(NamedTuple):
    output: Tensor | OffloadedView
    requires_grad: bool
    random: RandomState | None
    """After attention's dropout, which later dropout must follow as it did the first time."""


class LayerCall:
    """Only the checkpoint holds it, so it ends with the layer's backward."""

    def __init__(
        self,
        arena_of: Callable[[torch.device], HostArena] | None,
        memory_options: MemoryOptions,
        earlier: list[ref[Offloaded]],
    ) -> None:
        """Without `arena_of`, nothing is offloaded. `earlier` is what the layer before has offloaded."""
        self._arena_of, self._memory_options, self._earlier = arena_of, memory_options, earlier
        self._offloaded: dict[tuple[int, torch.dtype], Offloaded] = {}
        self._kept: list[_Kept] = []
        self._replays: list[_Kept] | None = None
        self._has_run = False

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
            token = _RUNNING.set(self)
            try:
                return function(*args, **kwargs)
            finally:
                _RUNNING.reset(token)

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
            attend = _attend if self._memory_options.tile_tokens is None else attend_in_groups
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

    def _pack(self, tensor: Tensor) -> Tensor | OffloadedView:
        # The others are small, and shared by all layers: offsets, seeds, sinks.
        if self._arena_of is None or tensor.ndim < 2 or not tensor.is_floating_point() or not tensor.numel():
            return tensor.detach()
        key = (tensor.untyped_storage().data_ptr(), tensor.dtype)
        if key not in self._offloaded:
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


def _unpack(packed: Tensor | OffloadedView) -> Tensor:
    return packed.read() if isinstance(packed, OffloadedView) else packed


# Beside the patches, because streams and pinned memory must not be copied or pickled.
_POOLS: "WeakKeyDictionary[Patch, dict[torch.device, HostPool]]" = WeakKeyDictionary()


def checkpointed_layers(root: Any, modules: Mapping[str, nn.Module]) -> list[nn.Module]:
    """Those of the root's `modules` that the levers work on now. It raises if they would do nothing for a backward."""
    patch = patch_of(root)
    names = patch.memory_options.on_checkpoints
    if not names or not torch.is_grad_enabled():
        return []
    decoder = patch.family.decoder(root)
    prefix = next(f"{name}." if name else "" for name, module in modules.items() if module is decoder)
    inside = [module for name, module in modules.items() if name.startswith(prefix)]
    if any(isinstance(one, ActivationWrapper) for one in inside):
        raise UnsupportedModelError(
            f"{names} cannot reach into torch's checkpoint_wrapper, which accelerate's FSDP2 plugin also applies. "
            "Call model.gradient_checkpointing_enable() instead, or train with seqshard.Trainer, which does so."
        )
    layers: list[nn.Module] = [one for one in inside if isinstance(one, GradientCheckpointingLayer)]
    layers = [layer for layer in layers if layer.gradient_checkpointing and layer.training]
    # A stage may have only layers that `every_n_layers` passes over, and all stages must judge alike.
    is_on = layers or (patch.stage is not None and decoder.training and decoder.gradient_checkpointing)
    if not is_on and (patch.stage is not None or any(weight.requires_grad for weight in root.parameters())):
        raise UnsupportedModelError(
            f"{names} would do nothing, because no layer is checkpointed. Call model.gradient_checkpointing_enable() "
            "and model.train(), or run a forward that needs no backward under torch.no_grad()."
        )
    if patch.memory_options.keep_attention and any(_is_reentrant(getattr(layer, CHECKPOINT)) for layer in layers):
        raise UnsupportedModelError(REENTRANT)
    return layers


def check_shared_keys(root: Any, modules: Iterable[nn.Module]) -> None:
    """A reentrant checkpoint's forward builds no graph, so keys that leave it sideways would lose their gradient."""
    family = patch_of(root).family
    if not torch.is_grad_enabled() or not family.layers_share_keys(root.config.get_text_config()):
        return
    layers = (one for one in modules if isinstance(one, GradientCheckpointingLayer) and one.training)
    if any(layer.gradient_checkpointing and _is_reentrant(getattr(layer, CHECKPOINT)) for layer in layers):
        raise UnsupportedModelError(
            "This model's last layers use the keys and values of earlier ones, whose gradient reentrant checkpointing "
            'loses. Call model.gradient_checkpointing_enable({"use_reentrant": False}).'
        )


def _is_reentrant(function: Any) -> bool:
    """As far as can be told before it runs."""
    function = unwrap(function, stop=lambda one: isinstance(one, partial))
    is_torch = isinstance(function, partial) and function.func is checkpoint
    return is_torch and function.keywords.get("use_reentrant") is not False


@contextmanager
def levered_checkpoints(patch: Patch, layers: list[nn.Module]) -> Iterator[None]:
    if not layers:
        yield
        return
    forward = _Forward(patch)
    offloaded = patch.memory_options.offloaded_layers(len(layers), backward_follows=patch.mesh.is_last_stage)
    with ExitStack() as stack:
        stack.callback(forward.release)
        for index, layer in enumerate(layers):
            levered = partial(forward.checkpoint, getattr(layer, CHECKPOINT), index < offloaded)
            stack.enter_context(shadowed(layer, CHECKPOINT, levered))
        yield


def drop_host_memory(patch: Patch) -> None:
    _POOLS.pop(patch, None)


class _Forward:
    def __init__(self, patch: Patch) -> None:
        self._pools, self._memory_options = _POOLS.setdefault(patch, {}), patch.memory_options
        self._arenas: dict[torch.device, HostArena] = {}
        self._leaving: list[Offloaded] = []

    @torch.compiler.disable
    def checkpoint(self, stock: Callable[..., Any], offloads: bool, /, *args: Any, **options: Any) -> Any:
        earlier = [ref(offloaded) for offloaded in self._leaving]
        call = LayerCall(self._arena_of if offloads else None, self._memory_options, earlier)
        output, leaving = call.checkpoint(stock, *args, **options)
        # A layer late, so that each copy has a whole layer's work to hide behind.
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
