"""The memory of a Llama step with activation checkpointing: for each token, by length, and on a very long row."""

import time
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.harness import llama, machine, ranks
from benchmarks.harness.agreement import OURS, compare
from benchmarks.harness.contender import LIMITS, STAGES, Contender
from benchmarks.harness.counters import MIB, stages_of
from benchmarks.harness.llama import DEEPSPEED_TILED, OURS_TILED, STOCK
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, step_seconds, take_turns

STEEPEST = "steepest stage"

GIB = 2**30
CHECKED_TOKENS = 1024


def run_memory(settings: SimpleNamespace, report: Report) -> None:
    """A rank's peak memory for each added token, with checkpointing on for all.

    At a length that a CPU can run, the peak may lie in a stage whose memory hardly grows, such as the embedding's
    backward. So each stage of the step is measured. The steepest holds the peak of any long row, and sets the verdict.
    """
    stock = llama.make_model(settings, tied=True, checkpointed=True)
    contenders = llama.warm_up(report, llama.build(report, llama.makers(stock, settings)), settings)
    short, long = sorted(set(settings.lengths))
    before = stage_peaks(report, contenders, settings.vocabulary, short)
    after = stage_peaks(report, {name: contenders[name] for name in before}, settings.vocabulary, long)

    rows, added = {}, 1024 * (long - short)
    for name, peaks in after.items():
        growth = {stage: (high - low) / added for stage, low, high in zip(STAGES, before[name], peaks, strict=True)}
        rows[name] = growth | {"full step": (max(peaks) - max(before[name])) / added, STEEPEST: max(growth.values())}

    def ratio(name: str, other: str) -> float | None:
        is_known = name in rows and other in rows and rows[other][STEEPEST] > 0
        return rows[name][STEEPEST] / rows[other][STEEPEST] if is_known else None

    report.comparison(
        "KiB for each added token", {name: row | {"over stock's": ratio(name, STOCK)} for name, row in rows.items()}
    )
    for name in (OURS, OURS_TILED):
        report.target(f"{name}: the memory for a token over stock's", ratio(name, STOCK), "at most", 0.1)
    report.target(f"{OURS_TILED}: the same over DeepSpeed's with tiles", ratio(OURS_TILED, DEEPSPEED_TILED), "under", 1)


def run_lengths(settings: SimpleNamespace, report: Report) -> None:
    """Time and peak memory of a Llama step on one document of each length, with checkpointing on for all."""
    stock = llama.make_model(settings, checkpointed=True)
    kept = {f"{OURS}, attention kept": partial(llama.ours, stock, keep_attention=True)}
    contenders = llama.build(report, llama.makers(stock, settings) | kept)
    # A GPU's libraries choose and compile their kernels by size.
    contenders = llama.warm_up(report, contenders, settings, min(settings.lengths) if ranks.ON_GPU else None)
    for tokens in sorted(set(settings.lengths)):
        if not (rows := measure_length(report, contenders, settings, tokens)):
            break
        report.comparison(f"{tokens} tokens", rows)
        if STOCK not in rows:
            report.note(f"At {tokens:,} tokens the gradients are compared with those of {next(iter(rows))}.")
        contenders = {name: contenders[name] for name in rows}
    report.note("Memory is the peak of the rank that has most, beyond the weights and their gradients.")


def run_longest(settings: SimpleNamespace, report: Report) -> None:
    """Forward and backward on one very long row, with checkpointing, tiles and offloading. There is no optimizer."""
    stock, share = llama.make_model(settings, checkpointed=True), offloaded_share(settings)
    report.note(
        f"{share * settings.layers:.3g} of {settings.layers} layers are offloaded, "
        f"and the host has {machine.free_host_bytes() / GIB:.0f} GiB free."
    )
    memory_options = {"tile_tokens": settings.tile_tokens, "offload_activations": share}
    memory_options["keep_attention"] = settings.keep_attention
    error = check_on_a_short_row(report, stock, settings, memory_options)
    ranks.release_memory()

    ours, losses = llama.ours(stock, **memory_options), []
    batch = llama.make_batch(settings.vocabulary, settings.tokens, settings.documents)
    announce_layers(ours.model, report)
    started = time.perf_counter()
    forward, backward = stages_of(lambda mark: losses.append(ours.step(batch, after_forward=mark)))
    ranks.synchronize()
    took = max(ranks.gather(time.perf_counter() - started))

    norms = torch.stack([torch.linalg.vector_norm(weight.grad, dtype=torch.float32) for weight in stock.parameters()])
    if not all(ranks.gather(bool(losses[0].isfinite() and norms.isfinite().all() and norms.all()))):
        report.fail("The loss or a gradient is not finite, or a gradient is zero.")
    weights = sum(weight.nbytes for weight in stock.parameters())
    row = {"tokens": settings.tokens, "documents": settings.documents, "offloaded share": share, "seconds": took}
    row["device GiB in forward"] = max(ranks.gather(weights + forward.peak)) / GIB
    row["device GiB in backward"] = max(ranks.gather(weights + backward.peak)) / GIB
    row["host GiB"] = sum(ranks.gather(machine.host_peak_bytes())) / GIB
    report.table("One step", {OURS: row | {"loss": losses[0].item(), "worst gradient, short row": error}})
    report.note(
        "The device's peaks include the weights and gradients, and the host's is the ranks' resident memory. "
        "The time includes allocating the host's memory, which a second step would not."
    )
    if ranks.ON_GPU:
        report.target("the number of tokens (the target is an H100's)", settings.tokens, "over", 500_000)


def stage_peaks(report: Report, contenders: dict[str, Contender], vocabulary: int, tokens: int) -> dict[str, list[int]]:
    """Each on the rank that has most. Stock comes first, and is the reference."""
    batch, peaks = llama.make_batch(vocabulary, tokens), {}
    for name, stages, error in llama.measure_each(report, contenders, batch, Contender.staged_outcome):
        peaks[name] = [max(ranks.gather(stage.peak)) for stage in stages]
        report.progress(f"{name}, {tokens:,} tokens: {max(peaks[name]) >> 20:,} MiB, worst gradient {error:.1e}")
    return peaks


def measure_length(report: Report, contenders: dict[str, Contender], settings: SimpleNamespace, tokens: int) -> Rows:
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


def offloaded_share(settings: SimpleNamespace) -> float:
    """As many layers as the host has room for, but not the last, whose input would come back at once."""
    if settings.offload is not None:
        return settings.offload
    room = settings.host_gib * GIB if settings.host_gib else 0.9 * min(ranks.gather(machine.free_host_bytes()))
    attention = 2 * (settings.heads + settings.kv_heads) * settings.head_size if settings.keep_attention else 0
    layer_bytes = settings.tokens * (settings.hidden + attention) * ranks.DTYPE.itemsize
    return min(int(room // layer_bytes), settings.layers - 1) / settings.layers


def announce_layers(model: Any, report: Report) -> None:
    """Every eighth, since a step may take many minutes."""
    seen = set()

    def say(text: str) -> None:
        ranks.synchronize()
        device = f"device {torch.cuda.max_memory_allocated() / GIB:.1f} GiB, " if ranks.ON_GPU else ""
        report.progress(f"{text}; peaks: {device}host {machine.host_peak_bytes() / GIB:.1f} GiB")

    def after_forward(layer: Any, inputs: Any, output: torch.Tensor) -> None:
        if (number := [*model.model.layers].index(layer) + 1) not in seen:
            seen.add(number)
            say(f"forward has left layer {number}")
            output.register_hook(lambda _: say(f"backward has reached layer {number}"))

    for layer in model.model.layers[6::8]:
        layer.register_forward_hook(after_forward)


def check_on_a_short_row(
    report: Report, stock: Any, settings: SimpleNamespace, memory_options: dict[str, Any]
) -> float:
    """With tiles small enough that it has several."""
    tokens = min(CHECKED_TOKENS, settings.tokens)
    batch = llama.make_batch(settings.vocabulary, tokens)
    expected = Contender(stock).outcome(batch)
    memory_options = memory_options | {"tile_tokens": max(tokens // 4 // ranks.SIZE, 1)}
    actual = llama.ours(stock, **memory_options).outcome(batch)
    error = compare(report, OURS, actual, expected, LIMITS)
    report.progress(f"on {tokens:,} tokens, the worst gradient is within {error:.1e} of stock's")
    return error
