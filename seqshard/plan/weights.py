"""A model's weights by shape and type, and the bytes that they take."""

from collections import Counter
from math import prod
from typing import NamedTuple

from seqshard.recipe.quantization import PackedBytes


class Weight(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int
    is_trained: bool
    is_embedding: bool = False
    is_hidden_matrix: bool = False
    """Whether Muon would orthogonalise its updates."""
    packed: PackedBytes | None = None
    """If it is quantised. `shape` and `itemsize` are then those of the dequantised weight."""
    is_routed: bool = False
    """Whether `ep` splits it, by the experts on its first axis."""

    @property
    def elements(self) -> int:
        return prod(self.shape)

    def nbytes(self, itemsize: int | None = None) -> int:
        """Without its scales. A cast to `itemsize` leaves a quantised one as it is."""
        return self.packed.weight if self.packed else self.elements * (itemsize or self.itemsize)


Weights = Counter[Weight]


def elements(weights: Weights, trained: bool | None = None) -> int:
    return sum(one.elements * count for one, count in weights.items() if trained in (None, one.is_trained))


def size(weights: Weights, trained: bool | None = None, itemsize: int | None = None) -> int:
    """In bytes, as they are loaded or else cast to `itemsize`."""
    return sum(one.nbytes(itemsize) * count for one, count in weights.items() if trained in (None, one.is_trained))


def scales_size(weights: Weights) -> int:
    """Of the quantised ones. Every rank holds these in full."""
    return sum(one.packed.scales * count for one, count in weights.items() if one.packed)


def trained_of(weights: Weights) -> Weights:
    return Weights({one: count for one, count in weights.items() if one.is_trained})


def split_by(weights: Weights, ep: int) -> tuple[Weights, Weights]:
    """Those that every rank of an EP group has, and one rank's rows of the others."""
    if ep == 1:
        return weights, Weights()
    dense, own = Weights(), Weights()
    for one, count in weights.items():
        if one.is_routed:
            own[one._replace(shape=(one.shape[0] // ep, *one.shape[1:]))] += count
        else:
            dense[one] = count
    return dense, own


def as_frozen(weights: Weights) -> Weights:
    frozen = Weights()
    for one, count in weights.items():
        frozen[one._replace(is_trained=False)] += count
    return frozen


def padded(weights: Weights, ranks: int) -> Weights:
    """FSDP2 cuts a weight along its first axis into equal shards, even 128 experts for 1,024 ranks."""
    full = Weights()
    for one, count in weights.items():
        rows, *others = one.shape or (1,)
        full[one._replace(shape=(-(-rows // ranks) * ranks, *others))] += count
    return full
