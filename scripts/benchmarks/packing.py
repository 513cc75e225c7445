"""How full the packed rows are, and how even the replicas' attention work, beside TRL's `pack_dataset`."""

from collections.abc import Sized
from functools import partial
from types import SimpleNamespace

import datasets
import numpy as np
import pyarrow as pa

from benchmarks.agreement import attempt
from benchmarks.report import Report, Rows
from seqshard.data.document import Document
from seqshard.data.packing import Steps, pack, shuffled_steps
from seqshard.data.stream import Window, stream_rows
from seqshard.recipe.schema import DataSection

# A row's length, and the share, median and spread of each log-normal kind of sample. Longer ones are truncated.
MIXES: dict[str, tuple[int, list[tuple[float, int, float]]]] = {
    "chat": (4096, [(1, 400, 0.9)]),
    "reasoning": (16_384, [(0.5, 600, 0.8), (0.5, 4000, 0.7)]),
    "long context": (131_072, [(0.9, 700, 1.0), (0.1, 20_000, 0.9)]),
}
MESHES = [Steps(8, 8), Steps(32, 8), Steps(32, 8, 4), Steps(64, 64)]


def lengths_of(mix: str, count: int) -> np.ndarray:
    max_length, kinds = MIXES[mix]
    random = np.random.default_rng(0)
    lengths = [random.lognormal(np.log(median), spread, int(share * count)) for share, median, spread in kinds]
    return random.permutation(np.concatenate(lengths)).astype(np.int64).clip(2, max_length)


def imbalance(costs: np.ndarray, steps: Steps) -> float | None:
    """The attention work of each forward's busiest replica, over that of its average one. None with too few rows."""
    size = steps.replicas * steps.batch_size
    loads = costs[: len(costs) // size * size].reshape(-1, steps.replicas, steps.batch_size).sum(2)
    return float(loads.max(1).sum() / loads.mean(1).sum()) if len(loads) else None


def streamed(lengths: np.ndarray, max_length: int, steps: Steps) -> list[list[int]]:
    ids, trained = np.zeros(max_length, np.int32), np.ones(max_length, bool)
    documents = (Document(ids[:length], trained[:length]) for length in lengths)
    window = Window(DataSection.model_fields["buffer_tokens"].default, max_length, packing=True)
    return [list(map(len, row)) for row in stream_rows(documents, window, steps, np.random.default_rng(0))]


def packed_by_trl(lengths: np.ndarray, max_length: int) -> list[list[int]]:
    from trl import pack_dataset

    ids = pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), np.zeros(lengths.sum(), np.int8))
    rows = datasets.Dataset(pa.table({"input_ids": ids}), fingerprint="lengths")
    return list(pack_dataset(rows, max_length)["seq_lengths"])


def squares(rows: list[list[int]]) -> np.ndarray:
    return np.array([sum(length**2 for length in row) for row in rows])


def run(settings: SimpleNamespace, report: Report) -> None:
    datasets.disable_progress_bars()
    fills: Rows = {}
    balances: Rows = {}
    for mix, (max_length, _) in MIXES.items():
        lengths = lengths_of(mix, settings.samples)
        cached, theirs = pack(lengths, max_length), attempt(report, "TRL", partial(packed_by_trl, lengths, max_length))
        streams = [streamed(lengths, max_length, steps) for steps in MESHES]
        tokens = int(lengths.sum())
        if {int(cached.lengths.sum()), *(sum(map(sum, rows)) for rows in (*streams, theirs) if rows)} != {tokens}:
            report.fail(f"In {mix}, the rows of one packing do not hold the samples' {tokens:,} tokens.")
        packings: dict[str, Sized] = {"cached": cached, "streamed": max(streams, key=len)}
        if theirs:
            packings["TRL"] = theirs
        fills[f"{mix}, rows of {max_length:,}"] = {
            name: f"{tokens / max_length / len(rows):.2%}" for name, rows in packings.items()
        }
        for steps, stream in zip(MESHES, streams, strict=True):
            order = shuffled_steps(cached, np.arange(len(cached)), steps, np.random.default_rng(0))
            costs = {"cached": squares([lengths[row].tolist() for row in order]), "streamed": squares(stream)}
            if theirs:
                costs["TRL"] = np.random.default_rng(0).permutation(squares(theirs))
            mesh = f"{steps.replicas} × {steps.batch_size} × {steps.rows // steps.replicas // steps.batch_size}"
            balances[f"{mix}, {mesh}"] = {name: imbalance(order, steps) for name, order in costs.items()}
    report.table("Fill", fills)
    report.table("Busiest replica over the mean, at replicas × batch × accumulation", balances)
