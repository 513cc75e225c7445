"""A rank's work on the host before its first layer runs. It talks to no other rank, so those need not exist."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.harness import llama, ranks
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, take_turns
from seqshard import parallelize
from seqshard.mixers.attention.exchange_plan import ExchangePlan
from seqshard.mixers.attention.kernels import plan_calls
from seqshard.mixers.attention.options import Scoring
from seqshard.parallel.layout import Layout
from seqshard.parallel.sync import BatchSync
from seqshard.patches.batch import cut_shard
from seqshard.plan.meta_model import lone_mesh

# The weights' sizes play no part.
MODEL = SimpleNamespace(layers=1, hidden=8, heads=1, kv_heads=1, head_size=8, mlp=8, vocabulary=1024)


def make_batch(lengths: list[int]) -> dict[str, Any]:
    """As a recipe's collator gives it."""
    ids = torch.randint(MODEL.vocabulary, (1, sum(lengths)))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {"input_ids": ids, "labels": ids.clone(), "position_ids": positions}


def shard(model: Any, mesh: Any, batch: dict[str, Any]) -> Layout:
    return cut_shard(model.model, batch, BatchSync(mesh, all_replicas=True)).layout


def plan_attention(layout: Layout, settings: SimpleNamespace) -> None:
    """For a model with full and sliding layers, on the GPU whose kernels take most planning."""
    for window, kernel in ((None, "cudnn"), (4096, "flash")):
        plan = ExchangePlan(layout, settings.heads, settings.kv_heads, window)
        for piece, spans in zip(plan.pieces, plan.spans, strict=True):
            plan_calls(kernel, spans, Scoring(1.0, window), len(piece.queries.heads) * 128)


def run(settings: SimpleNamespace, report: Report) -> None:
    tokens, short = settings.tokens, min(256, settings.tokens // 4)
    mesh = lone_mesh(settings.sp, settings.sp - 1)
    model = parallelize(llama.make_model(MODEL).cpu(), mesh)
    batches = {
        "one document": [tokens],
        f"documents of {short} tokens": [short] * (tokens // short),
        "half of each": [tokens // 2] + [short] * (tokens // 2 // short),
    }
    rows: Rows = {}
    for name, lengths in batches.items():
        cut = partial(shard, model, mesh, make_batch(lengths))
        work = {"checking and sharding": cut, "attention": partial(plan_attention, cut(), settings)}
        times = {part: turns[:, ranks.RANK] for part, turns in take_turns(work, settings.rounds).items()}
        rows[name] = {part: Spread.of(1e3 * one) for part, one in (times | {"both": sum(times.values())}).items()}
    report.table("Milliseconds on one core", rows)
    report.target("the slowest batch's time, in ms,", max(row["both"].median for row in rows.values()), "under", 200)
