"""`tile_tokens` for attention: on a shard of several tiles, project, exchange and attend a few heads at a time.

The stock module is called for each group of heads, with projections that compute only those heads, and `o_proj` runs
once on the groups' results. Backward calls it again for each group, but runs no kernel's forward. As for an MLP's
tiles, weights are gathered once around all groups, and each gets one gradient.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.autograd.graph import get_gradient_edge
from torch.utils._pytree import tree_leaves

from seqshard.mixers.attention.head_groups import GroupedAttention, HeadGroup, head_groups
from seqshard.mixers.attention.mixer import Attend, attending_with
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import MIXING_ARGUMENT
from seqshard.parallel.layout import Layout
from seqshard.parallel.rng import RandomState, current_autocast
from seqshard.patches.activations.projections import (
    OF_KEYS,
    head_counts,
    is_head_wise,
    is_sliceable,
    norms_of,
    project,
    projections_of,
)
from seqshard.patches.activations.recompute import kept_across_runs
from seqshard.patches.activations.tiled_mlp import (
    TiledForward,
    detached_weights,
    hooked_children,
    keep_inputs,
    set_forwards,
    sharding_hooks_off,
    with_gathered_weights,
)
from seqshard.patches.state import patch_of, shadowed


def set_head_groups(root: Any) -> None:
    """Makes the attention modules agree with the patch's `tile_tokens`, which may be None."""
    patch = patch_of(root)
    decoder, tokens = patch.family.decoder(root), patch.memory_options.tile_tokens
    chosen = [one for one in decoder.modules() if is_head_wise(one) and not patch.family.mixer_forward(one)]
    set_forwards(decoder, _Grouped, {} if tokens is None else dict.fromkeys(chosen, tokens))


class _Grouped(TiledForward):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # What is not grouped runs here, where it can be compiled.
        return self._in_groups(args, kwargs) or self.__wrapped__(*args, **kwargs)

    @torch.compiler.disable
    def _in_groups(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, None] | None:
        module, mixing = self.module, kwargs.get(MIXING_ARGUMENT)
        if mixing is None or mixing.is_cached or self.replaced is not None:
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
        self._projections = projections_of(module)
        self._unsliced = [name for name, one in self._projections.items() if not is_sliceable(one)]
        """Those that run once, for all heads. The `inputs` are the hidden states and then their outputs."""
        sliced = (one for name, one in self._projections.items() if name not in self._unsliced)
        self.children = nn.ModuleList([*sliced, *norms_of(module)])
        self._random: dict[str, RandomState] = {}
        self.gated = 0
        """How many of the first tensors that are kept are the groups' outputs, the last group's first."""

    def run(self, hidden: Tensor) -> Tensor:
        inputs = [hidden, *(self._projections[name](hidden) for name in self._unsliced)]
        if not torch.is_grad_enabled() or not any(one.requires_grad for one in (*inputs, *self._weights())):
            return with_gathered_weights(self.children, lambda *given: self.attend(given, GroupedAttention()), *inputs)
        keeper = keep_inputs(*inputs)

        def run(*given: Tensor) -> Tensor:
            compute = partial(_Groups.apply, self, keeper, *given, *self._weights())
            return kept_across_runs(compute, hidden.device)

        return with_gathered_weights(self.children, run, *inputs)

    def _weights(self) -> list[Tensor]:
        weights = (*self.children.parameters(), *self.module.parameters(recurse=False))
        return [weight for weight in weights if weight.requires_grad]

    def attend(self, inputs: Sequence[Tensor], attention: GroupedAttention) -> Tensor:
        """`o_proj`'s input."""
        full = None
        for group in self.groups:
            part = self._attend_group(group, inputs, attention)
            if full is None:
                full = part.new_empty(*part.shape[:2], part.shape[2] * len(self.groups))
            place = group.queries(full, 2)
            place.copy_(part.view(place.shape))
            del part
        assert full is not None
        return full

    def _attend_group(self, group: HeadGroup, inputs: Sequence[Tensor], attention: GroupedAttention) -> Tensor:
        outputs = []

        def attend(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scoring: Scoring) -> Tensor:
            attention.start(group, (query, key, value), layout, scoring)
            outputs.append(attention.forward(_of_group(scoring, group)))
            return outputs[0]

        result = self.stock(group, attend, lambda index: inputs[index], with_keys=group.is_first)
        if group.is_last:
            attention.drop_keys()
        if attention.tapes is not None and result._base is not outputs[0]:  # a gate, whose gradient needs the output
            attention.kept.appendleft(outputs[0])
            self.gated += 1
        return result

    def stock(self, group: HeadGroup, attend: Attend, input_at: Callable[[int], Tensor], with_keys: bool) -> Tensor:
        """The module's own forward, for a group. Without keys it is given one KV head of zeros, which nothing reads."""
        hidden = input_at(0).detach()

        def projected(name: str, _: Tensor) -> Tensor:
            def select(values: Tensor, axis: int) -> Tensor:
                return (group.keys if name in OF_KEYS else group.queries)(values, axis).flatten(axis, axis + 1)

            projection: Any = self._projections[name]
            if name in OF_KEYS and not with_keys:
                return hidden.new_zeros(*hidden.shape[:2], projection.out_features // group.kv_heads)
            if name in self._unsliced:
                # A copy, because OLMo clips it in place.
                return select(input_at(1 + self._unsliced.index(name)), 2).clone(memory_format=torch.contiguous_format)
            with self._same_dropout(name, hidden.device):
                return project(projection, input_at(0), select).contiguous()

        with sharding_hooks_off(self.children), attending_with(attend), ExitStack() as stack:
            stack.enter_context(shadowed(self.module, "o_proj", lambda states: states))
            for name in self._projections:
                stack.enter_context(shadowed(self.module, name, partial(projected, name)))
            result = self._forward(hidden)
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


def _of_group(scoring: Scoring, group: HeadGroup) -> Scoring:
    return scoring if scoring.sinks is None else replace(scoring, sinks=group.queries(scoring.sinks, 0).flatten())


class _Groups(torch.autograd.Function):
    """The weights are inputs too, so each gets one gradient, and the hooks of DDP, FSDP2 and ZeRO fire once."""

    @staticmethod
    def forward(ctx: Any, call: _Call, keeper: Any, *tensors: Tensor) -> Tensor:
        count, attention = keeper.grad_fn.count, GroupedAttention(tapes=[])
        ctx.call, ctx.keeper, ctx.weights, ctx.tapes = call, keeper.grad_fn, tensors[count:], attention.tapes
        ctx.dtypes = [states.dtype for states in tensors[:count]]  # a child's FSDP2 hook may have cast them
        ctx.autocast = current_autocast(tensors[0].device)
        with ctx.autocast:
            output = call.attend(tensors[:count], attention)
        ctx.save_for_backward(*attention.kept)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        call, attention = ctx.call, GroupedAttention(ctx.tapes, ctx.saved_tensors)
        outputs = [attention.kept.popleft() for _ in range(call.gated)]
        inputs = [states.detach().to(dtype) for states, dtype in zip(ctx.keeper.saved_tensors, ctx.dtypes, strict=True)]
        totals: list[Tensor | None] = [None] * len(inputs)
        anchor = torch.empty(0, device=gradient.device, requires_grad=True)

        def input_at(index: int) -> Tensor:
            is_wanted = ctx.needs_input_grad[2 + index]
            return _AddsUp.apply(anchor, inputs[index], totals, index) if is_wanted else inputs[index]

        with detached_weights(call.module, ctx.weights) as weights:
            for group in call.groups:
                attend = partial(_replay, attention, group, outputs, anchor)
                with torch.enable_grad(), ctx.autocast:
                    # The first group's keys and values are sent, and the last one's get the gradient.
                    result = call.stock(group, attend, input_at, with_keys=group.is_first or group.is_last)
                    upstream = group.queries(gradient, 2)
                    root = get_gradient_edge(result.view(upstream.shape))
                    del result
                torch.autograd.backward([root], [upstream], inputs=[anchor, *weights])
        return None, None, *totals, *(weight.grad for weight in weights)


class _AddsUp(torch.autograd.Function):
    """One use of an input. Its gradient goes to the total at once, where autograd would hold it beside the others'."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, states: Tensor, totals: list[Tensor | None], index: int) -> Tensor:
        ctx.totals, ctx.index = totals, index
        return states.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        total = ctx.totals[ctx.index]
        ctx.totals[ctx.index] = gradient if total is None else total.add_(gradient)
        return None, None, None, None


def _replay(
    attention: GroupedAttention, group: HeadGroup, outputs: list[Tensor], anchor: Tensor, *arguments: Any
) -> Tensor:
    query, key, value, layout, scoring = arguments
    with torch.no_grad():
        attention.start(group, (query, key, value), layout, scoring)
    keys = (key, value) if group.is_last else ()
    # Without a gate, nothing reads the output's values.
    output = outputs.pop() if outputs else query.new_empty(*query.shape[:2], attention.value_dim, dtype=attention.dtype)
    return _Replayed.apply(attention, output, anchor, _of_group(scoring, group).sinks, query, *keys)


class _Replayed(torch.autograd.Function):
    """Attention's place in a group's second call. The `anchor` has its backward run even if all its inputs are frozen."""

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
