"""The batches of a check: each as the model is given it, and as the documents that it holds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from seqshard.parallel.arrangement import Freedom
from seqshard.parallel.documents import find_documents
from seqshard.parallel.layout import Layout
from seqshard.parallel.mesh import Mesh
from seqshard.patches.families.multimodal import GridFamily
from seqshard.patches.state import Patch
from seqshard.patches.structure import output_vocabulary
from seqshard.patches.vision.grid import PatchEncoder
from seqshard.prefixes import SHORTEST_PREFIX

NO_LABEL = -100
LEAST_SHARD = 8
Inputs = dict[str, Tensor]
"""A forward's arguments."""
_PER_TOKEN = ("input_ids", "labels", "mm_token_type_ids")


@dataclass(frozen=True)
class Case:
    name: str
    batch: Inputs
    documents: list[Inputs]
    in_each_scheme: bool = False
    """Whether it is also run with attention's exchange forced, in each way that a longer batch may choose."""

    @property
    def tokens(self) -> int:
        return sum(document["input_ids"].numel() for document in self.documents)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Case":
        def moved(inputs: Inputs) -> Inputs:
            return {name: one.to(device, dtype if one.is_floating_point() else None) for name, one in inputs.items()}

        return replace(self, batch=moved(self.batch), documents=list(map(moved, self.documents)))


def cases(config: PreTrainedConfig, length: int, patch: Patch) -> Iterator[Case]:
    """For the shards that a model with this `patch` gets. `length` is the packed row's, and at least 8 a rank."""
    writer, sp, with_images = _Writer(config), patch.mesh.sp_size, isinstance(patch.family, GridFamily)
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
    yield Case("padded", _padded(padded), padded)
    prompted = [writer.text(2 * sp + 2)]
    prompted[0]["labels"][0, 1:][holders([2 * sp + 2], patch.mesh, patch.freedom)[:-1] < sp - 1] = NO_LABEL
    yield Case("shard without targets", _packed(prompted), prompted)
    short = [writer.text(max(sp - 1, 1))]
    yield Case("empty shard", _packed(short), short)
    if with_images:
        # The second image has more than half of the tokens, so it is cut however the shards are chosen.
        pictured = [writer.pictured(2, 3), writer.text(4), writer.pictured(7, 4)]
        yield Case("images", _packed(pictured), pictured)
    longest = max(length - 9, 2 * SHORTEST_PREFIX)
    forks = _forks(writer, min(longest, patch.position_limit or longest))
    yield Case("forks", _packed(forks), forks, in_each_scheme=True)
    if with_images:
        forks = _forks_with_images(writer)
        yield Case("forks with images", _packed(forks), forks)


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


def _forks(writer: "_Writer", length: int) -> list[Inputs]:
    """An early fork, whose branches reach other shards than its parent's, and a fork within that branch."""
    early, late = SHORTEST_PREFIX + 1, max(length - 5, SHORTEST_PREFIX + 2)
    first = writer.text(length, prompt=2)
    second = writer.forked(first, early, length - 1)
    # A copy, which has the same targets up to the first fork, and others after it.
    copy = second | {"labels": writer.forked(second, early, length - 1)["labels"]}
    return [first, second, writer.forked(second, late, length), copy, writer.forked(first, late, late)]


def _forks_with_images(writer: "_Writer") -> list[Inputs]:
    """Two documents that part after their image, and one that has the first's ids and another image."""
    first = writer.pictured(2, 3, before=SHORTEST_PREFIX)
    length, other = first["input_ids"].shape[1], writer.pictured(2, 3)["pixel_values"]
    return [first, first | {"pixel_values": other}, writer.forked(first, length - 3, length)]


class _Writer:
    """Makes the same documents on every rank."""

    def __init__(self, config: PreTrainedConfig) -> None:
        self._config, self._generator = config, torch.Generator().manual_seed(0)
        text = config.get_text_config()
        named = (value for part in (config, text) for key, value in vars(part).items() if "token_i" in key)
        special = {token for value in named for token in (value if isinstance(value, list) else [value])}
        self._plain = torch.tensor([token for token in range(output_vocabulary(config)) if token not in special])

    def text(self, length: int, prompt: int = 0) -> Inputs:
        ids = self._plain[torch.randint(len(self._plain), (1, length), generator=self._generator)]
        return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(length) < prompt, NO_LABEL)}

    def forked(self, source: Inputs, kept: int, length: int) -> Inputs:
        """`length` tokens, of which the first `kept` are those of `source`, with its labels and images."""
        own = self.text(length)
        return source | {
            name: torch.cat([values[:, : min(kept, length)], own.get(name, 0 * own["input_ids"])[:, kept:]], 1)
            for name, values in source.items()
            if name in _PER_TOKEN
        }

    def pictured(self, rows: int, columns: int, before: int = 2) -> Inputs:
        """Text around an image of that many tokens."""
        encoder, places = self._config.vision_config, slice(before, before + rows * columns)
        document, side = self.text(places.stop + 5, prompt=places.stop), encoder.spatial_merge_size
        document["input_ids"][0, places] = self._config.image_token_id
        return document | {
            "mm_token_type_ids": (document["input_ids"] == self._config.image_token_id).long(),
            "pixel_values": torch.randn(
                rows * columns * side**2, *PatchEncoder(self._config).patch_shape, generator=self._generator
            ),
            "image_grid_thw": torch.tensor([[1, rows * side, columns * side]]),
        }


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
    names = [name for name in _PER_TOKEN if any(name in document for document in documents)]
    return {name: [one.get(name, torch.zeros_like(one["input_ids"])) for one in documents] for name in names}


def _pixels(documents: Sequence[Inputs]) -> Inputs:
    names = {name for document in documents for name in document if name not in _PER_TOKEN}
    return {name: torch.cat([document[name] for document in documents if name in document]) for name in names}
