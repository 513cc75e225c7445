"""The time of a Llama step: on one document, on a packed row, and as the row grows."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.harness import llama, ranks
from benchmarks.harness.agreement import OURS, admit, compare
from benchmarks.harness.contender import LIMITS, Batch, Contender, average_
from benchmarks.harness.counters import MIB, count_pairs, stages_of
from benchmarks.harness.llama import STOCK
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, milliseconds, step_seconds, take_turns

AVERAGING = "averaging"

FACTOR, ALLOWED = 10, 11


def run_step(settings: SimpleNamespace, report: Report) -> None:
    """A Llama step on one document, against a perfect split: the stock model's time or bytes, over the ranks."""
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


def run_packed(settings: SimpleNamespace, report: Report) -> None:
    """A Llama step on documents packed into one row, at sp=1. Stock keeps them apart with a dense mask."""
    stock = llama.make_model(settings)
    batch = llama.make_batch(settings.vocabulary, settings.tokens, settings.documents)
    contenders = {OURS: llama.ours(stock), STOCK: Contender(stock)}
    expected = llama.each_document_alone(stock, batch, llama.equal_lengths(settings.tokens, settings.documents))
    turns = llama.time_lone_steps(report, "The packed row", contenders, batch, expected, settings.rounds)
    ratio = Spread.of(turns[STOCK] / turns[OURS]) if STOCK in turns else None
    report.target("stock's time over seqshard's", ratio, "at least", 2)


def run_scaling(settings: SimpleNamespace, report: Report) -> None:
    """A Llama step on a packed row, and on one with ten times the tokens in ten times the documents."""
    stock = llama.make_model(settings)
    ours, work = llama.ours(stock), {}
    rows: Rows = {}
    for factor in (1, FACTOR):
        tokens, documents = factor * settings.tokens, factor * settings.documents
        batch, name = llama.make_batch(settings.vocabulary, tokens, documents), f"{tokens:,} tokens in {documents}"
        saved = ours.saved_bytes(batch)
        outcome, peak = ours.peak_outcome(batch)
        expected = llama.each_document_alone(stock, batch, llama.equal_lengths(tokens, documents))
        error = compare(report, OURS, outcome, expected, LIMITS)
        rows[name] = {"saved MiB": saved / MIB, "peak MiB": max(ranks.gather(peak)) / MIB, "worst gradient": error}
        work[name] = partial(ours.step, batch)
        report.progress(f"{name}: worst gradient {error:.1e}")

    short, long = (step_seconds(times, sharded=True) for times in take_turns(work, settings.rounds).values())
    first, second = rows.values()
    first |= milliseconds(short)
    second |= milliseconds(long)
    report.table("Documents", rows)
    report.target("the longer row's time over the shorter's", Spread.of(long / short), "at most", ALLOWED)
    for column, kind in (("saved MiB", "saved activations"), ("peak MiB", "peak memory")):
        report.target(f"the same for {kind}", second[column] / first[column], "at most", ALLOWED)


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
