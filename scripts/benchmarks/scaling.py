"""A Llama step on a packed row, and on one with ten times the tokens in ten times the documents."""

from functools import partial
from types import SimpleNamespace

from benchmarks import llama, ranks
from benchmarks.agreement import OURS, compare
from benchmarks.allocation import MIB
from benchmarks.report import Report, Rows
from benchmarks.steps import LIMITS
from benchmarks.timing import Spread, milliseconds, step_seconds, take_turns

FACTOR, ALLOWED = 10, 11


def run(settings: SimpleNamespace, report: Report) -> None:
    stock = llama.make_model(settings)
    ours, work = llama.ours(stock), {}
    rows: Rows = {}
    for factor in (1, FACTOR):
        tokens, documents = factor * settings.tokens, factor * settings.documents
        batch, name = llama.make_batch(settings.vocabulary, tokens, documents), f"{tokens:,} tokens in {documents}"
        saved = ours.saved_bytes(batch)
        outcome, peak = ours.peak_outcome(batch)
        error = compare(report, OURS, outcome, llama.each_document_alone(stock, batch, documents), LIMITS)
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
