"""An estimate of a step's time from nominal rates, by which choices are ranked. It measures nothing.

Matmuls, attention and indexers are the only work.
A transfer hides behind work only where the code starts it ahead of that work.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from seqshard.plan.choices import GB, Choice, Cluster, Question
from seqshard.plan.dry_run import Trace
from seqshard.plan.memory import compute_itemsize, has_owners
from seqshard.plan.meta_model import MetaModel, Stage
from seqshard.plan.meter import Event, Transfer, Usage, Wait
from seqshard.plan.traffic import by_link, ddp_bytes, dispatched, dp_bytes, pp_bytes, to_experts
from seqshard.plan.weights import elements, size, trained_of

FLOPS = 400e12
TO_HOST = 25 * GB
"""Bytes a second, for each GPU."""
HOST_STEP = 4e8
"""The weights that a rank steps on the host in a second. Launchers give it one core."""
HANDICAP = 1.05
"""ZeRO needs an extra, and offloading takes the host's memory, so each must win by more than such rates can tell.
So must ep, with which all ranks wait for the one that the routers favour."""


class StepTime(NamedTuple):
    """In seconds, of the slowest stage. A transfer counts for as long as the GPU waits for it."""

    compute: float
    sp: float
    ep: float
    dp: float
    pp: float
    """With the bubble."""
    offloaded_activations: float
    offloaded_optimizer: float

    @property
    def total(self) -> float:
        return sum(self)


class Traces(NamedTuple):
    untiled: Trace
    """Any at the length and `sp`, without ep. It has the FLOPs, since a dry run cuts a loop over tiles short."""
    own: Trace | None = None
    """The choice's, if it has ep, or tiles, whose groups of heads travel on their own. Without it, time is a bound."""


def seconds_for_a_token(meta_model: MetaModel, question: Question, choice: Choice, traces: Traces) -> float:
    """Of all GPUs together, to rank a choice."""
    # Stages get more micro-batches unasked, and must not win by spreading a step's exchanges over those.
    count = question.recipe.train.accumulation_steps
    seconds = step_time(meta_model, question.cluster, choice, traces, count).total
    seconds *= HANDICAP ** (choice.needs_deepspeed + bool(choice.offload) + choice.offload_optimizer + (choice.ep > 1))
    return seconds / count * choice.sp * choice.pp / traces.untiled.batch.tokens


def step_time(meta_model: MetaModel, cluster: Cluster, choice: Choice, traces: Traces, micro_batches: int) -> StepTime:
    stages = meta_model.stages(choice.pp)
    reductions = _reductions(meta_model, cluster, choice.placement, micro_batches)
    times = (
        _of_stage(meta_model, *pair, cluster, choice, traces, micro_batches)
        for pair in zip(stages, reductions, strict=True)
    )
    return max(times, key=sum)


class _Reduction(NamedTuple):
    """The seconds that a stage's weights and gradients travel in a step."""

    seconds: float
    in_backward: float
    """Those of DDP's buckets. Split experts are reduced after it, and masters are broadcast after the step."""


@lru_cache(maxsize=512)
def _reductions(meta_model: MetaModel, cluster: Cluster, placement: Choice, count: int) -> list[_Reduction]:
    found = []
    for stage in meta_model.stages(placement.pp):
        in_backward = 0.0
        if placement.sharding == "ddp" and placement.pp == 1:
            dense, _ = ddp_bytes(meta_model, stage, cluster, placement)
            in_backward = dense.seconds(cluster) * 2 / (2 + has_owners(meta_model, stage.weights, placement))
        found.append(_Reduction(dp_bytes(meta_model, stage, cluster, placement, count).seconds(cluster), in_backward))
    return found


def _of_stage(
    meta_model: MetaModel,
    stage: Stage,
    reduction: _Reduction,
    cluster: Cluster,
    choice: Choice,
    traces: Traces,
    count: int,
) -> StepTime:
    trace, own = traces
    tiled = own if choice.tile_tokens else None
    attends_again = choice.checkpointing and not choice.keep_attention
    state = trace.tokens * meta_model.decoder.config.hidden_size * compute_itemsize(meta_model)
    flops, waiting, moved = 0, 0.0, 0
    for kind, layers in Counter(meta_model.kinds[layer] for layer in stage.layers).items():
        forward = trace.forward[kind]
        trains = meta_model.recipe.lora.rank is None and bool(trained_of(meta_model.layer_weights[kind]))
        matmul_passes = 2 + trains + choice.checkpointing + bool(choice.tile_tokens)
        attention = sum(event for event in forward.events if isinstance(event, int))
        flops += layers * (
            matmul_passes * forward.matmul_flops + (3 + attends_again) * attention + forward.indexer_flops
        )
        if tiled is not None:
            passes = tiled.forward[kind], tiled.backward.get(kind, Usage())
            waiting += layers * sum(_exposed(one.events, tiled, cluster, FLOPS) for one in passes)
            moved += layers * tiled.forward[kind].kept
            continue
        in_forward, in_backward = _mirrored_waits(trace, kind, cluster)
        waiting += layers * ((1 + attends_again) * in_forward + in_backward)
        moved += layers * (state + (choice.keep_attention and not choice.tile_tokens) * forward.attention_bytes)
    if (encoding := trace.encoding) and stage.layers.start == 0:
        backward_passes = 1 + (meta_model.recipe.lora.rank is None) + choice.checkpointing
        flops += encoding.forward.matmul_flops * (1 + encoding.is_trained * backward_passes)
        waiting += sum(_exposed(one.events, trace, cluster, FLOPS) for one in (encoding.forward, encoding.backward))
    if stage.layers.stop == len(meta_model.layers):
        flops += 2 * trace.tokens * (2 * elements(meta_model.head) + elements(meta_model.head, trained=True))
    flops += _teacher_flops(meta_model, stage, trace)
    compute, layers = flops / FLOPS, len(stage.layers)
    each = _least_dispatched(meta_model, stage, trace, choice) if own is None else dispatched(meta_model, stage, own)
    ep = to_experts(each, cluster, choice.ep).seconds(cluster)

    # Activations leave during the forward, which is about a quarter of the work, and return during the rest.
    one_way = moved * choice.offload / TO_HOST
    offloading = sum(_beyond(one_way, share * compute, layers) for share in (1 / 4, 3 / 4))
    if choice.is_fsdp or choice.sharding == "zero3":  # they gather the next layer, and reduce the last
        dp = _beyond(reduction.seconds, count * compute, layers)
    else:
        dp = reduction.seconds - reduction.in_backward + _beyond(reduction.in_backward, compute * 2 / 3, layers)
    pp = pp_bytes(meta_model, stage, trace, cluster, choice, count).seconds(cluster)
    pp += (count * (compute + waiting + ep + offloading) + pp) * (choice.pp - 1) / choice.micro_batches
    optimizer = _on_host(meta_model, stage, choice, count) if choice.offload_optimizer else 0.0
    return StepTime(count * compute, count * waiting, count * ep, dp, pp, count * offloading, optimizer)


def _teacher_flops(meta_model: MetaModel, stage: Stage, trace: Trace) -> int:
    if (teacher := meta_model.teacher) is None or stage.teacher is None:
        return 0
    flops = 2 * trace.tokens * elements(teacher.head) * (stage.teacher.layers.stop == len(teacher.layers))
    for forward in (trace.teacher[teacher.kinds[layer]] for layer in stage.teacher.layers):
        flops += (
            forward.matmul_flops + forward.indexer_flops + sum(one for one in forward.events if isinstance(one, int))
        )
    return flops


def _least_dispatched(meta_model: MetaModel, stage: Stage, trace: Trace, choice: Choice) -> float:
    """The states go there and back, and so do their gradients. A layer's second run sends them there again."""
    if choice.ep == 1:
        return 0
    total = 0.0
    for kind, layers in Counter(meta_model.kinds[layer] for layer in stage.layers).items():
        passes = 4 + choice.checkpointing if kind in trace.backward else 2
        total += (
            layers * passes * sum(one.rows_for_a_rank(choice.ep) * one.row_bytes for one in trace.forward[kind].routed)
        )
    return total


@lru_cache(maxsize=64)
def _mirrored_waits(trace: Trace, kind: int, cluster: Cluster) -> list[float]:
    """In forward, and in a backward that is its mirror image, with twice the FLOPs."""
    return [_exposed(trace.forward[kind].events, trace, cluster, rate) for rate in (FLOPS, FLOPS / 2)]


def _exposed(events: Sequence[Event], trace: Trace, cluster: Cluster, flops_per_second: float) -> float:
    """The seconds that a layer waits for its all-to-alls, which run in turn beside its attention kernels."""
    now = link_free = waited = 0.0
    ends: dict[int, float] = {}
    for place, event in enumerate(events):
        if isinstance(event, Transfer):
            seconds = max(by_link(sizes, trace).seconds(cluster) for sizes in event)
            ends[place] = link_free = max(now, link_free) + seconds
        elif isinstance(event, Wait):
            waited += max(ends[event.place] - now, 0)
            now = max(now, ends[event.place])
        else:
            now += event / flops_per_second
    return waited


def _beyond(seconds: float, work: float, layers: int) -> float:
    """What `work` does not hide of transfers that run a layer ahead or behind. One layer's has nothing beside it."""
    return max(seconds - work, seconds / layers)


def _on_host(meta_model: MetaModel, stage: Stage, choice: Choice, count: int) -> float:
    """An offloaded optimizer's copies and its step, none of them taken to overlap."""
    trained = elements(stage.weights, trained=True)
    if choice.is_fsdp:  # each forward and backward fetches the shards, and the gradients return
        weights = 4 * trained + size(stage.weights, trained=False)
        moved = count * (2 * weights + size(meta_model.frozen_weights(stage)) + 4 * trained)
    elif choice.sharding == "ddp":
        moved = 2 * size(stage.weights, trained=True)
    else:
        moved = (count * 4 + compute_itemsize(meta_model)) * trained
    return (moved / TO_HOST + trained / HOST_STEP) / choice.shards
