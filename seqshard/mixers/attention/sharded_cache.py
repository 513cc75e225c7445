"""Decoding from a KV cache that is sharded over the SP group, whose ranks all run the same samples.

A prompt's tokens are striped over the ranks, which is even for any number of KV heads. What is shorter is split by KV
head, and so needs no masks of its own: the samples' tokens, and all of a layer with a window. Each rank attends over
what it holds, and one all-gather a layer merges the softmaxes by their log-sum-exp.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from seqshard.mixers.attention.kv_cache import KVCache, Part, by_kv_head, joined, merged, prompt_part, softmax_part
from seqshard.mixers.attention.mixer import Attention
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Mixer, Prefilled, RouteOf
from seqshard.mixers.step import Grid, Step, Tensors
from seqshard.mixers.store import Store
from seqshard.parallel.collectives import stack_of_ranks
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.layout import Layout, even_split
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.precision import accumulator_dtype, matmul_dtype


@dataclass(frozen=True)
class ShardedAttention(Mixer):
    """One layer's `attention` in a rollout. Its state is this rank's shard, and its prefill needs a striped route."""

    kind, axes, shared = Attention.kind, Attention.axes, Attention.shared

    attention: Attention
    mesh: Mesh
    layer: int

    def heads(self, kv_heads: int) -> slice:
        """This rank's, perhaps none. Where they do not divide evenly, the ranks take turns from layer to layer."""
        sizes, place = even_split(kv_heads, self.mesh.sp_size), (self.mesh.sp_rank + self.layer) % self.mesh.sp_size
        return slice(sum(sizes[:place]), sum(sizes[: place + 1]))

    def shard(self, full: Tensor) -> Tensor:
        """Of a state's [KV heads, tokens, dim]."""
        return full[:, self.mesh.sp_rank :: self.mesh.sp_size] if self.window is None else full[self.heads(len(full))]

    def shared_plan(self, layout: Layout, device: torch.device) -> Any:
        return self.attention.shared_plan(layout, device)

    def prefill(self, plan: Any, route: RouteOf, *inputs: Any, **options: Any) -> Prefilled:
        output, arrived = self.attention.prefill(plan, route, *inputs)
        if self.window is not None:  # a copy, as a view would hold the other heads too
            arrived = {name: [self.shard(one).clone() for one in parts] for name, parts in arrived.items()}
        return output, arrived

    def cache(self, store: Store) -> "ShardedKVCache":
        return ShardedKVCache(self, store)


class ShardedKVCache:
    """One layer's, on one rank. The ranks' queries are equal but for rounding, and all ranks get the same output."""

    def __init__(self, mixer: ShardedAttention, store: Store) -> None:
        self._mixer, self._mesh, self._store = mixer, mixer.mesh, store
        self._by_heads: KVCache = mixer.attention.cache(store)

    def decode(self, step: Step, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """[rows × width, heads, dim] -> the same."""
        dtype, heads = matmul_dtype(query, key, value), self._mixer.heads(key.shape[1])
        self._dtype, self._shapes = dtype, {"keys": key.shape[1:], "values": value.shape[1:]}
        query = by_kv_head(query.to(dtype), step, key.shape[1])
        # Each output with its log-sum-exp. That starts as for keys that are all masked.
        message = query.new_zeros(*query.shape[:4], value.shape[2] + 1, dtype=accumulator_dtype(dtype))
        output, lse = message[..., :-1], message[..., -1:].fill_(torch.finfo(message.dtype).min / 2)
        with torch.autocast(query.device.type, enabled=False):
            if heads.stop > heads.start:
                own = self._by_heads.append(step, key[:, heads].to(dtype), value[:, heads].to(dtype))
                output[:, heads], lse[:, heads] = self._over_own_heads(step, query[:, heads], own, scoring)
            if self._mixer.window is None:
                joined([(slice(None), output, lse), *self._over_stripes(step, query, scoring)])
            return merged([(slice(None), *over_all_ranks(message, self._mesh))], scoring).to(dtype)

    def _over_own_heads(self, step: Step, query: Tensor, own: list[Tensor], scoring: Scoring) -> tuple[Tensor, Tensor]:
        if self._mixer.window is None:
            return softmax_part(query, own, self._by_heads.own_mask(step), scoring)
        return joined(self._by_heads.parts(step, query, own, scoring))

    def _over_stripes(self, step: Step, query: Tensor, scoring: Scoring) -> list[Part]:
        parts: list[Part] = []
        for grid, *pair in zip(step.grids, *map(self._store.shared, self._shapes), strict=True):
            held, padding = stripe_padding(step, grid, self._mesh)
            if pair[0].shape[2]:
                read = [states[:, :, -held:] for states in pair]
                parts.append((grid.rows, *prompt_part(query, grid, read, padding, scoring)))
        return parts

    def state(self) -> Tensors:
        """A collective, as the tokens that the row has fed join its prompt's stripes."""
        step, mesh, tensors = self._store.step, self._mesh, {}
        heads, fed = self._mixer.heads(self._shapes["keys"][0]), step.most + step.width
        has_heads = heads.stop > heads.start
        if self._mixer.window is not None and has_heads:
            return self._by_heads.state()
        for name, (kv_heads, dim) in self._shapes.items():
            if self._mixer.window is not None:
                tensors[name] = torch.empty(0, 0, dim, dtype=self._dtype, device=step.device)
                continue
            own = torch.zeros(kv_heads, fed, dim, dtype=self._dtype, device=mesh.device)
            if has_heads:
                own[heads] = self._store.last(name)[0, :, :fed]
            dist.all_reduce(own, group=mesh.sp_group)
            stripe = own[:, (mesh.sp_rank - step.lengths[0]) % mesh.sp_size :: mesh.sp_size].to(step.device)
            tensors[name] = torch.cat([*(stack[0] for stack in self._store.shared(name)), stripe], 1)
        return tensors


def stripe_padding(step: Step, grid: Grid, mesh: Mesh, rate: int = 1) -> tuple[int, Tensor | None]:
    """The entries that this rank reads of each of the grid's prompts, at least one, and any mask [prompts, 1, entries].

    A prompt has an entry for each `rate` tokens.
    """
    if (key := (stripe_padding, grid, rate)) not in step.plans:
        held = [len(range(mesh.sp_rank, length // rate, mesh.sp_size)) for length in grid.lengths]
        most, mask = max(*held, 1), None
        if min(held) < most:
            back = torch.arange(most, 0, -1, device=step.device)
            mask = back > send_ahead(torch.tensor(held), step.device)[:, None, None]
        step.plans[key] = most, mask
    return step.plans[key]


def over_all_ranks(message: Tensor, mesh: Mesh) -> tuple[Tensor, Tensor]:
    """Attention over all ranks' keys, and its log-sum-exp. A rank's `message` has its own, joined on the last axis."""
    messages = stack_of_ranks(message, mesh)
    outputs, lses = messages[..., :-1], messages[..., -1:]
    return (outputs * lses.softmax(0)).sum(0), lses.logsumexp(0)
