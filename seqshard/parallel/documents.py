"""Find the real tokens and the documents of a batch, from whichever markers it carries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seqshard.errors import BatchError


@dataclass(frozen=True, eq=False)
class Documents:
    """A batch with its padding dropped and its rows joined into one run of tokens. Held on the host."""

    shape: tuple[int, int]
    """The batch's rows and length."""
    slots: Tensor
    """[real tokens]: where each token sits in the flattened batch."""
    starts: Tensor
    """[real tokens]: whether each token opens a document."""
    positions: Tensor
    """[real tokens]: each token's position id. Multimodal ones are [real tokens, 3]: time, height and width."""
    largest_position: int
    """The largest position id that the stock model would see in this batch, padding included."""

    @property
    def lengths(self) -> list[int]:
        return self.starts.nonzero()[:, 0].diff(append=torch.tensor([len(self.slots)])).tolist()

    @property
    def offsets(self) -> Tensor:
        """[real tokens]: how far into its document each token is."""
        return _offsets(self.starts)

    def real(self, values: Tensor) -> Tensor:
        """[batch, length] -> [real tokens], on the host. It may be a view."""
        return _at(values.cpu().flatten(), self.slots)

    @property
    def packed(self) -> bool:
        """Whether any row holds more than one document."""
        rows = self.slots[self.starts] // max(self.shape[1], 1)
        return bool((rows.diff() == 0).any())


def find_documents(
    shape: tuple[int, int],
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    seq_idx: Tensor | None = None,
    *,
    multimodal: bool = False,
) -> Documents:
    """A document starts with each row, and wherever any of the markers says so.

    With `multimodal`, `position_ids` may also be [3, batch, length], or [4, batch, length] with the text's first.
    """
    rows, length = shape
    numberings = []
    if attention_mask is None:
        slots = torch.arange(rows * length)
    else:
        # Some collators number the documents here (1, 1, 2, 2, 0).
        mask = _flatten("attention_mask", attention_mask, shape)
        slots = mask.nonzero()[:, 0]
        numberings.append(_at(mask, slots))
    if seq_idx is not None:
        numberings.append(_flatten("seq_idx", seq_idx, shape, slots))

    starts = torch.zeros(len(slots), dtype=torch.bool)
    first_of_rows = torch.searchsorted(slots, torch.arange(rows) * length)
    starts[first_of_rows[first_of_rows < len(slots)]] = True
    for numbering in numberings:
        starts[1:] |= numbering[1:] != numbering[:-1]
    if cu_seq_lens_q is not None:
        starts |= _starts_from_offsets(cu_seq_lens_q, slots, rows * length)

    if position_ids is None:
        return Documents(shape, slots, starts, _offsets(starts), max(length - 1, 0))
    if isinstance(position_ids, Tensor):
        position_ids = position_ids.cpu()  # once, as each read from a device waits for it
    axis_count = len(position_ids) if multimodal and isinstance(position_ids, Tensor) and position_ids.ndim == 3 else 0
    if axis_count in (3, 4):
        axes = torch.stack([_flatten("position_ids", axis, shape, slots) for axis in position_ids], 1)
        # Without a text row, only a document's first token is at 0 on every axis.
        restarts = axes[:, 0] == 0 if axis_count == 4 else (axes == 0).all(1)
        positions, position_ids = axes[:, -3:], position_ids[-3:]
    else:
        positions = _flatten("position_ids", position_ids[0] if axis_count == 1 else position_ids, shape, slots)
        restarts = positions == 0
    return Documents(shape, slots, starts | restarts, positions, int(position_ids.max()) if len(slots) else 0)


def _offsets(starts: Tensor) -> Tensor:
    steps, firsts = torch.ones(len(starts), dtype=torch.long), starts.nonzero()[:, 0]
    steps[firsts] = 1 - firsts.diff(prepend=torch.tensor([-1]))  # back to 0
    return steps.cumsum_(0)


def _at(values: Tensor, slots: Tensor) -> Tensor:
    """At millions of tokens each copy counts, and a batch without padding needs none."""
    return values if len(slots) == len(values) else values[slots]


def _flatten(name: str, marker: Tensor, shape: tuple[int, int], slots: Tensor | None = None) -> Tensor:
    """A marker's values at `slots` (default: everywhere), which must be whole and not negative."""
    if not isinstance(marker, Tensor) or tuple(marker.shape) not in (shape, (1, shape[1])):
        found = f"has shape {list(marker.shape)}" if isinstance(marker, Tensor) else "is not a tensor"
        raise BatchError(
            f"{name} {found}, but the batch is {list(shape)}. Pass one value for each token: "
            "0 in attention_mask marks padding, and 0 in position_ids starts a document."
        )
    values = marker.cpu().expand(shape).flatten()
    if slots is not None:
        values = _at(values, slots)
    whole = values.long()
    if (len(whole) and whole.min() < 0) or (values.is_floating_point() and (whole != values).any()):
        raise BatchError(f"{name} holds negative or fractional values. Pass whole numbers of at least 0.")
    return whole


def _starts_from_offsets(cu_seq_lens_q: Tensor, slots: Tensor, slot_count: int) -> Tensor:
    """The offsets may count the padding or leave it out; their last value tells which."""
    offsets = torch.as_tensor(cu_seq_lens_q).cpu().flatten().long()
    ends = (len(slots), slot_count)
    if not len(offsets) or offsets[0] != 0 or (offsets.diff() < 0).any() or int(offsets[-1]) not in ends:
        raise BatchError(
            f"cu_seq_lens_q must rise from 0 to the batch's {len(slots)} tokens. "
            "Pass the running sum of the document lengths, with a 0 in front."
        )
    firsts = offsets if offsets[-1] == len(slots) else torch.searchsorted(slots, offsets)
    starts = torch.zeros(len(slots), dtype=torch.bool)
    starts[firsts[firsts < len(slots)]] = True
    return starts
