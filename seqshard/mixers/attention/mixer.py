"""Softmax attention as a `Mixer`. Its plan is the layout, in which the exchange keeps its own."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ClassVar

import torch
from torch import Tensor

from seqshard.mixers.attention.exchange import attend_across_shards
from seqshard.mixers.attention.kv_cache import KVCache
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import Extent, Mixer, Prefilled, RouteOf
from seqshard.mixers.store import Store
from seqshard.parallel.layout import Layout
from seqshard.parallel.precision import matmul_dtype

Attend = Callable[[Tensor, Tensor, Tensor, Layout, Scoring], Tensor]
_REPLACEMENT: ContextVar[Attend | None] = ContextVar("seqshard_attention", default=None)


class Attention(Mixer):
    kind = "attention"
    axes: ClassVar = {"keys": ("head", "token", "key_dim"), "values": ("head", "token", "value_dim")}
    shared = ("keys", "values")

    def forward(self, layout: Layout, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        return (_REPLACEMENT.get() or attend_across_shards)(query, key, value, layout, scoring)

    def prefill(
        self, layout: Layout, route: RouteOf, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Prefilled:
        dtype, send = matmul_dtype(query, key, value), route(Extent(self.window))
        arrived = send(torch.cat([key.to(dtype)[send.rows], value.to(dtype)[send.rows]], 2))
        keys = [both.transpose(0, 1)[..., : key.shape[2]] for both in arrived]
        values = [both.transpose(0, 1)[..., key.shape[2] :] for both in arrived]
        return attend_across_shards(query, key, value, layout, scoring), {"keys": keys, "values": values}

    def cache(self, store: Store) -> KVCache:
        return KVCache(store, self.window)


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    """Within this, on this thread, `attend` is called in the place of `attend_across_shards`. Memory options use it."""
    token = _REPLACEMENT.set(attend)
    try:
        yield
    finally:
        _REPLACEMENT.reset(token)
