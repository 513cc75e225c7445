"""The only place that turns labels into targets."""

import torch
from torch import Tensor

from seqshard.parallel.devices import send_ahead
from seqshard.parallel.documents import Documents
from seqshard.parallel.layout import Layout

IGNORE_INDEX = -100


def compute_rolled_labels(
    input_ids: Tensor | None,
    labels: Tensor | None,
    backend_name: str,
    *,
    layout: Layout | None = None,
    shift_labels: Tensor | None = None,
) -> Tensor:
    """Each position's target: the next token's label, or -100 where there is none.

    The labels are the first given of `shift_labels` (rolled already, by a collator), `labels` and
    `input_ids`, each [batch, length]. With a layout the result is [local tokens]. Without one, each row is
    a document and the result is [batch, length].
    """
    if shift_labels is not None:
        rolled = shift_labels.to(torch.long, copy=True)
    elif (unshifted := input_ids if labels is None else labels) is not None:
        # The full sequence is shifted before it is sharded, or each shard would lose its last target.
        rolled = unshifted.long().roll(-1, dims=-1)
    else:
        raise RuntimeError(
            f"The {backend_name} backend needs targets, but was given neither labels nor input_ids. "
            "Pass labels along with inputs_embeds."
        )
    if layout is None:
        rolled[..., -1:] = IGNORE_INDEX
        return rolled

    assert layout.tree is None, "a shared token may have several targets, which SharedTargets cuts from real_targets"
    ends = send_ahead(~_continues(layout.documents), layout.device)
    return layout.shard(rolled.to(layout.device).masked_fill_(ends, IGNORE_INDEX), filler=IGNORE_INDEX)


def real_targets(documents: Documents, labels: Tensor | None, shift_labels: Tensor | None) -> Tensor:
    """[real tokens] of the unsharded batch, on the host."""
    rolled = compute_rolled_labels(None, labels, "fused", shift_labels=shift_labels)
    return documents.real(rolled.cpu().masked_fill_(~_continues(documents), IGNORE_INDEX))


def has_target(documents: Documents, labels: Tensor | None, shift_labels: Tensor | None) -> Tensor:
    return real_targets(documents, labels, shift_labels) != IGNORE_INDEX


def _continues(documents: Documents) -> Tensor:
    """[batch, length]: whether a position and the next are real tokens of one document."""
    continues = torch.zeros(documents.shape, dtype=torch.bool)
    if len(documents.slots) == continues.numel():  # without padding, no slot need be looked up
        continues.view(-1)[:-1] = ~documents.starts[1:]
    else:
        continues.view(-1)[documents.slots[:-1]] = ~documents.starts[1:]
    return continues


def count_targets(targets: Tensor) -> int:
    return int((targets != IGNORE_INDEX).sum())
