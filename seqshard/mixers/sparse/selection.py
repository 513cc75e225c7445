"""Choose the blocks that each query attends to. Any rank may compute its scores, and its own holds the choice."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seqshard.mixers.kept import kept_choice
from seqshard.mixers.sparse.blocks import BlockPlan
from seqshard.mixers.sparse.choice import choice_width
from seqshard.mixers.sparse.indexer import Index, choose_blocks
from seqshard.parallel.precision import matmul_dtype


@dataclass(eq=False)
class Selection:
    """A layer's indexer, or else the choice that an earlier layer's has made."""

    index: Index | None
    rows: Tensor | None
    """[tokens, width]: what each token adds to its block's index key."""
    pool: Callable[[Tensor], Tensor] | None
    """[blocks, rate, width] -> [blocks, dim] or [blocks, members, dim]. Without it, the rows are the keys."""
    chosen: Tensor | None = None
    """[tokens, any], which the mixer sets. Only a mixer can read it."""


def choose(plan: BlockPlan, index: Index, own_keys: Callable[[], Tensor]) -> Tensor:
    """The local tokens' choice, which a checkpointed layer makes only once. The keys are [own blocks, members, dim]."""
    return kept_choice(lambda: _choose(plan, index, own_keys))


@torch.no_grad()
def _choose(plan: BlockPlan, index: Index, own_keys: Callable[[], Tensor]) -> Tensor:
    # Even with nothing to choose, because with sharded weights each call of a module is a collective of all replicas.
    keys = own_keys()
    if not (width := choice_width(plan.pattern, index.budget)):
        return keys.new_empty(len(index.queries), 0, dtype=torch.uint8)
    share, dtype = plan.indexer(index.budget), matmul_dtype(index.queries, keys)
    keys, queries = share.blocks.take(keys.to(dtype)), share.queries.take(index.queries.to(dtype))
    index = replace(index, queries=queries, weights=share.queries.take(index.weights))
    chosen = choose_blocks(index, keys, share.visibility)
    choice = keys.new_empty(0, width, dtype=torch.uint8) if chosen is None else share.choices.packed(chosen)
    return share.queries.give_back(choice)
