"""A Llama step on one document, against a perfect split: the stock model's time or bytes, over the ranks."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks import llama, ranks
from benchmarks.agreement import OURS, admit
from benchmarks.allocation import stages_of
from benchmarks.attention_work import count_pairs
from benchmarks.llama import STOCK
from benchmarks.report import Report
from benchmarks.steps import LIMITS, Batch, Contender, average_
from benchmarks.timing import Spread, milliseconds, step_seconds, take_turns

AVERAGING = "averaging"


def run(settings: SimpleNamespace, report: Report) -> None:
    stock, batch = llama.make_model(settings), llama.make_batch(settings.vocabulary, settings.tokens)
    contenders = llama.build(report, llama.makers(stock, settings))
    steps = {name: partial(contender.outcome, batch) for name, contender in contenders.items()}
    errors = admit(report, steps, steps[STOCK](), LIMITS)
    contenders = {name: contenders[name] for name in errors}

    gradients = [torch.zeros_like(weight) for weight in stock.parameters()]
    work = {name: partial(contender.step, batch) for name, contender in contenders.items()}
    turns = take_turns(work | {AVERAGING: partial(average_, gradients)}, settings.rounds)
    times = {name: step_seconds(turns[name], contender.sharded) for name, contender in contenders.items()}
    perfect = times[STOCK] / ranks.SIZE
    sizes = {name: bytes_of(contender, batch) for name, contender in contenders.items()}
    rows = {}
    for name, contender in contenders.items():
        row: dict[str, Any] = {"time": Spread.of(times[name] / perfect)}
        if ranks.SIZE > 1:
            averaged = Spread.of((times[name] + turns[AVERAGING].amax(1)) / perfect)
            row["with averaging"] = averaged if contender.sharded else None
        row |= {kind: size * ranks.SIZE / sizes[STOCK][kind] for kind, size in sizes[name].items()}
        row |= {"time / seqshard's": Spread.of(times[name] / times[OURS]), **milliseconds(times[name])}
        rows[name] = row | {"worst gradient": errors[name]}
    report.comparison("Over a perfect split", rows)
    if ranks.SIZE > 1:
        report.note(
            "All ranks time the stock model at once. No timed step averages its gradients; `with averaging` adds the "
            "same all-reduce, not overlapped, to each sharded contender."
        )
    report.note(
        "`saved` is what autograd keeps for backward. `held` is all that forward leaves allocated, gradients taken "
        "early included, and `peak` the most in the step. Each is of the rank that has most, without the weights."
    )

    is_uneven = report.job.name == "uneven"
    report.target("time over a perfect split's", rows[OURS]["time"], "at most", 1.0 if is_uneven else 0.9)
    report.target("saved activations over a perfect split's", rows[OURS]["saved"], "at most", 0.85)
    if is_uneven:
        judge_attention(report, contenders, batch)
    else:
        peers = [Spread.of(times[OURS] / times[name]) for name in times if name.startswith("DeepSpeed")]
        report.target("time over that of DeepSpeed at its fastest", max(peers, default=None), "under", 1)


def bytes_of(contender: Contender, batch: Batch) -> dict[str, int]:
    saved = contender.saved_bytes(batch)
    contender.model.zero_grad()
    forward, backward = stages_of(lambda mark: contender.step(batch, after_forward=mark))
    held, peak = (max(ranks.gather(size)) for size in (forward.end, max(forward.peak, backward.peak)))
    return {"saved": saved, "held": held, "peak": peak}


def judge_attention(report: Report, contenders: dict[str, Contender], batch: Batch) -> None:
    pairs = ranks.gather(count_pairs(partial(contenders[OURS].forward, batch)))
    needed = count_pairs(partial(contenders[STOCK].forward, batch))
    if sum(pairs) < needed:
        report.fail(f"The ranks' kernels scored {sum(pairs):,} pairs of {needed:,}, so some work was not counted.")
        return
    shares = [count * ranks.SIZE / sum(pairs) for count in pairs]
    rows = {
        f"rank {rank}": {"pairs × heads": count, "over the mean": share, "share of stock's": count / needed}
        for rank, (count, share) in enumerate(zip(pairs, shares, strict=True))
    }
    report.table("Attention's work in forward", rows)
    report.target("the busiest rank's attention work over the mean", max(shares), "at most", 1.1)
