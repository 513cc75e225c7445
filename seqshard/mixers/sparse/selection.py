"""Which blocks each query attends to."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from seqshard.mixers.sparse.indexer import Index


@dataclass(eq=False)
class Selection:
    """A layer's indexer, or else the choice that an earlier layer's has made."""

    index: Index | None
    rows: Tensor | None
    """[tokens, width]: what each token adds to its block's index key."""
    pool: Callable[[Tensor], Tensor] | None
    """[blocks, rate, width] -> [blocks, dim]. Without it, a block is one token and its row is the key."""
    chosen: Tensor | None = None
    """[tokens, any], which the mixer sets. Only a mixer can read it."""
