"""What computing a shared prefix once saves, and what looking for one costs. The reference shares nothing."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.cases.planning import MODEL, shard
from benchmarks.harness import llama, ranks
from benchmarks.harness.agreement import OURS, compare
from benchmarks.harness.contender import LIMITS, Batch, Contender, twin
from benchmarks.harness.counters import MIB
from benchmarks.harness.llama import UNSHARED
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, milliseconds, step_seconds, take_turns
from seqshard import parallelize, token_wise
from seqshard.data.document import Document, Fork
from seqshard.data.packing import collate_rows
from seqshard.parallel.sync import BatchSync
from seqshard.patches.batch import count_batch, cut_shard
from seqshard.patches.prefixes import shared_tokens
from seqshard.plan.meta_model import lone_mesh
from seqshard.prefixes import SHORTEST_PREFIX

HOST_ROUNDS = 200


def both_ways(settings: SimpleNamespace) -> dict[str, Contender]:
    stock = llama.make_model(settings, tied=True)
    return {OURS: llama.ours(stock), UNSHARED: llama.ours(stock, share_prefixes=False)}


def step_times(contenders: dict[str, Contender], batch: Batch, rounds: int) -> dict[str, Tensor]:
    turns = take_turns({name: partial(one.step, batch) for name, one in contenders.items()}, rounds)
    return {name: step_seconds(own, sharded=True) for name, own in turns.items()}


def saved_and_computed(contender: Contender, batch: Batch) -> tuple[int, int]:
    """The saved bytes of the rank that has most, and the tokens that all ranks embed."""
    counts: list[int] = []
    count = token_wise(lambda _, inputs: counts.append(inputs[0].numel()))
    with contender.model.get_input_embeddings().register_forward_pre_hook(count):
        saved = contender.saved_bytes(batch)
    return saved, sum(ranks.gather(sum(counts)))


def run_group(settings: SimpleNamespace, report: Report) -> None:
    """Forward and backward of several responses to one prompt, as the rows of an ordinary batch."""
    draw = partial(torch.randint, settings.vocabulary, generator=torch.Generator().manual_seed(0))
    prompts = draw((1, settings.prompt_tokens)).expand(settings.samples, -1)
    responses = draw((settings.samples, settings.new_tokens))
    starts = {tuple(row[: length + 1]) for row in responses.tolist() for length in range(settings.new_tokens)}
    distinct = settings.prompt_tokens + len(starts)
    columns = {"input_ids": prompts, "labels": torch.full_like(prompts, -100)}
    batch = {name: torch.cat([start, responses], 1).to(ranks.DEVICE) for name, start in columns.items()}
    rows = compare_ways(settings, report, batch, distinct)
    ours, unshared = rows[OURS], rows[UNSHARED]
    report.target("the speed-up from sharing", unshared["time / seqshard's"], "at least", 5.5)
    report.target("saved activations over those without", ours["saved MiB"] / unshared["saved MiB"], "at most", 0.2)
    report.target("tokens computed over the distinct ones", ours["over the distinct"], "at most", 1.05)


def compare_ways(settings: SimpleNamespace, report: Report, batch: Batch, distinct: int) -> Rows:
    contenders = llama.warm_up(report, both_ways(settings), settings)
    rows: Rows = {}
    outcomes = {}
    for name, contender in contenders.items():
        outcomes[name], peak = contender.peak_outcome(batch)
        saved, computed = saved_and_computed(contender, batch)
        sizes = {"saved MiB": saved / MIB, "peak MiB": max(ranks.gather(peak)) / MIB}
        rows[name] = sizes | {"tokens computed": computed, "over the distinct": computed / distinct}
        report.progress(f"{name}: {computed:,} tokens")
    rows[OURS]["worst gradient"] = compare(report, OURS, outcomes.pop(OURS), outcomes.pop(UNSHARED), LIMITS)

    times = step_times(contenders, batch, settings.rounds)
    for name, own in times.items():
        rows[name] = {"time / seqshard's": Spread.of(own / times[OURS]), **milliseconds(own), **rows[name]}
    report.table(f"Forward and backward of {settings.layers} layers", rows)
    report.note(
        "`saved` is what autograd keeps for backward. `peak` is the most in the step beyond the weights and their "
        "gradients, with the head's and the embedding's scratch memory. Each is of the rank that has most."
    )
    return rows


def make_trace(settings: SimpleNamespace) -> Document:
    """Each round adds `prompt_tokens` to the context, and has `new_tokens` of thinking that later rounds do not see."""
    kept, size = settings.prompt_tokens, settings.prompt_tokens + settings.new_tokens
    ids = np.random.default_rng(0).integers(2, settings.vocabulary, (settings.turns, size), dtype=np.int32)
    ids[:, 0], ids[:, kept] = 0, 1  # so that paths part exactly there
    forks = tuple(Fork(turn * size, turn * kept) for turn in range(1, settings.turns))
    return Document(ids.ravel(), np.tile(np.arange(size) >= kept, settings.turns), forks=forks)


def run_paths(settings: SimpleNamespace, report: Report) -> None:
    """Forward and backward of a chat whose template drops earlier thinking, and of its turns as separate samples."""
    trace = make_trace(settings)
    batch = {name: values.to(ranks.DEVICE) for name, values in collate_rows([[trace]]).items()}
    rows = compare_ways(settings, report, batch, len(trace))
    report.target("tokens computed over the distinct ones", rows[OURS]["over the distinct"], "at most", 1.05)


def run_trace(settings: SimpleNamespace, report: Report) -> None:
    """The host's work for a forward of a long agent trace. It grows with the tokens of all paths in full."""
    mesh, trace = lone_mesh(settings.sp, 0), make_trace(settings)
    model = parallelize(llama.make_model(MODEL).cpu(), mesh)
    batch, sync = collate_rows([[trace]]), partial(BatchSync, mesh, all_replicas=True)

    def read() -> Any:
        counted = count_batch(model, batch, sync())  # held, so that the forward finds its parse
        return counted, cut_shard(model, batch, sync())

    times = take_turns({"collating": partial(collate_rows, [[trace]]), "counting and sharding": read}, settings.rounds)
    report.table("On one core", {name: {"ms": Spread.of(1e3 * own[:, 0])} for name, own in times.items()})
    report.note(
        f"{len(trace):,} distinct tokens are {sum(trace.path_lengths):,} in the batch, whose "
        f"{sum(values.nbytes for values in batch.values()) / MIB:,.0f} MiB go to the device."
    )


def run_unshared(settings: SimpleNamespace, report: Report) -> None:
    """A step on documents with nothing in common.

    Two steps differ by far more than 1% from noise alone. With no tree they differ only in how the batch is read, so
    that is also timed by itself.
    """
    batch = llama.make_batch(settings.vocabulary, settings.tokens, settings.documents)
    contenders, mesh = both_ways(settings), lone_mesh(ranks.SIZE, ranks.RANK)
    outcomes = [contender.outcome(batch) for contender in contenders.values()]
    error = compare(report, OURS, outcomes[0], outcomes[1], LIMITS)
    del outcomes
    reading = {name: partial(shard, one.model, mesh, batch) for name, one in contenders.items()}
    if reading[OURS]().tree is not None:
        report.fail("These documents share a prefix. Raise --vocabulary.")

    times = step_times(contenders, batch, settings.rounds)
    host = {name: own.amax(1) for name, own in take_turns(reading, HOST_ROUNDS).items()}
    extra = 100 * float((host[OURS] - host[UNSHARED]).median() / times[UNSHARED].median())
    rows: Rows = {
        name: {"time / that without sharing": Spread.of(own / times[UNSHARED]), **milliseconds(own)}
        | {"reading the batch, ms": Spread.of(1e3 * host[name])}
        for name, own in times.items()
    }
    rows[OURS]["worst gradient"] = error
    report.table(f"Forward and backward of {settings.layers} layers", rows)
    report.target("the time to look for a tree, in % of a step,", extra, "under", 1)


def run_tree(settings: SimpleNamespace, report: Report) -> None:
    """The host's time to find a large batch's tree. It talks to no other rank, so those need not exist."""
    mesh, count, length = lone_mesh(settings.sp, 0), settings.documents, settings.tokens // settings.documents
    stock = llama.make_model(MODEL).cpu()
    ours, unshared = (parallelize(twin(stock), mesh, share_prefixes=shares) for shares in (True, False))
    # How many documents begin alike, and for how long.
    batches = {
        "nothing to share": (1, 0),
        f"all begin with the same {SHORTEST_PREFIX} tokens": (count, SHORTEST_PREFIX),
        f"groups of {settings.samples} that share seven eighths": (settings.samples, length * 7 // 8),
    }
    rows: Rows = {}
    for name, (group, common) in batches.items():
        ids = torch.randint(MODEL.vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
        ids[:, :common] = ids[torch.arange(count) // group * group, :common]
        columns = {"input_ids": ids, "labels": ids.clone(), "position_ids": torch.arange(length).repeat(count)}
        batch = {column: values.view(1, -1) for column, values in columns.items()}
        layout = shard(ours, mesh, batch)
        work: dict[str, Callable[[], Any]] = {
            "finding the tree": partial(shared_tokens, ours.model, batch, layout.documents),
            "all checking and sharding": partial(shard, ours, mesh, batch),
            "the same without sharing": partial(shard, unshared, mesh, batch),
        }
        rows[name] = {part: Spread.of(1e3 * own[:, 0]) for part, own in take_turns(work, settings.rounds).items()}
        rows[name]["share of tokens saved"] = layout.tree.saved / ids.numel() if layout.tree else 0.0
    report.table("Milliseconds on one core", rows)
    slowest = max(row["finding the tree"].median for row in rows.values())
    report.target("the time to find the slowest batch's tree, in ms,", slowest, "under", 200)
