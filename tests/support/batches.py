"""Documents, and the forms in which collators turn them into batches."""

from dataclasses import dataclass, field
from itertools import accumulate

import torch

from tests.support.models import VOCABULARY


@dataclass
class Document:
    ids: torch.Tensor
    labels: torch.Tensor
    media: dict = field(default_factory=dict)
    """What else the processor gave for this document alone."""

    def __len__(self):
        return len(self.ids)


def make_documents(lengths, masked=0.25, seed=0):
    """Random documents in which a share of the labels is -100. Id 0, the padding's, occurs in them too."""
    generator = torch.Generator().manual_seed(seed)
    documents = []
    for length in lengths:
        ids = torch.randint(VOCABULARY, (length,), generator=generator)
        documents.append(Document(ids, ids.masked_fill(torch.rand(length, generator=generator) < masked, -100)))
    return documents


# Each has its documents, and the form in which they make it.
IDLE_REPLICAS = {
    "no row": ([], "right_padded"),
    "no token": ([], "packed"),
    "only padding": ([], "packed_rows_padded"),
    "one token": (make_documents([1]), "packed"),
    "no target": (make_documents([9], masked=1), "packed"),
}

ONE_PER_ROW = ("right_padded", "left_padded", "left_padded_with_positions")
FORMS = (
    *ONE_PER_ROW,
    "packed",
    "packed_with_ones_mask",
    "packed_with_cache",
    "packed_rows_padded",
    "numbered_mask",
    "cu_seq_lens",
    "flattening_collator",
    "shift_labels",
)


def collate(documents, form="packed"):
    """The batch, and for each document the (row, column) at which it starts."""
    if form in ONE_PER_ROW:
        rows = [[document] for document in documents]
    elif form in ("packed_rows_padded", "numbered_mask"):
        rows = [documents[:2], [], documents[2:]]
    else:
        rows = [documents]
    padded = form in (*ONE_PER_ROW, "packed_rows_padded", "numbered_mask")
    length = max((sum(map(len, row)) for row in rows), default=0) + 2 * padded

    ids, numbers, positions = (torch.zeros(len(rows), length, dtype=torch.long) for _ in range(3))
    labels = torch.full_like(ids, 3)  # a label under padding must not count
    places = []
    for index, row in enumerate(rows):
        column = (
            length - sum(map(len, row)) if form.startswith("left") or (form not in ONE_PER_ROW and index == 2) else 0
        )
        for number, document in enumerate(row, 1):
            span = (index, slice(column, column + len(document)))
            ids[span], labels[span] = document.ids, document.labels
            numbers[span], positions[span] = number, torch.arange(len(document))
            places.append((index, column))
            column += len(document)

    mask = numbers.clamp(max=1)
    offsets = torch.tensor([0, *accumulate(map(len, documents))], dtype=torch.int32)
    longest = max(map(len, documents), default=0)
    markers = {
        "right_padded": {"attention_mask": mask},
        "left_padded": {"attention_mask": mask.bool()},
        "left_padded_with_positions": {"attention_mask": mask, "position_ids": positions + 1 - mask},
        "packed": {"position_ids": positions},
        "packed_with_ones_mask": {"position_ids": positions, "attention_mask": mask},
        "packed_with_cache": {"position_ids": positions, "use_cache": True},
        "packed_rows_padded": {"position_ids": positions, "attention_mask": mask},
        "numbered_mask": {"attention_mask": numbers},
        "cu_seq_lens": {"cu_seq_lens_q": offsets},
        "flattening_collator": {
            "cu_seq_lens_q": offsets,
            "cu_seq_lens_k": offsets,
            "max_length_q": longest,
            "max_length_k": longest,
            "seq_idx": numbers.int() - 1,
        },
        "shift_labels": {"position_ids": positions, "shift_labels": labels.roll(-1, 1)},
    }[form]
    return {"input_ids": ids, "labels": labels, **markers, **_joined_media(documents, places, ids)}, places


def _joined_media(documents, places, ids):
    joined = {}
    for name in {name for document in documents for name in document.media}:
        if name == "mm_token_type_ids":
            joined[name] = torch.zeros_like(ids)
            for document, (row, column) in zip(documents, places, strict=True):
                joined[name][row, column : column + len(document)] = document.media.get(name, torch.zeros(1))
        else:
            joined[name] = torch.cat([document.media[name] for document in documents if name in document.media])
    return joined


def to_device(batch, device):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in batch.items()}
