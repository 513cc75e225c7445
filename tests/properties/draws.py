"""Batches and models drawn from a seed. What a batch means is drawn first, and then how a collator writes it."""

import random
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import pairwise
from unittest import mock

import pytest
import torch

from seqshard.mixers.attention import partition, schemes
from seqshard.parallel.ranges import merged
from tests.support.batches import Document
from tests.support.models import VOCABULARY

MARKERS = ("numbered_mask", "seq_idx", "cu_seq_lens_q")


def seeds(usual, exhaustive):
    marks = [()] * usual + [pytest.mark.exhaustive] * (exhaustive - usual)
    return pytest.mark.parametrize("seed", [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks)])


@contextmanager
def naming(**case):
    """A failure shows the seed and what was drawn from it."""
    try:
        yield
    except BaseException as error:
        error.add_note("\n".join(f"{name}: {value!r}" for name, value in case.items()))
        raise


@dataclass
class Replica:
    documents: list = field(repr=False)
    places: list
    """Each document's row and columns."""
    batch: dict

    def spread(self, values, *shape):
        """A tensor for each document -> [batch, length, ...], with 0 at padding."""
        whole = torch.zeros(*self.batch["input_ids"].shape, *shape)
        for place, part in zip(self.places, values, strict=True):
            whole[place] = part
        return whole


def draw_document(rng, longest):
    length = rng.choice([1, 2, *(rng.randint(1, longest) for _ in range(4))])
    ids, labels = (torch.tensor(rng.choices(range(VOCABULARY), k=length)) for _ in range(2))
    prompt, masked = rng.choice([0, 0, rng.randint(0, length)]), rng.choice([0, 0, 0, 0.3, 0.3, 1])
    ignored = torch.tensor([at < prompt or rng.random() < masked for at in range(length)])
    return Document(ids, rng.choice([ids, labels]).masked_fill(ignored, -100))


def draw_replica(rng, longest=24):
    """Up to three rows of up to three documents, with padding before, between and after them, or none."""
    rows = [
        [draw_document(rng, longest) for _ in range(rng.choice([0, 1, 1, 2, 2, 3]))]
        for _ in range(rng.choice([0, 1, 1, 1, 1, 2, 2, 2, 3, 3]))
    ]
    length = max((sum(map(len, row)) for row in rows), default=0) + rng.choice([0, 0, 1, 5])
    places = [(at, span) for at, row in enumerate(rows) for span in _spans(rng, row, length)]
    documents, shape = [document for row in rows for document in row], (len(rows), length)

    def noise():
        """What lies under padding must not count."""
        return torch.tensor(rng.choices(range(VOCABULARY), k=len(rows) * length), dtype=torch.long).view(shape)

    ids, labels, shifted, positions = noise(), noise(), noise(), noise() % 2
    for document, (row, span) in zip(documents, places, strict=True):
        ids[row, span], labels[row, span] = document.ids, document.labels
        shifted[row, span.start : span.stop - 1] = document.labels[1:]
        positions[row, span] = torch.arange(len(document))
    targets = rng.choice(
        [{"labels": labels}] * 2 + [{"shift_labels": shifted}, {"labels": ids, "shift_labels": shifted}]
    )
    batch = {"input_ids": ids, **targets, **_markers(rng, places, positions)}
    if rng.random() < 0.2:
        batch = {name: values.int() for name, values in batch.items()}
    return Replica(documents, places, batch)


def _spans(rng, row, length):
    spare, side, end = length - sum(map(len, row)), rng.choice(["left", "right", "anywhere"]), 0
    for document in row:
        gap = {"left": spare, "right": 0, "anywhere": rng.randint(0, spare)}[side]
        spare, end = spare - gap, end + gap + len(document)
        yield slice(end - len(document), end)


def _markers(rng, places, positions):
    """Position ids show every boundary, if they are given. Otherwise each is shown by at least one of the others."""
    has_positions = rng.random() < 0.4
    kinds = rng.sample(MARKERS, rng.randint(0 if has_positions else 1, 3))
    mask, numbers = torch.zeros_like(positions), {kind: torch.zeros_like(positions) for kind in MARKERS}
    counts, starts = dict.fromkeys(MARKERS, 1), []
    for row, span in places:
        opens_row = not mask[row].any()
        for kind in rng.sample(kinds, rng.randint(0 if has_positions or opens_row else 1, len(kinds))):
            counts[kind] += 1
            if kind == "cu_seq_lens_q":
                starts.append((int(mask.sum()), row * mask.shape[1] + span.start))
        mask[row, span] = 1
        for kind in MARKERS:
            numbers[kind][row, span] = counts[kind]

    markers = {"position_ids": positions} if has_positions else {}
    if "numbered_mask" in kinds:
        markers["attention_mask"] = numbers["numbered_mask"]
    elif not mask.all() or rng.random() < 0.5:
        markers["attention_mask"] = mask.to(rng.choice([torch.long, torch.bool, torch.float]))
    if "seq_idx" in kinds:
        markers["seq_idx"] = numbers["seq_idx"] - 1
    if "cu_seq_lens_q" in kinds:
        counts_padding = rng.randint(0, 1)
        edges = [*starts, (int(mask.sum()), mask.numel())]
        markers["cu_seq_lens_q"] = torch.tensor([0, *(edge[counts_padding] for edge in edges)], dtype=torch.int32)
    return markers


def draw_architecture(rng):
    """Arguments for `tiny`. The heads may be fewer than the ranks, or no multiple of them."""
    model_type = rng.choice(["llama", "mistral", "gemma2", "gpt2", "gpt_oss", "qwen3_5_text"])
    key_heads = rng.choice([1, 1, 2, 3, 5])
    heads = key_heads * rng.choice([1, 1, 2, 3])
    settings = {"model_type": model_type, "num_attention_heads": heads, "hidden_size": 4 * heads * -(-8 // heads)}
    if model_type != "gpt2":
        settings["num_key_value_heads"] = key_heads
    if model_type in ("mistral", "gemma2", "gpt_oss"):
        settings["sliding_window"] = rng.choice([2, 3, rng.randint(4, 30)])
    return settings


def draw_forks(rng):
    """For `branching`. Some documents are copies or beginnings of others, and forks lie close together."""
    forks = [(0, 0, rng.randint(16, 45))]
    for number in range(rng.randint(1, 7)):
        source = rng.randrange(len(forks))
        _, earlier, added = forks[source]
        if number and (earlier + added < 16 or rng.random() < 0.15):
            forks.append((0, rng.choice([0, 0, 3]), rng.randint(1, 30)))
            continue
        places = [rng.randint(16, earlier + added), earlier + added, earlier + rng.randint(-1, 2), 16]
        forks.append((source, min(max(rng.choice(places), 16), earlier + added), rng.choice([0, 1, 2, 5, 9, 20])))
    return forks


@dataclass
class Exchange:
    """How attention's exchange is planned."""

    name: str
    """`parallelize`'s."""
    nodes: tuple
    scheme_seed: int | None
    """If given, each kind of layer gets a drawn scheme in the place of the cheapest."""
    group_queries: int

    def run(self, mesh, step, *arguments, **options):
        """`step(mesh, *arguments, exchange=..., **options)`, on a rank."""
        forced = {} if self.scheme_seed is None else {"auto": self._draw_scheme}
        with mock.patch.dict(schemes.FORCED, forced), mock.patch.object(partition, "GROUP_QUERIES", self.group_queries):
            return step(replace(mesh, sp_nodes=self.nodes), *arguments, exchange=self.name, **options)

    def _draw_scheme(self, layer):
        """Any documents are pooled, among any groups of neighbouring ranks."""
        rng, size = random.Random(self.scheme_seed + (layer.window or 0)), len(layer.shards)
        chance = rng.choice([0, 0.5, 0.5, 1])
        pooled = merged(range(*pair) for pair in pairwise(layer.paths.root_edges) if rng.random() < chance)
        cuts = sorted({0, size, *rng.sample(range(size), rng.randint(0, 2))})
        return partition.Scheme(pooled, tuple(range(*pair) for pair in pairwise(cuts)))


def draw_exchange(rng, sp):
    kind = rng.choice(["auto", "auto", "all_to_all", *["forced"] * 3])
    nodes = tuple(sorted(rng.choices(range(rng.randint(1, 2)), k=sp)))
    seed = rng.randrange(10**6) if kind == "forced" else None
    return Exchange("auto" if kind == "forced" else kind, nodes, seed, rng.choice([1, 10**6]))
