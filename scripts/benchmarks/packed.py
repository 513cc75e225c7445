"""A Llama step on documents packed into one row, at sp=1. Stock keeps them apart with a dense mask."""

from types import SimpleNamespace

from benchmarks import llama
from benchmarks.agreement import OURS
from benchmarks.llama import STOCK
from benchmarks.report import Report
from benchmarks.steps import Contender
from benchmarks.timing import Spread


def run(settings: SimpleNamespace, report: Report) -> None:
    stock = llama.make_model(settings)
    batch = llama.make_batch(settings.vocabulary, settings.tokens, settings.documents)
    contenders = {OURS: llama.ours(stock), STOCK: Contender(stock)}
    expected = llama.each_document_alone(stock, batch, settings.documents)
    turns = llama.time_lone_steps(report, "The packed row", contenders, batch, expected, settings.rounds)
    ratio = Spread.of(turns[STOCK] / turns[OURS]) if STOCK in turns else None
    report.target("stock's time over seqshard's", ratio, "at least", 2)
