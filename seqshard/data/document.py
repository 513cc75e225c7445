"""One sample, as the model will see it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from seqshard.data.media import Medium


@dataclass(frozen=True)
class Placed:
    """An image or video, and its tokens from the opening marker through the closing one."""

    medium: "Medium"
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Document:
    ids: NDArray[np.int32]
    trained: NDArray[np.bool_]
    """Whether each token is to be predicted."""
    media: tuple[Placed, ...] = ()
    origin: str = ""
    """The file and line, for an error in reading `media` again."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def target_count(self) -> int:
        return int(self.trained[1:].sum())

    def truncated(self, length: int) -> "Document":
        """At most `length` tokens. An image or video that would be cut is left out."""
        for placed in reversed(self.media):
            if placed.start < length < placed.end:
                length = placed.start
        media = tuple(placed for placed in self.media if placed.end <= length)
        return replace(self, ids=self.ids[:length].copy(), trained=self.trained[:length].copy(), media=media)
