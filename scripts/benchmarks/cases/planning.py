"""A rank's work on the host before its first layer runs. It talks to no other rank, so those need not exist."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.harness import llama, ranks
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, take_turns
from seqshard import parallelize
from seqshard.mixers.attention.exchange_plan import ExchangePlan
from seqshard.mixers.attention.kernels import _plan_tree, plan_calls
from seqshard.mixers.attention.options import Scoring
from seqshard.parallel.layout import Layout
from seqshard.parallel.sync import BatchSync
from seqshard.patches.batch import cut_shard
from seqshard.plan.meta_model import lone_mesh

# The weights' sizes play no part.
MODEL = SimpleNamespace(layers=1, hidden=8, heads=1, kv_heads=1, head_size=8, mlp=8, vocabulary=1024)
RANKS_PER_NODE = 8


def make_batch(lengths: list[int]) -> dict[str, Any]:
    """As a recipe's collator gives it."""
    ids = torch.randint(MODEL.vocabulary, (1, sum(lengths)))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    return {"input_ids": ids, "labels": ids.clone(), "position_ids": positions}


def shard(model: Any, mesh: Any, batch: dict[str, Any]) -> Layout:
    return cut_shard(model.model, batch, BatchSync(mesh, all_replicas=True)).layout


def plan_attention(layout: Layout, settings: SimpleNamespace) -> None:
    """For a model with full and sliding layers, on the GPU whose kernels take most planning."""
    layout = replace(layout, mesh=replace(layout.mesh, device=torch.device("cuda")))
    for window, kernel in ((None, "cudnn"), (4096, "flash")):
        calls = filter(None, ExchangePlan(layout, settings.heads, settings.kv_heads, window).calls)
        # As in `attend`, calls of one shape share their plan.
        shapes = {(id(call.spans), call.repeats * len(call.heads) * 128): call.spans for call in calls}
        for (_, width), spans in shapes.items():
            (_plan_tree if spans.branches else plan_calls)(kernel, spans, Scoring(1.0, window), width)


def run(settings: SimpleNamespace, report: Report) -> None:
    tokens, short = settings.tokens, min(256, settings.tokens // 4)
    nodes = tuple(rank // RANKS_PER_NODE for rank in range(settings.sp))
    mesh = replace(lone_mesh(settings.sp, settings.sp - 1), sp_nodes=nodes)
    model = parallelize(llama.make_model(MODEL).cpu(), mesh)
    batches = {
        "one document": [tokens],
        f"documents of {short} tokens": [short] * (tokens // short),
        "half of each": [tokens // 2] + [short] * (tokens // 2 // short),
        f"unequal documents of up to {2 * short} tokens": llama.drawn_lengths(tokens, 2 * short, seed=1),
        "unequal documents of up to four shards": llama.drawn_lengths(tokens, -(-4 * tokens // settings.sp), seed=1),
    }
    rows: Rows = {}
    # Each round plans on the layout that it has cut, since one that has served before has cached some of the work.
    layouts: list[Layout] = []
    for name, lengths in batches.items():
        cut = partial(shard, model, mesh, make_batch(lengths))
        work = {
            "checking and sharding": lambda cut=cut: layouts.append(cut()),
            "attention": lambda: plan_attention(layouts.pop(), settings),
        }
        times = {part: turns[:, ranks.RANK] for part, turns in take_turns(work, settings.rounds).items()}
        rows[name] = {part: Spread.of(1e3 * one) for part, one in (times | {"both": sum(times.values())}).items()}
    report.table("Milliseconds on one core", rows)
    report.target("the slowest batch's time, in ms,", max(row["both"].median for row in rows.values()), "under", 200)
