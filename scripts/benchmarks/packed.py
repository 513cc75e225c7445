"""A Llama step on documents packed into one row, at sp=1. Stock keeps them apart with a dense mask."""

from functools import partial
from types import SimpleNamespace

from benchmarks import llama
from benchmarks.agreement import OURS, admit
from benchmarks.llama import STOCK
from benchmarks.report import Report, Rows
from benchmarks.steps import LIMITS, Contender
from benchmarks.timing import Spread, milliseconds, take_turns


def run(settings: SimpleNamespace, report: Report) -> None:
    stock = llama.make_model(settings)
    batch = llama.make_batch(settings.vocabulary, settings.tokens, settings.documents)
    contenders = {OURS: llama.ours(stock), STOCK: Contender(stock)}
    steps = {name: partial(contender.outcome, batch) for name, contender in contenders.items()}
    errors = admit(report, steps, llama.each_document_alone(stock, batch, settings.documents), LIMITS)
    turns = take_turns({name: partial(contenders[name].step, batch) for name in errors}, settings.rounds)
    rows: Rows = {
        name: {
            "time / seqshard's": Spread.of(times / turns[OURS]),
            **milliseconds(times),
            "worst gradient": errors[name],
        }
        for name, times in turns.items()
    }
    report.comparison("The packed row", rows)
    report.target("stock's time over seqshard's", rows.get(STOCK, {}).get("time / seqshard's"), "at least", 2)
