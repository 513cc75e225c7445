"""Find a batch's real tokens and document boundaries, from its attention mask, position ids or offsets."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from seqshard.errors import BatchError


@dataclass(frozen=True, eq=False)
class Documents:
    """A batch with its padding dropped and its rows joined into one run of tokens. Held on the host.

    Masked tokens within a document are not padding but holes, and count among the real tokens. As in the stock model,
    nothing attends to them, but they take up room and may have targets.
    """

    shape: tuple[int, int]
    """The batch's rows and length."""
    slots: Tensor
    """[real tokens]: where each token sits in the flattened batch."""
    starts: Tensor
    """[real tokens]: whether each token opens a document."""
    positions: Tensor
    """[real tokens]: each token's position id. Multimodal ones are [real tokens, 3]: time, height and width.
    Those are fp32 if any is a fraction."""
    largest_position: float
    """The largest position id that the stock model would see in this batch, padding included."""
    holes: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long, device="cpu"))
    """Which of the real tokens are holes, as indices."""
    blocks: Tensor = field(default_factory=lambda: torch.zeros(0, 2, dtype=torch.long, device="cpu"))
    """[blocks, 2]: the start and stop of each run of real tokens that attend to each other both ways, as an image's do
    in Gemma 3. Each lies within one document, and no fork of a prefix tree lies within one."""

    @property
    def lengths(self) -> list[int]:
        return self.starts.nonzero()[:, 0].diff(append=torch.tensor([len(self.slots)])).tolist()

    @property
    def is_hole(self) -> Tensor:
        return torch.zeros_like(self.starts).index_fill_(0, self.holes, True)

    def offsets(self, at_holes: int) -> Tensor:
        """[real tokens]: how many tokens of its document come before each one, without the holes."""
        kept = ~self.is_hole
        return torch.full_like(self.slots, at_holes).masked_scatter_(kept, _offsets(self.starts[kept]))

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
    cu_seqlens: Tensor | None = None,
    *,
    multimodal: bool = False,
    hole_position: int | None = None,
    splits_at_jumps: bool = True,
) -> Documents:
    """A document starts with each row, and wherever any of the markers says so.

    `cu_seqlens` is verl's form of `cu_seq_lens_q`. It must name the very documents that `position_ids` do.

    With `multimodal`, `position_ids` may also be [3, batch, length], or [4, batch, length] with the text's first.
    Without `position_ids`, a document's holes are numbered like its tokens, or else are all at `hole_position`.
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
    opens_row = starts.clone() if cu_seqlens is not None else starts
    for numbering in numberings:
        starts[1:] |= numbering[1:] != numbering[:-1]
    if cu_seq_lens_q is not None:
        starts |= _starts_from_offsets("cu_seq_lens_q", cu_seq_lens_q, slots, rows * length)
    declared = None if cu_seqlens is None else _starts_from_offsets("cu_seqlens", cu_seqlens, slots, rows * length)
    if declared is not None:
        starts |= declared

    if position_ids is None:
        slots, starts, holes = _with_holes(slots, starts, rows * length)
        documents = Documents(shape, slots, starts, _offsets(starts), max(length - 1, 0), holes)
        if len(holes) and hole_position is not None:
            return replace(documents, positions=documents.offsets(hole_position))
        return documents

    if isinstance(position_ids, Tensor):
        position_ids = position_ids.cpu()  # once, as each read from a device waits for it
    has_axes = multimodal and isinstance(position_ids, Tensor) and position_ids.ndim == 3
    given = list(position_ids) if has_axes and len(position_ids) in (1, 3, 4) else [position_ids]
    axes = [_flatten("position_ids", axis, shape, slots, fractions=len(given) > 1) for axis in given]
    if len(axes) == 3:
        restarts = _multimodal_restarts(torch.stack(axes, 1), starts)[1:]
    else:
        later, earlier = axes[0][1:], axes[0][:-1]
        # transformers starts a document at a jump forward too, but only where nothing else tells it of the documents.
        is_only_marker = all(marker is None for marker in (attention_mask, cu_seq_lens_q, seq_idx, cu_seqlens))
        restarts = later - earlier != 1 if is_only_marker and splits_at_jumps else later <= earlier
    starts[1:] |= restarts
    if declared is not None and len(differing := ((restarts != declared[1:]) & ~opens_row[1:]).nonzero()):
        row, column = divmod(int(slots[1:][differing[0]]), length)
        raise BatchError(
            f"cu_seqlens contradicts position_ids: only one of them starts a document at row {row}, position {column}. "
            "Restart position_ids at each offset of cu_seqlens and nowhere else, or leave one of them out."
        )

    slots, starts, holes = _with_holes(slots, starts, rows * length)
    if len(holes):
        axes = [whole_if_possible(axis.expand(shape).flatten()[slots]) for axis in given]
    positions = axes[0] if len(axes) == 1 else torch.stack(axes[-3:], 1)
    largest = max(whole_if_possible(axis.max()).item() for axis in given[-3:]) if len(slots) else 0
    return Documents(shape, slots, starts, positions, largest, holes)


def whole_if_possible(positions: Tensor) -> Tensor:
    integers = positions.long()
    return positions.float() if positions.is_floating_point() and (integers != positions).any() else integers


def _multimodal_restarts(axes: Tensor, starts: Tensor) -> Tensor:
    """From [tokens, 3]. Within an image or a video, and after one, some axes fall, but never all."""
    lowest, highest = axes.aminmax(dim=1)
    before, first = lowest.roll(1), lowest[starts][starts.cumsum(0) - 1]
    # Two frames may share a time, so a tie counts only at the position where documents begin.
    return (highest < before) | ((highest == before) & (highest <= first))


def _with_holes(slots: Tensor, starts: Tensor, slot_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Adds the slots between two tokens of one document. Also gives which of the new slots those are."""
    none = slots.new_zeros(0)
    if len(slots) in (0, slot_count):
        return slots, starts, none
    skipped = (slots.diff(prepend=slots[:1]) - 1).masked_fill_(starts, 0)
    if not skipped.any():
        return slots, starts, none
    # Each token comes with the holes before it.
    owners = torch.repeat_interleave(skipped + 1)
    distances = ((skipped + 1).cumsum(0) - 1)[owners] - torch.arange(len(owners))
    return slots[owners] - distances, starts[owners], distances.nonzero()[:, 0]


def _offsets(starts: Tensor) -> Tensor:
    steps, firsts = torch.ones(len(starts), dtype=torch.long), starts.nonzero()[:, 0]
    steps[firsts] = 1 - firsts.diff(prepend=torch.tensor([-1]))  # back to 0
    return steps.cumsum_(0)


def _at(values: Tensor, slots: Tensor) -> Tensor:
    """At millions of tokens each copy counts, and a batch without padding needs none."""
    return values if len(slots) == len(values) else values[slots]


def _flatten(
    name: str, marker: Tensor, shape: tuple[int, int], slots: Tensor | None = None, *, fractions: bool = False
) -> Tensor:
    """A marker's values at `slots` (default: everywhere). They are not negative, and whole but with `fractions`."""
    if not isinstance(marker, Tensor) or tuple(marker.shape) not in (shape, (1, shape[1])):
        found = f"has shape {list(marker.shape)}" if isinstance(marker, Tensor) else "is not a tensor"
        raise BatchError(
            f"{name} {found}, but the batch is {list(shape)}. Pass one value for each token: "
            "0 in attention_mask marks padding, and a position id that does not rise starts a document."
        )
    values = marker.cpu().expand(shape).flatten()
    if slots is not None:
        values = _at(values, slots)
    values = whole_if_possible(values)
    if (len(values) and values.min() < 0) or (
        values.is_floating_point() and not (fractions and values.isfinite().all())
    ):
        raise BatchError(f"{name} holds negative or fractional values. Pass whole numbers of at least 0.")
    return values


def _starts_from_offsets(name: str, given: Tensor, slots: Tensor, slot_count: int) -> Tensor:
    """The offsets may count the padding or leave it out; their last value tells which."""
    offsets = torch.as_tensor(given).cpu().flatten().long()
    ends = (len(slots), slot_count)
    if not len(offsets) or offsets[0] != 0 or (offsets.diff() < 0).any() or int(offsets[-1]) not in ends:
        raise BatchError(
            f"{name} must rise from 0 to the batch's {len(slots)} tokens. "
            "Pass the running sum of the document lengths, with a 0 in front."
        )
    firsts = offsets if offsets[-1] == len(slots) else torch.searchsorted(slots, offsets)
    starts = torch.zeros(len(slots), dtype=torch.bool)
    starts[firsts[firsts < len(slots)]] = True
    return starts
