"""The batches of a check: each as the model is given it, and as the documents that it holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from seqshard.parallel.arrangement import Freedom
from seqshard.parallel.documents import find_documents
from seqshard.parallel.layout import Layout
from seqshard.parallel.mesh import Mesh
from seqshard.patches.state import Patch
from seqshard.patches.vision.encoder import AUDIO, IMAGE, VIDEO
from seqshard.pixels import join_media
from seqshard.prefixes import SHORTEST_PREFIX
from seqshard.verification.documents import LARGE, NO_LABEL, PER_TOKEN, SMALL, TOKEN_TYPES, Inputs, Writer

LEAST_SHARD = 8
MEDIA_NAMES = {IMAGE: "images", VIDEO: "video", AUDIO: "audio"}


@dataclass(frozen=True)
class Case:
    name: str
    batch: Inputs
    documents: list[Inputs]
    in_each_scheme: bool = False
    """Whether it is also run with attention's exchange forced, in each way that a longer batch may choose."""
    with_encoders: bool = False
    """If not, they are frozen for it: one that trains would run on a blank medium, which at a real size is slow."""

    @property
    def tokens(self) -> int:
        return sum(document["input_ids"].numel() for document in self.documents)

    def of_replica(self, dp_rank: int) -> "Case":
        """The same documents in another order, so that it shows if the experts mix up the replicas' tokens."""
        if not (first := dp_rank % len(self.documents)):
            return self
        arranged = _padded if "attention_mask" in self.batch else _packed
        return replace(self, batch=arranged(self.documents[first:] + self.documents[:first]))

    def to(self, device: torch.device, dtype: torch.dtype) -> "Case":
        def moved(inputs: Inputs) -> Inputs:
            return {name: one.to(device, dtype if one.is_floating_point() else None) for name, one in inputs.items()}

        return replace(self, batch=moved(self.batch), documents=list(map(moved, self.documents)))


def cases(writer: Writer, length: int, patch: Patch) -> Iterator[Case]:
    """For the shards that a model with this `patch` gets. `length` is the packed row's, and at least 8 a rank."""
    sp = patch.mesh.sp_size
    # One token, a document that crosses shards' edges, and a short one.
    packed = [writer.text(3), writer.text(1), writer.text(length - 9, prompt=2), writer.text(5)]
    yield Case("packed", _packed(packed), packed, in_each_scheme=True)
    # Documents that end on each shard's edge, and one token to either side of it. Shards so even are left as they are.
    edges = [writer.text(size) for size in (1, length // sp - 2, 1) * sp]
    yield Case("packed at an edge", _packed(edges), edges)
    if lengths := _with_a_lone_token(patch):
        over = list(map(writer.text, lengths))
        yield Case("one token over an edge", _packed(over), over)
    padded = [writer.text(length // 2 + 1, prompt=3), writer.text(length // 4), writer.text(length // 8)]
    yield Case("padded", _padded(padded), padded, with_encoders=True)
    prompted = [writer.text(2 * sp + 2)]
    prompted[0]["labels"][0, 1:][holders([2 * sp + 2], patch.mesh, patch.freedom)[:-1] < sp - 1] = NO_LABEL
    yield Case("shard without targets", _packed(prompted), prompted)
    short = [writer.text(max(sp - 1, 1))]
    yield Case("empty shard", _packed(short), short)
    longest = max(length - 9, 2 * SHORTEST_PREFIX)
    forks = _forks(writer, min(longest, patch.position_limit or longest))
    yield Case("forks", _packed(forks), forks, in_each_scheme=True)
    for kind in writer.encoders:
        yield from _media_cases(writer, kind, patch)
    if writer.has_video_sound:
        sounding = [writer.text(4), writer.video_with_sound()]
        yield Case("video with sound", _packed(sounding), sounding, with_encoders=True)


def holders(lengths: list[int], mesh: Mesh, freedom: Freedom) -> Tensor:
    """[tokens]: the SP rank of each, in a packed row of such documents that share nothing."""
    documents = find_documents((1, sum(lengths)), cu_seq_lens_q=torch.tensor([0, *accumulate(lengths)]))
    layout = Layout.cut(documents, mesh, torch.device("cpu"), None, freedom)
    return layout.counts.holders(layout.places(torch.arange(sum(lengths))))


def _with_a_lone_token(patch: Patch) -> list[int] | None:
    """Lengths of documents, of which one has a token whose neighbours are on other ranks. None on one rank."""
    total = LEAST_SHARD * patch.mesh.sp_size
    for second, third in product(range(LEAST_SHARD - 1, 1, -1), range(LEAST_SHARD)):
        lengths = [size for size in (total - second - third, second, third) if size > 0]
        for ranks in holders(lengths, patch.mesh, patch.freedom).split(lengths):
            if len(ranks) > 1 and (ranks.unique_consecutive(return_counts=True)[1] == 1).any():
                return lengths
    return None


def _forks(writer: Writer, length: int) -> list[Inputs]:
    """An early fork, whose branches reach other shards than its parent's, and a fork within that branch."""
    early, late = SHORTEST_PREFIX + 1, max(length - 5, SHORTEST_PREFIX + 2)
    first = writer.text(length, prompt=2)
    second = writer.forked(first, early, length - 1)
    # A copy, which has the same targets up to the first fork, and others after it.
    copy = second | {"labels": writer.forked(second, early, length - 1)["labels"]}
    return [first, second, writer.forked(second, late, length), copy, writer.forked(first, late, late)]


def _media_cases(writer: Writer, kind: int, patch: Patch) -> Iterator[Case]:
    name, documents = MEDIA_NAMES[kind], _with_a_cut_medium(writer, kind, patch)
    # Where a medium's tokens attend to each other, each scheme has its own way of bringing them together.
    has_blocks = not patch.family.multimodal_positions and not documents[0].keys().isdisjoint(TOKEN_TYPES)
    yield Case(name, _packed(documents), documents, in_each_scheme=has_blocks, with_encoders=True)
    # Two documents that part after their medium, and one that has the first's ids and another medium.
    first = writer.around(kind, writer.medium(kind, SMALL), before=SHORTEST_PREFIX)
    length = first["input_ids"].shape[1]
    forks = [first, first | writer.medium(kind, SMALL), writer.forked(first, length - 3, length)]
    yield Case(f"forks with {name}", _packed(forks), forks, with_encoders=True)


def _with_a_cut_medium(writer: Writer, kind: int, patch: Patch) -> list[Inputs]:
    """A small medium, text, and a large one after as much text as puts its placeholders on several ranks."""
    # Stock Qwen3-Omni encodes a sound of under a second differently beside a longer one, and the reference's
    # load-balancing loss needs both in one batch. The forks have such short sounds.
    small = writer.medium(kind, LARGE - 2 if kind == AUDIO else SMALL)
    others, medium = [writer.around(kind, small), writer.text(4)], writer.medium(kind, LARGE)
    lengths = [one["input_ids"].shape[1] for one in others]
    places = writer.tokens_of(kind, medium)[1].nonzero()[:, 0]
    for before in range(2, 2 * (sum(lengths) + len(places))):
        last = writer.around(kind, medium, before)
        ranks = holders([*lengths, last["input_ids"].shape[1]], patch.mesh, patch.freedom)
        if patch.mesh.sp_size == 1 or len(ranks[sum(lengths) + before + places].unique()) > 1:
            break
    return [*others, last]


def _packed(documents: Sequence[Inputs]) -> Inputs:
    ids = [document["input_ids"] for document in documents]
    batch = {name: torch.cat(values, 1) for name, values in _per_token(documents).items()}
    return batch | _pixels(documents) | {"position_ids": torch.cat([torch.arange(one.shape[1]) for one in ids])[None]}


def right_padded(documents: Sequence[Inputs]) -> Inputs:
    """A row for each document."""
    columns = _per_token(documents)
    columns["attention_mask"] = [torch.ones_like(ids) for ids in columns["input_ids"]]
    return _pixels(documents) | {
        name: pad_sequence([one[0] for one in values], True, NO_LABEL if name == "labels" else 0)
        for name, values in columns.items()
    }


def _padded(documents: Sequence[Inputs]) -> Inputs:
    """The second row is padded on the left, and one more is all padding."""
    batch = right_padded([*documents, {name: values[:, :0] for name, values in documents[0].items()}])
    shift = int((batch["attention_mask"][1] == 0).sum())
    for values in batch.values():
        values[1] = values[1].roll(shift)
    return batch


def _per_token(documents: Sequence[Inputs]) -> dict[str, list[Any]]:
    names = [name for name in PER_TOKEN if any(name in document for document in documents)]
    return {name: [one.get(name, torch.zeros_like(one["input_ids"])) for one in documents] for name in names}


def _pixels(documents: Sequence[Inputs]) -> Inputs:
    return join_media({name: one for name, one in document.items() if name not in PER_TOKEN} for document in documents)
