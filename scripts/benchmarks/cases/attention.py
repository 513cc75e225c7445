"""Each attention kernel that this machine has, forward and backward, beside the default choice and stock sdpa."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import get_args

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness import ranks
from benchmarks.harness.agreement import OURS, Limits, Outcome, attempt, compare
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, milliseconds, seconds, take_turns
from seqshard.mixers.attention.kernels import Workload, attend, obstacle
from seqshard.mixers.attention.options import KernelName, Scoring
from seqshard.parallel.layout import Spans

LIMITS = Limits(1e-2, 2e-2) if ranks.ON_GPU else Limits(1e-5, 5e-5)
SDPA = "sdpa on each document"
# Beyond this many tokens in a document, a GPU would spend the benchmark's time in the slow kernels.
SLOW_KERNELS = {"blockwise": 16384, "efficient": 65536}


def sdpa(spans: Spans, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The queries that another rank has are zeros here, so with past keys it does more work than the others."""
    lengths = [spans.past_keys + spans.lengths[0], *spans.lengths[1:]]
    parts = (states.split(lengths) for states in (F.pad(query, (0, 0, 0, 0, spans.past_keys, 0)), key, value))
    outputs = [
        F.scaled_dot_product_attention(*(one.transpose(0, 1)[None] for one in part), is_causal=True, enable_gqa=True)
        for part in zip(*parts, strict=True)
    ]
    return torch.cat([output[0].transpose(0, 1) for output in outputs])[spans.past_keys :]


def step(attention: Callable[..., Tensor], states: list[Tensor], upstream: Tensor) -> Outcome:
    output = attention(*states)
    return Outcome(output.new_zeros(()), [output.detach(), *torch.autograd.grad(output, states, upstream)])


def batches_of(lengths: list[int]) -> dict[str, Spans]:
    tokens, short = max(lengths), max(min(lengths) // 2, 1)
    listed = {f"{tokens // length} × {length:,} tokens": ([length] * (tokens // length), 0) for length in lengths}
    listed["one long document among short ones"] = ([short] * 2 + [tokens - 4 * short] + [short] * 2, 0)
    listed["the last quarter of one document"] = ([tokens // 4], tokens - tokens // 4)
    return {
        name: Spans.of([one for one in own if one > 0], ranks.DEVICE, past_keys)
        for name, (own, past_keys) in listed.items()
    }


def measure(title: str, spans: Spans, settings: SimpleNamespace, report: Report) -> None:
    torch.manual_seed(0)
    queries, scoring = sum(spans.lengths), Scoring(settings.head_size**-0.5)
    draw = partial(torch.randn, device=ranks.DEVICE, dtype=ranks.DTYPE)
    upstream = draw(queries, settings.heads, settings.head_size)
    key_shape = (spans.past_keys + queries, settings.kv_heads, settings.head_size)
    states = [draw(shape, requires_grad=True) for shape in (upstream.shape, key_shape, key_shape)]

    contenders: dict[str, Callable[..., Tensor]] = {OURS: partial(attend, spans=spans, scoring=scoring)}
    for name in get_args(KernelName)[1:]:
        is_too_slow = spans.longest_keys > SLOW_KERNELS.get(name, spans.longest_keys)
        if not is_too_slow and not obstacle(name, Workload.of(states[0], states[2]), scoring):
            contenders[name] = partial(attend, spans=spans, scoring=replace(scoring, kernel=name))
    contenders[SDPA] = partial(sdpa, spans)
    work = {name: partial(step, attention, states, upstream) for name, attention in contenders.items()}

    # Before the reference, which may share a compiled plan with them.
    first = {name: attempt(report, name, partial(seconds, run)) for name, run in work.items()}
    work = {name: run for name, run in work.items() if first[name] is not None}
    expected = work[SDPA]()
    errors = {name: compare(report, f"{name} on {title}", run(), expected, LIMITS) for name, run in work.items()}
    times = {name: turns[:, 0] for name, turns in take_turns(work, settings.rounds).items()}

    scores = spans.past_keys * spans.lengths[0] + sum(length * (length + 1) // 2 for length in spans.lengths)
    flops = 14 * scores * settings.heads * settings.head_size  # two matmuls forward, and five backward
    rows: Rows = {}
    for name, own in times.items():
        rows[name] = {**milliseconds(own), "time / seqshard's": Spread.of(own / times[OURS])}
        if ranks.ON_GPU:
            rows[name] |= {"TFLOP/s": flops / own.median().item() / 1e12, "first call, ms": 1e3 * (first[name] or 0)}
        rows[name]["worst error"] = errors[name]
    report.comparison(title, rows)


def run(settings: SimpleNamespace, report: Report) -> None:
    report.note("seqshard is the default choice. A kernel compiles for a shape in the first row that gives it one.")
    for title, spans in batches_of(settings.lengths).items():
        measure(title, spans, settings, report)
