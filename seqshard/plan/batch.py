"""The batch that a plan is made for: the fullest that one forward may get, and what its rows share."""

from math import ceil
from typing import NamedTuple

import torch

from seqshard.parallel.documents import Documents
from seqshard.parallel.prefix_tree import PrefixTree, find_prefix_tree
from seqshard.plan.choices import Groups
from seqshard.prefixes import LEAST_SAVING, SHORTEST_PREFIX


class Batch(NamedTuple):
    """Each row is one document, which is the worst case for a rank's share of attention. The last may be shorter."""

    length: int
    group_size: int
    prompt: int
    """The tokens that the rows of a group share."""
    computed: int
    """The distinct tokens."""

    @classmethod
    def fullest(cls, groups: Groups, length: int) -> "Batch":
        """Of rows with up to `length` tokens."""
        shapes = [(length, 0)]
        if groups.response is not None and groups.size > 1:
            # The longest prompts need not make the fullest batch: those too short to be shared count in every row.
            unshared = (groups.response + SHORTEST_PREFIX - 1) / (1 - LEAST_SAVING * groups.size / (groups.size - 1))
            if unshared < length:
                shapes = [(length, length - groups.response), (ceil(unshared), 0)]
        most = groups.most_tokens(length)
        batches = (
            cls(row, groups.size, prompt, min(groups.count * (prompt + groups.size * (row - prompt)), most))
            for row, prompt in shapes
        )
        return max(batches, key=lambda batch: batch.computed)

    @property
    def tokens(self) -> int:
        """With a prompt counted in each of its rows."""
        response = self.length - self.prompt
        groups, rest = divmod(self.computed, self.prompt + self.group_size * response)
        repeats = groups * (self.group_size - 1) + max(rest - self.prompt - 1, 0) // response
        return self.computed + repeats * self.prompt

    @property
    def rows(self) -> int:
        return -(-self.tokens // self.length)

    def documents(self) -> Documents:
        slots, starts = torch.arange(self.tokens), torch.zeros(self.tokens, dtype=torch.bool)
        starts[:: self.length] = True
        return Documents(
            (1, self.tokens), slots, starts, slots if self.rows == 1 else slots % self.length, self.length - 1
        )

    def media_tokens(self, share: float) -> int:
        """If that `share` of the tokens that can be media are. A response to a shared prompt has none."""
        groups, rest = divmod(self.computed, self.prompt + self.group_size * (self.length - self.prompt))
        return ceil(share * (groups * self.prompt + min(rest, self.prompt) if self.prompt else self.computed))

    def blocks(self, tokens: int, share: float) -> torch.Tensor:
        """As `Documents.blocks`, for media of so many `tokens` at the start of each row."""
        count = int(share * (self.prompt or self.length)) // tokens
        starts = (self.length * torch.arange(self.rows)[:, None] + tokens * torch.arange(count)).flatten()
        starts = starts[starts + tokens <= self.tokens]
        return torch.stack([starts, starts + tokens], 1)

    def tree(self, documents: Documents) -> PrefixTree | None:
        if not self.prompt:
            return None
        rows = documents.slots // self.length
        return find_prefix_tree(
            documents.lengths, rows.where(documents.positions >= self.prompt, rows // self.group_size)
        )
