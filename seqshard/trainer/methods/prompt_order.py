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


def places_in_step(batches: Prompts, mesh: Mesh, is_reordered: bool) -> list[int]:
    """Each prompt's number among those of all replicas. Every rank must make this call."""
    places = {own: place for place, (_, own) in enumerate(_in_order(batches, mesh, is_reordered)) if own}
    return [place for _, place in sorted(places.items())]


def earlier_copies(batches: Prompts, seen: Counter[str], mesh: Mesh, is_reordered: bool) -> list[int]:
    """For each of this replica's prompts, how many equal ones come before it. Every rank must make this call."""
    counts = {}
    for identity, own in _in_order(batches, mesh, is_reordered):
        if own:
            counts[own] = seen[identity]
        seen[identity] += 1
    return [count for _, count in sorted(counts.items())]


def _in_order(batches: Prompts, mesh: Mesh, is_reordered: bool) -> list[tuple[str, tuple[int, int] | None]]:
    """All replicas' prompts: each one's identity, and for this replica's own their batch and their index in it.

    The order is the data's. A recipe reorders a step to balance the replicas, so its prompts go by their contents,
    of which an environment's task may be in the columns alone.
    """

    def described(prompt: Document) -> tuple[Any, str]:
        identity = _identity(prompt)
        return (-len(prompt), identity, digest_of(prompt.fields)) if is_reordered else (), identity

    everyone = from_all_ranks([list(map(described, batch)) for batch in batches])[:: mesh.sp_size]
    ordered = sorted(
        (key, batch, replica, at, identity)
        for replica, theirs in enumerate(everyone)
        for batch, some in enumerate(theirs)
        for at, (key, identity) in enumerate(some)
    )
    return [(identity, (batch, at) if replica == mesh.dp_rank else None) for _, batch, replica, at, identity in ordered]


def _identity(prompt: Document) -> str:
    files = [file.digest.hex() for placed in prompt.media for file in placed.medium.files]
    return digest_of(array_digest(prompt.ids), files)
