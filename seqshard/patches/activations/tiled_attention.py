"""`tile_tokens` for attention: on a shard of several tiles, project, exchange and attend a few heads at a time.

The stock module is called for each group of heads, with projections that compute only those heads, and `o_proj` runs
once on the groups' results. Backward calls it again for each group, but runs no kernel's forward. As for an MLP's
tiles, weights are gathered once around all groups, and each gets one gradient.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves

from seqshard.mixers.attention.head_groups import GroupedAttention, HeadGroup, head_groups
from seqshard.mixers.attention.mixer import Attend, attending_with
from seqshard.mixers.base import MIXING_ARGUMENT
from seqshard.parallel.rng import RandomState, current_autocast
from seqshard.patches.activations.projections import (
    OF_KEYS,
    head_counts,
    is_head_wise,
    norms_of,
    project,
    projections_of,
)
from seqshard.patches.activations.recompute import kept_across_runs
from seqshard.patches.activations.tiled_mlp import (
    TiledForward,
    adapters_in_use,
    detached_weights,
    hooked_children,
    keep_inputs,
    set_forwards,
    sharding_hooks_off,
    with_gathered_weights,
)
from seqshard.patches.state import is_overridden, patch_of, shadowed


def set_head_groups(root: Any) -> None:
    """Makes the attention modules agree with the patch's `tile_tokens`, which may be None."""
    patch = patch_of(root)
    decoder, tokens = patch.family.decoder(root), patch.memory_options.tile_tokens
    chosen = [one for one in decoder.modules() if is_head_wise(one) and not patch.family.mixer_forward(one)]
    set_forwards(decoder, _Grouped, {} if tokens is None else dict.fromkeys(chosen, tokens))


class _Grouped(TiledForward):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.replaced is not None:
            # A family's own forward around the stock one is grouped too.
            grouped = is_overridden(self.replaced) and self._in_groups(args, kwargs)
            return grouped or self.replaced(*args, **kwargs)
        # What is not grouped runs here, where it can be compiled. Dynamo would take a bound method for this object.
        return self._in_groups(args, kwargs) or type(self.module).forward(self.module, *args, **kwargs)

    @torch.compiler.disable
    def _in_groups(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, None] | None:
        module, mixing = self.module, kwargs.get(MIXING_ARGUMENT)
        if mixing is None or mixing.is_cached:
            return None
        mesh, tiles = mixing.layout.mesh, -(-max(mixing.layout.counts.held) // self.rows)
        is_forced = mesh.dp_size > 1 and _has_ordered_collectives(module)
        if not (tiles > 1 or is_forced) or (counts := head_counts(module)) is None:
            return None
        groups, others = head_groups(*counts, mesh.sp_size, tiles), dict(kwargs)
        hidden, *rest = args or [others.pop("hidden_states")]
        needs_more = any(one.requires_grad for one in tree_leaves((rest, others)) if isinstance(one, Tensor))
        if not (len(groups) > 1 or is_forced) or needs_more:
            return None
        forward = self.__wrapped__
        call = _Call(module, lambda states: forward(states, *rest, **others)[0], groups)
        return module.o_proj(call.run(hidden)), None  # type: ignore[operator]


def _has_ordered_collectives(module: nn.Module) -> bool:
    """ZeRO gathers weights and reduces gradients as they come. So a replica with one tile must take the same way."""
    return bool(hooked_children(module)) or any(hasattr(weight, "_hp_mapping") for weight in module.parameters())


class _Call:
    """One call of a module, up to its `o_proj`. It holds no activations."""

    def __init__(self, module: Any, forward: Callable[[Tensor], Tensor], groups: list[HeadGroup]) -> None:
        self.module, self._forward, self.groups = module, forward, groups
        self._children = nn.ModuleList([*projections_of(module).values(), *norms_of(module)])
        self._random: dict[str, RandomState] = {}

    def run(self, hidden: Tensor) -> Tensor:
        """`o_proj`'s input."""
        if not torch.is_grad_enabled() or not any(one.requires_grad for one in (hidden, *self._weights())):
            return with_gathered_weights(self._children, partial(self.attend, GroupedAttention(), []), hidden)
        keeper = keep_inputs(hidden)

        def attend(given: Tensor) -> Tensor:
            upstreams: list[Tensor] = []
            return _Split.apply(_Groups.apply(self, keeper, upstreams, given, *self._weights()), self.groups, upstreams)

        return with_gathered_weights(
            self._children, lambda given: kept_across_runs(partial(attend, given), given.device), hidden
        )

    def _weights(self) -> list[Tensor]:
        weights = (*self._children.parameters(), *self.module.parameters(recurse=False))
        return [weight for weight in weights if weight.requires_grad]

    def attend(self, attention: GroupedAttention, gated: list[Tensor], hidden: Tensor) -> Tensor:
        """If the module goes on to gate attention's outputs, `gated` gets them, for the gate's gradient."""
        full, outputs = None, []

        def attend(group: HeadGroup, *arguments: Any) -> Tensor:
            outputs.append(attention.forward(group, *arguments))
            return outputs[0]

        for group in self.groups:
            part = self.stock(group, partial(attend, group), lambda: hidden, with_keys=group.is_first)
            if attention.tapes is not None and part._base is not outputs[0]:
                gated += outputs
            if full is None:
                full = part.new_empty(*part.shape[:2], part.shape[2] * len(self.groups))
            place = group.queries(full, 2)
            place.copy_(part.view(place.shape))
            del part, outputs[0]
        assert full is not None
        return full

    def stock(self, group: HeadGroup, attend: Attend, hidden: Callable[[], Tensor], with_keys: bool) -> Tensor:
        """The module's own forward, for a group. Without keys it is given one KV head of zeros, which nothing reads."""

        def projected(name: str, projection: Any, states: Tensor) -> Tensor:
            def select(values: Tensor, axis: int) -> Tensor:
                return (group.keys if name in OF_KEYS else group.queries)(values, axis).flatten(axis, axis + 1)

            if name in OF_KEYS and not with_keys:
                return states.new_zeros(*states.shape[:2], projection.out_features // group.kv_heads)
            with self._same_dropout(name, states.device):
                return project(projection, hidden(), select)

        with sharding_hooks_off(self._children), attending_with(attend), ExitStack() as stack:
            stack.enter_context(shadowed(self.module, "o_proj", lambda states: states))
            for name, projection in projections_of(self.module).items():
                stack.enter_context(shadowed(self.module, name, partial(projected, name, projection)))
            result = self._forward(hidden().detach())
        width, window = self.module.config.last_call
        self.module.config.last_call = width * len(self.groups), window
        return result

    @contextmanager
    def _same_dropout(self, name: str, device: torch.device) -> Iterator[None]:
        """LoRA draws one mask for all of a projection's heads."""
        if name in self._random:
            with self._random[name].replayed():
                yield
        else:
            self._random[name] = RandomState(device)
            yield


class _Split(torch.autograd.Function):
    """Cuts the gradient into `upstreams`, which are freed one by one. Autograd would hold it until the last group."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, groups: list[HeadGroup], upstreams: list[Tensor]) -> Tensor:
        ctx.groups, ctx.upstreams = groups, upstreams
        return output.detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        ctx.upstreams[:] = [group.queries(gradient, 2).contiguous().flatten(2) for group in ctx.groups]
        return gradient.new_empty(()).expand_as(gradient), None, None


class _Groups(torch.autograd.Function):
    """The weights are inputs too, so each gets one gradient, and the hooks of DDP, FSDP2 and ZeRO fire once."""

    @staticmethod
    def forward(
        ctx: Any, call: _Call, keeper: Any, upstreams: list[Tensor], hidden: Tensor, *weights: Tensor
    ) -> Tensor:
        attention, gated = GroupedAttention(tapes=[]), list[Tensor]()
        ctx.call, ctx.keeper, ctx.upstreams, ctx.weights = call, keeper.grad_fn, upstreams, weights
        ctx.dtype, ctx.autocast = hidden.dtype, current_autocast(hidden.device)  # a child's FSDP2 hook may have cast it
        with ctx.autocast:
            output = call.attend(attention, gated, hidden)
        ctx.tapes, ctx.gated, ctx.adapters = attention.tapes, len(gated), adapters_in_use(call.module)
        ctx.save_for_backward(*gated, *attention.kept)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        call, attention = ctx.call, GroupedAttention(ctx.tapes, ctx.saved_tensors)
        gated = [attention.kept.popleft() for _ in range(ctx.gated)]
        hidden, total = ctx.keeper.saved_tensors[0].detach().to(ctx.dtype), list[Tensor]()
        anchor = torch.empty(0, device=hidden.device, requires_grad=True)
        use = partial(_AddsUp.apply, anchor, hidden, total) if ctx.needs_input_grad[3] else lambda: hidden
        with detached_weights(call.module, ctx.weights, ctx.adapters) as weights:
            for group in call.groups:
                with torch.enable_grad(), ctx.autocast:
                    # The first group's keys and values are sent, and the last one's get the gradient.
                    attend = partial(_replay, attention, group, gated, anchor)
                    root = get_gradient_edge(call.stock(group, attend, use, group.is_first or group.is_last))
                torch.autograd.backward([root], [ctx.upstreams.pop(0)], inputs=[anchor, *weights])
        return None, None, None, total.pop() if total else None, *(weight.grad for weight in weights)


class _AddsUp(torch.autograd.Function):
    """One use of the hidden states. Its gradient joins `total` at once, where autograd would hold it beside others."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, hidden: Tensor, total: list[Tensor]) -> Tensor:
        ctx.total = total
        return hidden.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        ctx.total[:] = [ctx.total[0].add_(gradient) if ctx.total else gradient]
        return None, None, None


def _replay(
    attention: GroupedAttention, group: HeadGroup, gated: list[Tensor], anchor: Tensor, *arguments: Any
) -> Tensor:
    query, key, value, layout, scoring = arguments
    with torch.no_grad():
        attention.start(group, query, key, value, layout, scoring)
    # Without a gate, nothing reads the output's values.
    output = gated.pop(0) if gated else query.new_empty(*query.shape[:2], attention.value_dim, dtype=attention.dtype)
    keys = (key, value) if group.is_last else ()
    return _Replayed.apply(attention, output, anchor, group.sinks(scoring), query, *keys)


class _Replayed(torch.autograd.Function):
    """Attention's place in a group's second call. With the `anchor`, its backward runs even on frozen inputs."""

    @staticmethod
    def forward(
        ctx: Any, attention: GroupedAttention, output: Tensor, anchor: Tensor, sinks: Tensor | None, *states: Tensor
    ) -> Tensor:
        ctx.attention, ctx.sinks, ctx.has_keys = attention, sinks, len(states) > 1
        return output.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        of_query, of_sinks = ctx.attention.backward(upstream, ctx.sinks)
        return None, None, None, of_sinks, of_query, *(ctx.attention.key_gradients() if ctx.has_keys else ())
