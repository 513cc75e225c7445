"""The bytes that a rank sends in one optimizer step, and the time that a choice takes, to rank it among others.

The rates are round figures for an H100 node, and measure nothing.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from seqshard.plan.choices import GB, Choice, Cluster, Question
from seqshard.plan.dry_run import Part, Trace, Usage
from seqshard.plan.memory import compute_itemsize, fsdp_units, has_masters, padded, state_size
from seqshard.plan.meta_model import MetaModel, Stage, elements, size

FLOPS = 400e12
WITHIN_NODE, BETWEEN_NODES, TO_HOST = 200 * GB, 25 * GB, 25 * GB
"""Bytes a second, for each GPU."""
ZERO_HANDICAP = 1.05
"""ZeRO needs an extra, so it must win by more than such rates can tell."""
# In elements. ZeRO-3 keeps the last weights gathered for backward, up to half of `stage3_max_reuse_distance`.
_ZERO3_KEPT = 10**9 // 2


class Sent(NamedTuple):
    within: float
    """To ranks of the same node."""
    between: float

    def times(self, count: float) -> "Sent":
        return Sent(self.within * count, self.between * count)


class Traffic(NamedTuple):
    """Each for the stage that sends most of it."""

    sp: Sent
    dp: Sent
    pp: Sent


def seconds_for_a_token(meta_model: MetaModel, question: Question, choice: Choice, trace: Trace) -> float:
    """GPU time, with nothing overlapped. `trace` is any at the length and `sp` that has no tiles."""
    cluster, recipe, count = question.cluster, question.recipe, choice.micro_batches
    # Stages get more micro-batches unasked, and must not win by spreading a step's exchanges over those.
    spread = recipe.train.accumulation_steps
    attends_again = choice.checkpointing and not choice.keep_attention
    matmul_passes = 2 + (recipe.lora.rank is None) + choice.checkpointing + bool(choice.tile_tokens)
    slowest = 0.0
    for stage in meta_model.stages(choice.pp):
        forwards = [trace.forward[meta_model.kinds[layer]] for layer in stage.layers]
        flops = matmul_passes * sum(one.matmul_flops for one in forwards)
        flops += (3 + attends_again) * sum(one.attention_flops for one in forwards)
        if stage.layers.stop == len(meta_model.layers):
            flops += 2 * trace.tokens * (2 * elements(meta_model.head) + elements(meta_model.head, trained=True))
        seconds = flops / FLOPS
        seconds += (2 + attends_again) * _seconds(sp_bytes(meta_model, stage, trace, [trace.forward], cluster, choice))
        seconds += _seconds(dp_bytes(meta_model, stage, cluster, choice, spread)) / spread
        seconds += _seconds(pp_bytes(meta_model, stage, trace, cluster, choice, spread)) / spread
        moved = len(forwards) * trace.tokens * meta_model.decoder.config.hidden_size * compute_itemsize(meta_model)
        moved += choice.keep_attention * sum(one.attention_bytes for one in forwards)
        slowest = max(slowest, seconds + 2 * moved * choice.offload / TO_HOST)
    slowest *= ZERO_HANDICAP if choice.needs_deepspeed else 1
    return slowest * (count + choice.pp - 1) / count * choice.sp * choice.pp / trace.batch.tokens


def step_traffic(meta_model: MetaModel, trace: Trace, cluster: Cluster, choice: Choice) -> Traffic:
    stages, passes = meta_model.stages(choice.pp), (trace.forward, trace.backward)
    by_stage = [
        (
            sp_bytes(meta_model, stage, trace, passes, cluster, choice).times(choice.micro_batches),
            dp_bytes(meta_model, stage, cluster, choice, choice.micro_batches),
            pp_bytes(meta_model, stage, trace, cluster, choice, choice.micro_batches),
        )
        for stage in stages
    ]
    return Traffic(*(max(kind, key=sum) for kind in zip(*by_stage, strict=True)))


def sp_bytes(
    meta_model: MetaModel,
    stage: Stage,
    trace: Trace,
    passes: Iterable[dict[Part, Usage]],
    cluster: Cluster,
    choice: Choice,
) -> Sent:
    """In these passes of one micro-batch, and in the SP group that lies worst across the nodes."""
    sent, per_node = np.zeros(choice.sp, dtype=np.int64), cluster.gpus_per_node
    for usages in passes:
        sent += sum(usages.get(meta_model.kinds[layer], Usage()).sent for layer in stage.layers)
    starts = {first % per_node for first in range(0, cluster.gpus, choice.sp)}
    nodes_by_start = ((start + np.arange(choice.sp)) // per_node for start in starts)
    between = max(int(sent[nodes != nodes[trace.sp_rank]].sum()) for nodes in nodes_by_start)
    return Sent(int(sent.sum()) - between, between)


def dp_bytes(meta_model: MetaModel, stage: Stage, cluster: Cluster, choice: Choice, micro_batches: int) -> Sent:
    """Weights and gradients, as a ring sends them: one link in each node leaves it. It is the mean over the ranks."""
    ranks, itemsize, weights = choice.stage_size, compute_itemsize(meta_model), stage.weights
    trained, frozen = elements(weights, trained=True), meta_model.frozen_weights(stage)
    if choice.sharding == "ddp":
        # An all-reduce goes round twice, and the masters' broadcast once.
        volume = size(weights if stage.layers.start == 0 else weights - stage.tied, True) * (2 + has_masters(weights))
    elif choice.sharding == "fsdp2":
        units, _ = fsdp_units(meta_model, ranks)
        full, again = padded(weights + frozen, ranks), units if meta_model.is_tied else units[:-1]
        gathered = elements(full) + sum(map(elements, again))
        volume = micro_batches * (itemsize * gathered + 4 * elements(full, trained=True))
    elif choice.sharding == "zero3":
        gathered = elements(weights + frozen) + max(elements(weights) - _ZERO3_KEPT, 0)
        volume = micro_batches * itemsize * (gathered + trained)
    else:  # DeepSpeed all-reduces its buckets, and gathers the new weights
        volume = itemsize * trained * (2 * (micro_batches if choice.sharding == "zero2" else 1) + 1)
    per_node = cluster.gpus_per_node
    nodes = max((first % per_node + ranks - 1) // per_node + 1 for first in range(0, cluster.gpus, ranks))
    leaving = nodes / ranks if nodes > 1 else 0
    return Sent(1 - leaving, leaving).times(volume * (ranks - 1) / ranks)


def pp_bytes(
    meta_model: MetaModel, stage: Stage, trace: Trace, cluster: Cluster, choice: Choice, micro_batches: int
) -> Sent:
    """States go on and their gradients back, and the two ends pass a tied weight and its gradient."""
    index, last = meta_model.stages(choice.pp).index(stage), choice.pp - 1
    state = micro_batches * state_size(meta_model, trace)
    messages = [(other, state) for other in (index - 1, index + 1) if 0 <= other <= last]
    sent = [0, 0]
    for other, volume in [*messages, (last - index, size(stage.tied, trained=True))]:
        lowest, highest = min(index, other) * choice.stage_size, (max(index, other) + 1) * choice.stage_size - 1
        sent[lowest // cluster.gpus_per_node != highest // cluster.gpus_per_node] += volume
    return Sent(*sent)


def _seconds(sent: Sent) -> float:
    return sent.within / WITHIN_NODE + sent.between / BETWEEN_NODES
