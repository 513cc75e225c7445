"""What attention's exchange sends, and what that costs on a slow link. The ranks have a loopback of their own."""

import statistics
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Gemma3TextConfig

from benchmarks.harness import llama, network, peers, ranks
from benchmarks.harness.agreement import OURS, attempt, compare, errors_of
from benchmarks.harness.contender import LIMITS, Batch, Contender, twin
from benchmarks.harness.counters import MIB, count_flops, pair_flops
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, seconds, take_turns

ULYSSES = f"{OURS}, all_to_all"
DEEPSPEED, RINGMASTER, RING = "DeepSpeed", "ringmaster", "ringmaster, ring"
BARE = "Ulysses' bytes alone"
WINDOWS = 32
LINK_SHARE = 0.5
"""Of a step's compute time, that Ulysses' bytes take on the throttled link."""


class Workload(NamedTuple):
    title: str
    heads: int
    kv_heads: int
    sp: int
    lengths: list[int]
    limit: float | None
    """Of the bytes, over plain Ulysses'."""
    window: int | None = None
    """Of five layers in six."""


def workloads(settings: SimpleNamespace) -> dict[str, Workload]:
    tokens, sp = settings.tokens, ranks.SIZE
    packed = llama.drawn_lengths(tokens, tokens // sp // 2, settings.seed)
    mixed = llama.drawn_lengths(tokens - tokens // 2, tokens // 32, settings.seed)
    mixed.insert(len(mixed) // 2, tokens // 2)
    return {
        "packed": Workload("Packed documents, none over half a shard", 32, 8, sp, packed, 0.15),
        # Gemma-3-27B's heads.
        "sliding": Workload(f"One document of {WINDOWS} windows", 32, 16, sp, [tokens], 0.3, tokens // WINDOWS),
        "gqa": Workload("One long document, few KV heads", 32, 4, 2, [tokens], 0.35),
        "mha": Workload("One long document, as many KV heads as heads", 32, 32, sp, [tokens], 1.05),
        "mixed": Workload("Half in one document, among short ones", 32, 8, sp, mixed, None),
    }


def run_traffic(settings: SimpleNamespace, report: Report) -> None:
    """Bytes on the wire for one forward and backward, over plain Ulysses', and how evenly the ranks work."""
    for name, workload in workloads(settings).items():
        if name in settings.batches:
            measure_traffic(name, workload, settings, report)
    report.note(
        "Bytes are those of one SP group in /proc/net/dev, with TCP's headers and without the gradient all-reduce. "
        "Plain Ulysses' are by formula: a layer's queries, keys, values and outputs, and their gradients, less the "
        "share that stays on its rank. FLOPs are of the matmuls and attention kernels that ran, forward and backward, "
        "on the busiest rank over the mean."
    )
    note_emulation(report, settings)


def measure_traffic(key: str, workload: Workload, settings: SimpleNamespace, report: Report) -> None:
    sizes = SimpleNamespace(**vars(settings), heads=workload.heads, kv_heads=workload.kv_heads)
    stock = make_gemma(sizes, workload.window) if workload.window else llama.make_model(sizes)
    batch, replicas = llama.pack(settings.vocabulary, workload.lengths), ranks.SIZE // workload.sp
    contenders, errors = exact_contenders(report, settings, stock, batch, workload, f"the {key} batch")
    plain = ulysses_bytes(stock.config, settings.tokens, workload.sp)
    needed = replicas * least_attention_flops(stock.config, workload)
    rows: Rows = {}
    for name, contender in contenders.items():
        step = partial(contender.step, batch)
        sent = bytes_on_the_wire(step) / replicas
        attention, other = torch.tensor(ranks.gather(count_flops(step)), dtype=torch.float64).T
        if attention.sum() < needed and name.startswith(OURS):
            report.fail(f"{name} ran {attention.sum() / needed:.2f} of attention's FLOPs, so some were not counted.")
        rows[name if name in errors else f"{name} (wrong result)"] = {
            "bytes / Ulysses'": sent / plain,
            "MiB": sent / MIB,
            "attention FLOPs": float(attention.max() / attention.mean()),
            "all FLOPs": float((attention + other).max() / (attention + other).mean()),
            "worst gradient": errors.get(name),
        }
    report.table(f"{workload.title}; {workload.heads} heads, {workload.kv_heads} KV heads, sp={workload.sp}", rows)
    if workload.limit is not None:
        report.target(f"in {key}, the bytes over Ulysses'", rows[OURS]["bytes / Ulysses'"], "at most", workload.limit)
        for column in ("attention FLOPs", "all FLOPs"):
            report.target(f"in {key}, the busiest rank's share of {column}", rows[OURS][column], "at most", 1.1)


def run_throttled(settings: SimpleNamespace, report: Report) -> None:
    """A Llama step, with the link at full speed and throttled."""
    tokens, is_packed = settings.tokens, report.job.name == "throttled"
    lengths = llama.drawn_lengths(tokens, tokens // ranks.SIZE // 2, settings.seed) if is_packed else [tokens]
    workload = Workload("", settings.heads, settings.kv_heads, ranks.SIZE, lengths, None)
    stock, batch = llama.make_model(settings), llama.pack(settings.vocabulary, lengths)
    contenders, errors = exact_contenders(report, settings, stock, batch, workload)
    steps = {name: partial(contenders[name].step, batch) for name in errors}
    sent = {name: bytes_on_the_wire(step) for name, step in steps.items()}

    plain = ulysses_bytes(stock.config, tokens, ranks.SIZE)
    compute = statistics.median(take_turns({OURS: steps[OURS]}, min(settings.rounds, 5))[OURS].amax(1).tolist())
    rate = plain / (LINK_SHARE * compute)
    report.progress(f"a step takes {compute:.2f} s, so the link gets {rate / MIB:.1f} MiB/s")

    def clock(work: Callable[[], object], slow: bool) -> float:
        with network.throttled(rate) if slow and ranks.RANK == 0 else nullcontext():
            taken = seconds(work)
            ranks.barrier()  # until the slowest rank has all its bytes
        return taken

    # What is compared takes neighbouring turns.
    turns = [(OURS, False), (OURS, True), (ULYSSES, True), *product(steps, (False, True))]
    work = {(name, slow): partial(clock, steps[name], slow) for name, slow in turns}
    work[BARE, True] = partial(clock, bare_all_to_all(plain), True)
    times = {turn: own.amax(1) for turn, own in take_turns(work, settings.rounds, lambda turn: turn()).items()}
    rows: Rows = {
        name: {
            "unthrottled": Spread.of(times[name, False] / times[OURS, False]),
            "throttled": Spread.of(times[name, True] / times[OURS, False]),
            "throttled / seqshard's throttled": Spread.of(times[name, True] / times[OURS, True]),
            "bytes / Ulysses'": sent[name] / plain,
            "worst gradient": errors[name],
        }
        for name in steps
    }
    rows[BARE] = {"throttled": Spread.of(times[BARE, True] / times[OURS, False])}
    rows[BARE]["over the link's time"] = Spread.of(times[BARE, True] * rate / plain)
    report.comparison("Time over seqshard's unthrottled", rows)
    report.note(
        f"The row has {len(lengths)} document{'s' * (len(lengths) > 1)}. The link carries {rate / MIB:.1f} MiB/s in "
        f"all, so that plain Ulysses' {plain / MIB:.1f} MiB take {LINK_SHARE} of seqshard's unthrottled step. "
        f"`{BARE}` checks that with one all-to-all. No timed step averages its gradients."
    )
    note_emulation(report, settings)
    if is_packed:
        report.target("the throttled step over the unthrottled", rows[OURS]["throttled"], "at most", 1.05)
        gain = Spread.of(times[ULYSSES, True] / times[OURS, True])
        report.target("all_to_all's throttled step over seqshard's", gain, "at least", 1.3)


def exact_contenders(
    report: Report, settings: SimpleNamespace, stock: Any, batch: Batch, workload: Workload, at: str | None = None
) -> tuple[dict[str, Contender], dict[str, float]]:
    """Those that run, and the worst gradient of each but DeepSpeed where it is wrong for a known cause."""
    sp = workload.sp
    makers = {
        OURS: partial(llama.ours, stock, sp=sp),
        ULYSSES: partial(llama.ours, stock, sp=sp, exchange="all_to_all"),
    }
    if "deepspeed" in settings.against:
        makers[DEEPSPEED] = lambda: peers.deepspeed(twin(stock), tiled_loss=False, tiled_mlp=False, sp=sp)
    if "ringmaster" in settings.against:
        makers[RINGMASTER] = lambda: peers.ringmaster(twin(stock), sp)
        makers[RING] = lambda: peers.ringmaster(twin(stock), sp, ring=True)
    # The ranks may outnumber the cores.
    expected = ranks.gather(None if ranks.RANK else llama.each_document_alone(stock, batch, workload.lengths))[0]
    contenders, errors = {}, {}
    for name, contender in llama.build(report, makers).items():
        if (outcome := attempt(report, name, partial(contender.outcome, batch), at)) is None:
            continue
        contenders[name], (_, error) = contender, errors_of(outcome, expected)
        if name == DEEPSPEED and error > LIMITS.gradient and (workload.window or len(workload.lengths) > 1):
            effect = "its layers have no sliding window" if workload.window else "packed documents see each other"
            report.unmeasured(
                f"{name} on {at}" if at else name,
                f"Its worst gradient is wrong by {error:.1e}: it drops sdpa's mask, so {effect}. It needs flash-attn.",
            )
        else:
            errors[name] = compare(report, name, outcome, expected, LIMITS)
    return contenders, errors


def note_emulation(report: Report, settings: SimpleNamespace) -> None:
    if "ringmaster" in settings.against and RINGMASTER not in report.record["unmeasured"]:
        report.note(
            "On gloo, ringmaster emulates an all-to-all by an all-gather, which sends sp times the bytes, and a "
            "reduce-scatter by an all-reduce. Without flash-attn it scores all pairs of packed documents or of a "
            "ring's block, and its ring repeats the KV heads. So its figures say little of a GPU."
        )


def make_gemma(sizes: SimpleNamespace, window: int) -> Any:
    config = Gemma3TextConfig(
        vocab_size=sizes.vocabulary,
        hidden_size=sizes.hidden,
        intermediate_size=sizes.mlp,
        num_hidden_layers=6,
        layer_types=["sliding_attention"] * 5 + ["full_attention"],
        sliding_window=window,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.kv_heads,
        head_dim=sizes.head_size,
        query_pre_attn_scalar=sizes.head_size,
    )
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, dtype=ranks.DTYPE, attn_implementation="sdpa").train()


def ulysses_bytes(config: Any, tokens: int, sp: int) -> int:
    """Of all ranks, forward and backward. With fewer KV heads than ranks, it repeats them."""
    rows = 2 * (config.num_attention_heads + max(config.num_key_value_heads, sp))
    return 2 * config.num_hidden_layers * tokens * rows * config.head_dim * ranks.DTYPE.itemsize * (sp - 1) // sp


def least_attention_flops(config: Any, workload: Workload) -> int:
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    windows = [workload.window if kind == "sliding_attention" else None for kind in kinds]
    seen = torch.cat([torch.arange(1, length + 1) for length in workload.lengths])
    pairs = sum(int((seen.clamp_max(window) if window else seen).sum()) for window in windows)
    return pairs * workload.heads * (pair_flops(config.head_dim, False) + pair_flops(config.head_dim, True))


def bytes_on_the_wire(work: Callable[[], object]) -> int:
    """Of all ranks. The barriers add about a kilobyte."""

    def reading() -> int:
        ranks.barrier()
        count = network.sent_bytes()
        ranks.barrier()
        return count

    before = reading()
    work()
    return ranks.gather(reading() - before)[0]


def bare_all_to_all(total_bytes: int) -> Callable[[], object]:
    outgoing = torch.zeros(ranks.SIZE, total_bytes // (ranks.SIZE * (ranks.SIZE - 1)), dtype=torch.uint8)
    return partial(dist.all_to_all_single, torch.zeros_like(outgoing), outgoing)
