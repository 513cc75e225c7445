"""Forward and backward on one very long row, with checkpointing, tiles and offloading. There is no optimizer."""

import time
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks import llama, machine, ranks
from benchmarks.agreement import OURS, compare
from benchmarks.allocation import stages_of
from benchmarks.report import Report
from benchmarks.steps import LIMITS, Contender

GIB = 2**30
CHECKED_TOKENS = 1024


def offloaded_share(settings: SimpleNamespace) -> float:
    """As many layers as the host has room for, but not the last, whose input would come back at once."""
    if settings.offload is not None:
        return settings.offload
    room = settings.host_gib * GIB if settings.host_gib else 0.9 * min(ranks.gather(machine.free_host_bytes()))
    attention = 2 * (settings.heads + settings.key_heads) * settings.head_size if settings.keep_attention else 0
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


def run(settings: SimpleNamespace, report: Report) -> None:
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
