"""A family's step as the stock model takes it and as seqshard does, whole and split over the ranks."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn.parallel import DistributedDataParallel

import seqshard
from benchmarks import ranks
from benchmarks.agreement import OURS, Limits, compare
from benchmarks.llama import STOCK
from benchmarks.report import Report
from benchmarks.steps import Batch, Contender
from benchmarks.timing import Spread, milliseconds, step_seconds, take_turns

WHOLE = f"{OURS} at sp=1"


def contenders_of(stock: Any, with_whole: bool = True) -> dict[str, Contender]:
    """Each has weights of its own, because DDP puts hooks on them."""
    found = {STOCK: Contender(stock)}
    if with_whole:
        found[WHOLE] = Contender(seqshard.parallelize(copy.deepcopy(stock), seqshard.init_mesh()))
    found[OURS] = Contender(seqshard.parallelize(copy.deepcopy(stock), seqshard.init_mesh(sp=ranks.SIZE)), True)
    return found


def compare_steps(
    report: Report,
    title: str,
    contenders: dict[str, Contender],
    batch: Batch,
    limits: Limits,
    rounds: int,
    sizes: dict[str, Callable[[Contender, Batch], int]],
) -> None:
    """Each of `sizes` gives a column, of the rank that has most over stock's."""
    rows: dict[str, dict[str, Any]] = {name: {} for name in contenders}
    for kind, size_of in sizes.items():
        most = {name: max(ranks.gather(size_of(contender, batch))) for name, contender in contenders.items()}
        for name, row in rows.items():
            row[f"{kind} / stock's"] = most[name] / most[STOCK]
        if WHOLE in rows:
            rows[OURS][f"{kind} / sp=1's"] = most[OURS] / most[WHOLE]

    # The sharded step pays for averaging its gradients; the others have nothing to average.
    averaging = DistributedDataParallel(contenders[OURS].model, gradient_as_bucket_view=True)
    contenders = contenders | {OURS: Contender(averaging, sharded=True)}
    expected = contenders[STOCK].outcome(batch)
    errors = {name: compare(report, name, one.outcome(batch), expected, limits) for name, one in contenders.items()}
    turns = take_turns({name: partial(one.step, batch) for name, one in contenders.items()}, rounds)
    times = {name: step_seconds(turns[name], one.sharded) for name, one in contenders.items()}
    for name, row in rows.items():
        row["stock's time / this"] = Spread.of(times[STOCK] / times[name])
        row["time / seqshard's"] = Spread.of(times[name] / times[OURS])
        row |= milliseconds(times[name]) | {"worst gradient": errors[name]}
    report.table(title, dict(reversed(rows.items())))
