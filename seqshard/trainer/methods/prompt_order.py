"""The prompts of each step, and their order among all replicas', which does not depend on the mesh."""

from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from typing import Any

from seqshard.data.digests import array_digest, digest_of
from seqshard.data.document import Document
from seqshard.errors import DataError
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import from_all_ranks, raise_on_all_ranks

Prompts = list[list[Document]]
"""This replica's, batch by batch."""


class PromptSteps:
    """An epoch's steps, of which later ones can be looked at early. Every rank must make each call."""

    def __init__(self, source: Iterator[Any], step_batches: int) -> None:
        self.source, self._step_batches, self._ahead = source, step_batches, deque[Prompts]()

    def take(self) -> Prompts:
        """Empty at the epoch's end."""
        return self._ahead.popleft() if self._ahead else self._draw()

    def peek(self, steps: int) -> Prompts:
        """Those that come this many `steps` after the ones that were last taken."""
        while len(self._ahead) < steps:
            self._ahead.append(self._draw())
        return self._ahead[steps - 1]

    def _draw(self) -> Prompts:
        with raise_on_all_ranks(DataError):
            return [batch.get("prompts", []) for batch in islice(self.source, self._step_batches)]


def places_in_step(batches: Prompts, mesh: Mesh, by_length: bool) -> list[int]:
    """Each prompt's number among those of all replicas, in the data's order. Every rank must make this call.

    A recipe reorders a step to balance the replicas, so its prompts are numbered `by_length`.
    """
    own = [[(-len(one), _identity(one)) if by_length else () for one in batch] for batch in batches]
    keys = sorted(
        (key, batch, replica, at)
        for replica, theirs in enumerate(from_all_ranks(own)[:: mesh.sp_size])
        for batch, some in enumerate(theirs)
        for at, key in enumerate(some)
    )
    places = {(batch, at): place for place, (_, batch, replica, at) in enumerate(keys) if replica == mesh.dp_rank}
    return [place for _, place in sorted(places.items())]


def earlier_copies(batches: Prompts, seen: Counter[str], mesh: Mesh) -> list[int]:
    """For each of this replica's prompts, how many equal ones come before it in the order of all replicas' data."""
    everyone = from_all_ranks([list(map(_identity, batch)) for batch in batches])
    counts = []
    for side_by_side in zip(*everyone[:: mesh.sp_size], strict=True):
        for replica, identities in enumerate(side_by_side):
            for identity in identities:
                counts += [seen[identity]] if replica == mesh.dp_rank else []
                seen[identity] += 1
    return counts


def _identity(prompt: Document) -> str:
    files = [file.digest.hex() for placed in prompt.media for file in placed.medium.files]
    return digest_of(array_digest(prompt.ids), files)
