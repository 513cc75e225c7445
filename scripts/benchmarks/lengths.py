"""Time and peak memory of a Llama step on one document of each length, with checkpointing on for all."""

from functools import partial
from types import SimpleNamespace

from benchmarks import llama, ranks
from benchmarks.agreement import OURS
from benchmarks.allocation import MIB
from benchmarks.llama import STOCK
from benchmarks.report import Report, Rows
from benchmarks.steps import Contender
from benchmarks.timing import Spread, step_seconds, take_turns


def measure(report: Report, contenders: dict[str, Contender], settings: SimpleNamespace, tokens: int) -> Rows:
    """Of those that fit. Where stock does not, the first that does is the reference."""
    batch = llama.make_batch(settings.vocabulary, tokens)
    rows: Rows = {
        name: {"MiB": max(ranks.gather(peak)) / MIB, "worst gradient": error}
        for name, peak, error in llama.measure_each(report, contenders, batch, Contender.peak_outcome)
    }
    if not rows:
        return rows
    turns = take_turns({name: partial(contenders[name].step, batch) for name in rows}, settings.rounds)
    times = {name: step_seconds(turns[name], contenders[name].sharded) for name in rows}
    for name, row in rows.items():
        row["ms"] = Spread.of(1e3 * times[name])
        if OURS in rows:
            row["time / seqshard's"] = Spread.of(times[name] / times[OURS])
            row["memory / seqshard's"] = row["MiB"] / rows[OURS]["MiB"]
    return rows


def run(settings: SimpleNamespace, report: Report) -> None:
    stock = llama.make_model(settings, checkpointed=True)
    kept = {f"{OURS}, attention kept": partial(llama.ours, stock, keep_attention=True)}
    contenders = llama.build(report, llama.makers(stock, settings) | kept)
    # A GPU's libraries choose and compile their kernels by size.
    contenders = llama.warm_up(report, contenders, settings, min(settings.lengths) if ranks.ON_GPU else None)
    for tokens in sorted(set(settings.lengths)):
        if not (rows := measure(report, contenders, settings, tokens)):
            break
        report.comparison(f"{tokens} tokens", rows)
        if STOCK not in rows:
            report.note(f"At {tokens:,} tokens the gradients are compared with those of {next(iter(rows))}.")
        contenders = {name: contenders[name] for name in rows}
    report.note("Memory is the peak of the rank that has most, beyond the weights and their gradients.")
