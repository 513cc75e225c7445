"""The caches of compressed and of indexed attention, for decoding. A prompt's keys are held once for all its samples.

Both consist of two parts: `Blocks`, which has an entry for every block so far, and `Latest`, a few recent tokens.
Once a query sees more blocks than its indexer's budget, a step reads only the chosen ones.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from seqshard.mixers.attention.kv_cache import Part, by_kv_head, merged, prompt_part, softmax_part
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.sparse.blocks import Blocking
from seqshard.mixers.sparse.compressed import Compression
from seqshard.mixers.sparse.indexer import Index, best_blocks, index_scores
from seqshard.mixers.sparse.selection import Selection
from seqshard.mixers.step import Grid, Step, Tensors
from seqshard.mixers.store import Latest, Store, rows_at
from seqshard.parallel.devices import send_ahead
from seqshard.parallel.precision import accumulator_dtype, matmul_dtype

_NO_TOKEN = 2**40

Pair = Callable[[Tensor], list[Tensor]]
"""[batch, entries, ...] -> their keys and values, each [batch, KV heads, entries, dim]."""
Plan = TypeVar("Plan")


class BlockStep:
    """Which blocks a decoding step finishes, and which each of its queries sees. A block may be one token.

    A block's place counts from the end of its row's prompt, whose own blocks have negative ones. A mask is True where
    a key is masked out.
    """

    def __init__(self, step: Step, blocking: Blocking, local_blocks: int = 0) -> None:
        self.rows, self.width, self.grids, self._device = step.rows, step.width, step.grids, step.device
        self._blocking, self._masks = blocking, dict[Grid, Tensor]()
        self._lengths, offsets, rate = torch.tensor(step.lengths), _offsets(step), blocking.rate
        self.rate = rate
        self._prompt_blocks, finished = self._lengths // rate, (offsets + 1) // rate
        self.longest_prompt_blocks = int(self._prompt_blocks.max())
        self._own_finished = finished - self._prompt_blocks[:, None]
        self.own_blocks = int(self._own_finished.max())
        """The most that a row has finished since its prompt's state."""
        seen = (offsets // rate + 1 - local_blocks).clamp(min=0) if local_blocks else finished
        self._own_seen, self.most_blocks = seen - self._prompt_blocks[:, None], int(seen.max())
        self._finishing = ((offsets + 1) % rate == 0).nonzero(as_tuple=True)

    @cached_property
    def slots(self) -> tuple[Tensor, Tensor] | None:
        """The row and the place of each block that the step finishes."""
        rows, places = self._finishing[0], self._own_finished[self._finishing] - 1
        return (send_ahead(rows, self._device), send_ahead(places, self._device)) if len(rows) else None

    @cached_property
    def members(self) -> tuple[Tensor, Tensor]:
        """Those blocks' tokens among the flattened latest ones, and their numbers within their documents."""
        (rows, columns), reach = self._finishing, self._blocking.span - 1
        # With sharded weights each call of a module is a collective, so a step that finishes no block pools a filler.
        numbers, last_tokens = torch.zeros(1, dtype=torch.long), torch.tensor([reach])
        if len(rows):
            numbers = self._own_finished[rows, columns] + self._prompt_blocks[rows] - 1
            last_tokens = last_tokens + rows * (reach + self.width) + columns
        return send_ahead(self._blocking.members(last_tokens, numbers), self._device), send_ahead(numbers, self._device)

    def prompt_blocks(self, grid: Grid) -> int:
        return grid.longest // self._blocking.rate

    @cached_property
    def rows_prompt_blocks(self) -> Tensor:
        """[rows, 1, 1]."""
        return send_ahead(self._prompt_blocks[:, None, None], self._device)

    def padding(self, grid: Grid) -> Tensor | None:
        """[prompts, 1, the longest one's blocks]."""
        counts = [length // self._blocking.rate for length in grid.lengths]
        if min(counts) < max(counts) and grid not in self._masks:
            back = torch.arange(max(counts), 0, -1, device=self._device)
            self._masks[grid] = back > send_ahead(torch.tensor(counts), self._device)[:, None, None]
        return self._masks.get(grid)

    @cached_property
    def own_seen(self) -> Tensor:
        """[rows, width, 1]: the place of the first block that a query does not see."""
        return send_ahead(self._own_seen[..., None], self._device)

    @cached_property
    def own_block_mask(self) -> Tensor:
        """[rows, width, own blocks]."""
        return torch.arange(self.own_blocks, device=self._device) >= self.own_seen

    @cached_property
    def candidate_mask(self) -> Tensor:
        """[rows, width, the longest prompt's blocks and then own blocks]."""
        places = torch.arange(-self.longest_prompt_blocks, self.own_blocks, device=self._device)
        return (places < -self.rows_prompt_blocks) | (places >= self.own_seen)

    @cached_property
    def first_tokens(self) -> Tensor:
        """[rows, 1, 1]: the place of the token with which a row's first own block starts, which may be the prompt's."""
        return send_ahead(-(self._lengths % self._blocking.rate)[:, None, None], self._device)


class Blocks:
    """An entry for each finished block: a prompt's once, and each row's own."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name

    def state(self) -> Tensor:
        return torch.cat([*(blocks[0] for blocks in self._store.shared(self._name)), self._own_in_use[0, :-1]])

    def store(self, step: BlockStep, finished: Tensor) -> None:
        """The blocks that this step finishes, over any that rejected drafts had finished."""
        self._step = step
        own = self._store.growing(self._name, finished, step.own_blocks + 1, *finished.shape[1:], axis=0)
        if step.slots is not None:
            own[step.slots] = finished

    @property
    def _own_in_use(self) -> Tensor:
        """With one more slot, so that there is always one to gather from."""
        return self._store.last(self._name)[:, : self._step.own_blocks + 1]

    def _shared(self) -> Iterator[tuple[Grid, Tensor]]:
        for grid, blocks in zip(self._step.grids, self._store.shared(self._name), strict=True):
            if count := self._step.prompt_blocks(grid):
                yield grid, blocks[:, -count:]

    def parts_of_all(self, query: Tensor, pair: Pair, scoring: Scoring) -> Iterator[Part]:
        """`query` is [rows, KV heads, width, GQA group, dim]."""
        if self._step.own_blocks:
            own = pair(self._own_in_use[:, :-1])
            yield slice(None), *softmax_part(query, own, self._step.own_block_mask, scoring)
        for grid, blocks in self._shared():
            yield grid.rows, *self._prompt_part(query, grid, pair(blocks), scoring)

    def _prompt_part(self, query: Tensor, grid: Grid, pair: list[Tensor], scoring: Scoring) -> tuple[Tensor, Tensor]:
        return prompt_part(query, grid, pair, self._step.padding(grid), scoring)

    def _of_all_blocks(self, grid: Grid, scores: Tensor) -> Tensor:
        """From an indexer's `scores` [prompts, queries, blocks] of those that this rank holds."""
        return scores

    def choose(self, index: Index, channels: slice = slice(None)) -> tuple[Tensor, Tensor]:
        """The places of each query's best blocks by these channels, and their mask. Both are [rows, width, budget]."""
        step, own, edge = self._step, self._own_in_use[:, :-1], self._step.longest_prompt_blocks
        queries, weights = (part.unflatten(0, (step.rows, -1)) for part in (index.queries, index.weights))

        def score(queries: Tensor, weights: Tensor, blocks: Tensor) -> Tensor:
            keys = blocks[..., channels].flatten(2).unflatten(2, (-1, queries.shape[3]))
            scores = index_scores(queries, weights, keys.flatten(1, 2), index.rectified)
            return scores if keys.shape[2] == 1 else scores.unflatten(2, keys.shape[1:3]).amax(3)

        scores = own.new_zeros(*step.candidate_mask.shape, dtype=accumulator_dtype(own.dtype))
        if step.own_blocks:
            scores[..., edge:] = score(queries, weights, own)
        for grid, blocks in self._shared():
            part = score(grid.arrange(queries).flatten(1, 2), grid.arrange(weights).flatten(1, 2), blocks)
            part = self._of_all_blocks(grid, part)
            scores[grid.rows, :, edge - part.shape[2] : edge] = grid.collect(part.unflatten(1, (-1, step.width)))
        chosen = best_blocks(scores, step.candidate_mask, index.budget)
        return chosen - edge, step.candidate_mask.gather(2, chosen)

    def part_of_some(
        self, query: Tensor, places: Tensor, mask: Tensor, pair: Pair, scoring: Scoring, channels: slice = slice(None)
    ) -> Part:
        """Each query reads these channels of its own entries, at `places`, which is [rows, width, any]."""
        entries = rows_at(self._own_in_use[..., channels], places)
        is_shared = (places < 0).view(*places.shape, *[1] * (entries.ndim - 3))
        for grid, blocks in self._shared():
            part = grid.collect(rows_at(blocks[..., channels], grid.arrange(places) + blocks.shape[1]))
            entries[grid.rows] = torch.where(is_shared[grid.rows], part, entries[grid.rows])
        alone = query.transpose(1, 2).flatten(0, 1)[:, :, None]
        results = softmax_part(alone, pair(entries.flatten(0, 1)), mask.flatten(0, 1)[:, None], scoring)
        part, lse = (one[:, :, 0].unflatten(0, places.shape[:2]).transpose(1, 2) for one in results)
        return slice(None), part, lse


MakeBlocks = Callable[[Store, str], Blocks]


class SparseCache:
    """One layer's. Its parts have the names of the mixer's state."""

    def __init__(self) -> None:
        self._parts: dict[str, Any] = {}

    def state(self) -> Tensors:
        return {name: part.state() for name, part in self._parts.items()}


class CompressedCache(SparseCache):
    def __init__(self, store: Store, window: int, blocking: Blocking | None, blocks: MakeBlocks) -> None:
        super().__init__()
        self._window = window
        self._parts["window"] = Latest(store, "window", window)
        if blocking is not None:
            self._parts |= {"pending": Latest(store, "pending", blocking.span), "blocks": blocks(store, "blocks")}

    def decode(
        self, step: Step, query: Tensor, key: Tensor, compression: Compression | None, scoring: Scoring
    ) -> Tensor:
        """[rows × width, heads, dim] -> the same."""
        dtype, dim = matmul_dtype(query, key), key.shape[1]
        window, query = self._parts["window"].slide(key.to(dtype)), by_kv_head(query.to(dtype), step, 1)
        if compression is not None:
            blocks, plan = self._parts["blocks"], _plan(step, BlockStep, compression.blocking)
            pending, (members, numbers) = self._parts["pending"].slide(compression.rows), plan.members
            blocks.store(plan, compression.compress(pending.flatten(0, 2)[members], numbers).to(dtype))

        def pair(entries: Tensor) -> list[Tensor]:
            return [entries[:, None, :, :dim]] * 2

        with torch.autocast(query.device.type, enabled=False):
            mask = _plan(step, _window_mask, self._window)
            parts = [(slice(None), *softmax_part(query, pair(window), mask, scoring))]
            if compression is not None and compression.index and plan.most_blocks > compression.index.budget:
                chosen = blocks.choose(compression.index, slice(dim, None))
                parts.append(blocks.part_of_some(query, *chosen, pair, scoring, slice(dim)))
            elif compression is not None:
                parts += blocks.parts_of_all(query, pair, scoring)
            return merged(parts, scoring).to(dtype)


class IndexedCache(SparseCache):
    def __init__(self, store: Store, rate: int, has_tail: bool, local_blocks: int, blocks: MakeBlocks) -> None:
        if rate > 1 and not has_tail and not local_blocks:
            raise ValueError("A query cannot be decoded without the tokens of its unfinished block. Set has_tail.")
        super().__init__()
        self._rate, self._local_blocks, self._store, self._blocks = rate, local_blocks, store, blocks
        self._parts["states"] = blocks(store, "states")

    def decode(
        self, step: Step, query: Tensor, states: Tensor, values: slice, selection: Selection, scoring: Scoring
    ) -> Tensor:
        """[rows × width, heads, dim] -> [rows × width, heads, the values' dim]."""
        dtype, dim, tokens = matmul_dtype(query, states), query.shape[2], self._parts["states"]
        tokens.store(_plan(step, BlockStep, Blocking(1, 1), 0), states.to(dtype))
        if selection.index is not None:
            selection.chosen = self._choose(step, selection, dtype)
        assert selection.chosen is not None

        def pair(entries: Tensor) -> list[Tensor]:
            return [entries[..., channels].transpose(1, 2) for channels in (slice(dim), values)]

        query, places = by_kv_head(query.to(dtype), step, states.shape[1]), selection.chosen.to(query.device)
        with torch.autocast(query.device.type, enabled=False):
            if places.numel():
                parts = [tokens.part_of_some(query, places, places > step.places[..., None], pair, scoring)]
            else:
                parts = tokens.parts_of_all(query, pair, scoring)
            return merged(parts, scoring).to(dtype)

    def _choose(self, step: Step, selection: Selection, dtype: torch.dtype) -> Tensor:
        """[rows, width, any]: the places of the tokens that each query reads, or of later ones. Empty for all."""
        assert selection.index is not None and selection.rows is not None
        rate, plan = self._rate, _plan(step, BlockStep, Blocking(self._rate, 1), self._local_blocks)
        if "index_keys" not in self._parts:
            self._parts["index_keys"] = self._blocks(self._store, "index_keys")
            self._parts |= {"pending": Latest(self._store, "pending", rate)} if rate > 1 else {}
        members = selection.rows[:, None]
        if rate > 1:
            members = self._parts["pending"].slide(selection.rows).flatten(0, 1)[plan.members[0]]
        keys = self._parts["index_keys"]
        keys.store(plan, (members if selection.pool is None else selection.pool(members)).flatten(1).to(dtype))
        if plan.most_blocks <= selection.index.budget:
            return step.places[..., None][..., :0]
        with torch.autocast(members.device.type, enabled=False):
            blocks, mask = keys.choose(selection.index)
        blocks = blocks.masked_fill_(mask, _NO_TOKEN)
        # The blocks after those that it may choose are the query's local ones, or its unfinished one.
        if local := self._local_blocks or int(rate > 1):
            blocks = torch.cat([blocks, plan.own_seen + torch.arange(local, device=blocks.device)], 2)
        if rate == 1:
            return blocks
        return ((blocks * rate + plan.first_tokens)[..., None] + torch.arange(rate, device=blocks.device)).flatten(2)


def _plan(step: Step, make: Callable[..., Plan], *settings: Any) -> Plan:
    """The layers of one kind on one device share it."""
    if (key := (make, *settings)) not in step.plans:
        step.plans[key] = make(step, *settings)
    return step.plans[key]


def _offsets(step: Step) -> Tensor:
    """[rows, width], on the host: each token's number within its document."""
    return (torch.tensor(step.lengths) + torch.tensor(step.fed))[:, None] + torch.arange(step.width)


def _window_mask(step: Step, window: int) -> Tensor | None:
    """[rows, width, the latest tokens]."""
    offsets = _offsets(step)
    if step.width == 1 and offsets.min() >= window - 1:
        return None
    back = torch.arange(step.width)[:, None] - torch.arange(1 - window, step.width)
    return send_ahead((back < 0) | (back > offsets[..., None].clamp(max=window - 1)), step.device)
