"""Which keys each query may see, as a few numbers for each query and key. The kernels make their masks from these."""

from typing import NamedTuple

import numpy as np
from torch import Tensor


class Seen(NamedTuple):
    """Of one kind of key: a window's tokens, or blocks. The tensors are int32, contiguous and on the device.

    Query q sees key k if `starts[q] <= k < stops[q]` and, in a prefix tree, `places[q] < ends[k]`.
    """

    starts: Tensor
    stops: Tensor
    places: Tensor | None
    """In a tree: each query's token, in depth-first order."""
    ends: Tensor | None
    """In a tree: for each key, the token after the last that descends from it."""
    host_starts: np.ndarray
    host_stops: np.ndarray

    def mask(self, queries: slice, keys: Tensor) -> Tensor:
        """[queries, any], of these [any] or [queries, any] keys. True where one is masked out, as -1 always is."""
        mask = (keys < self.starts[queries, None]) | (keys >= self.stops[queries, None])
        if self.ends is None or self.places is None:
            return mask
        return mask | (self.ends[keys] <= self.places[queries, None])
