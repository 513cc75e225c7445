"""The bytes that the fullest rank sends in one optimizer step."""

from collections import Counter
from itertools import product
from typing import NamedTuple

import numpy as np

from seqshard.plan.choices import Choice, Cluster
from seqshard.plan.dry_run import Trace
from seqshard.plan.memory import compute_itemsize, fsdp_units, has_owners, state_size
from seqshard.plan.meta_model import MetaModel, Stage
from seqshard.plan.meter import Transfer, Usage
from seqshard.plan.weights import Weights, elements, padded, size, split_by

# In elements. ZeRO-3 keeps the last weights gathered for backward, up to half of `stage3_max_reuse_distance`.
_ZERO3_KEPT = 10**9 // 2


class Sent(NamedTuple):
    within: float
    """To ranks of the same node."""
    between: float

    def times(self, count: float) -> "Sent":
        return Sent(self.within * count, self.between * count)

    def plus(self, other: "Sent") -> "Sent":
        return Sent(self.within + other.within, self.between + other.between)

    def seconds(self, cluster: Cluster) -> float:
        return self.within / cluster.link_speed + self.between / cluster.network_speed


class Traffic(NamedTuple):
    """Each for the stage that sends most of it."""

    sp: Sent
    dp: Sent
    pp: Sent
    ep: Sent


def step_traffic(meta_model: MetaModel, trace: Trace, cluster: Cluster, choice: Choice) -> Traffic:
    by_stage = [
        (
            sp_bytes(meta_model, stage, trace).times(choice.micro_batches),
            dp_bytes(meta_model, stage, cluster, choice, choice.micro_batches),
            pp_bytes(meta_model, stage, trace, cluster, choice, choice.micro_batches),
            to_experts(dispatched(meta_model, stage, trace) * choice.micro_batches, cluster, choice.ep),
        )
        for stage in meta_model.stages(choice.pp)
    ]
    return Traffic(*(max(kind, key=sum) for kind in zip(*by_stage, strict=True)))


def sp_bytes(meta_model: MetaModel, stage: Stage, trace: Trace) -> Sent:
    """In the forward and backward of one micro-batch."""
    kinds, sent = Counter(meta_model.kinds[layer] for layer in stage.layers), np.zeros(len(trace.sp_nodes), np.int64)
    for usages, (kind, layers) in product((trace.forward, trace.backward), kinds.items()):
        sent += layers * sum(event.sent for event in usages.get(kind, Usage()).events if isinstance(event, Transfer))
    if trace.encoding and stage.layers.start == 0:
        events = *trace.encoding.forward.events, *trace.encoding.backward.events
        sent += sum(event.sent for event in events if isinstance(event, Transfer))
    return by_link(sent, trace)


def by_link(by_rank: np.ndarray, trace: Trace) -> Sent:
    """From the bytes for each rank of the SP group. Those for the rank itself do not travel."""
    on_node = int(by_rank[np.equal(trace.sp_nodes, trace.sp_nodes[trace.sp_rank])].sum())
    return Sent(on_node - int(by_rank[trace.sp_rank]), int(by_rank.sum()) - on_node)


def dispatched(meta_model: MetaModel, stage: Stage, trace: Trace) -> int:
    """For each rank of the EP group, in the forward and backward of one micro-batch."""
    kinds = [meta_model.kinds[layer] for layer in stage.layers]
    return sum(
        usages[kind].dispatched for usages in (trace.forward, trace.backward) for kind in kinds if kind in usages
    )


def to_experts(each: float, cluster: Cluster, ep: int) -> Sent:
    """From the bytes for `each` rank of the EP group, as sent by the rank that has the fewest of them on its node."""
    nodes = cluster.group_nodes(ep)
    on_node = min(Counter(nodes).values())
    return Sent(on_node - 1, ep - on_node).times(each)


def dp_bytes(meta_model: MetaModel, stage: Stage, cluster: Cluster, choice: Choice, micro_batches: int) -> Sent:
    """Weights and gradients."""
    if choice.sharding == "ddp":
        dense, experts = ddp_bytes(meta_model, stage, cluster, choice)
        return dense.plus(experts)
    if choice.is_fsdp:
        return _fsdp_bytes(meta_model, stage, cluster, choice, micro_batches)
    itemsize, weights = compute_itemsize(meta_model), stage.weights
    trained = elements(weights, trained=True)
    if choice.sharding == "zero3":
        gathered = elements(weights + meta_model.frozen_weights(stage)) + max(elements(weights) - _ZERO3_KEPT, 0)
        volume = micro_batches * itemsize * (gathered + trained)
    else:  # DeepSpeed all-reduces its buckets, and gathers the new weights
        volume = itemsize * trained * (2 * (micro_batches if choice.sharding == "zero2" else 1) + 1)
    return _round_a_ring(volume, cluster, choice.shards)


def ddp_bytes(meta_model: MetaModel, stage: Stage, cluster: Cluster, choice: Choice) -> list[Sent]:
    """For the dense weights, and for split experts. The ranks that hold the same ones are `ep` apart."""
    stepped = stage.weights if stage.layers.start == 0 else stage.weights - stage.tied
    # An all-reduce goes round twice, and the masters' broadcast once.
    rounds = 2 + has_owners(meta_model, stage.weights, choice)
    return [
        _round_a_ring(rounds * size(part, trained=True), cluster, choice.shards // stride, stride)
        for part, stride in zip(split_by(stepped, choice.ep), (1, choice.ep), strict=True)
    ]


def _fsdp_bytes(meta_model: MetaModel, stage: Stage, cluster: Cluster, choice: Choice, micro_batches: int) -> Sent:
    ranks, ep, itemsize = choice.shards, choice.ep, compute_itemsize(meta_model)
    full, (units, _) = padded(stage.weights + meta_model.frozen_weights(stage), ranks), fsdp_units(meta_model, ranks)
    again = sum(units if meta_model.is_tied else units[:-1], Weights())
    # An owner is sent the shards of a weight and of its gradient, and returns the weight's.
    owned = elements(meta_model.optimizer.owned_under_fsdp(stage.weights))
    sent = _round_a_ring(12 * owned // choice.stage_size, cluster, ranks)
    for once, twice, stride in zip(split_by(full, ep), split_by(again, ep), (1, ep), strict=True):
        volume = size(once + twice, itemsize=itemsize) + 4 * elements(once, trained=True)
        sent = sent.plus(_round_a_ring(micro_batches * volume, cluster, ranks // stride, stride))
    if (replicas := choice.stage_size // ranks) == 1:
        return sent
    # HSDP all-reduces a shard of the fp32 gradients with the ranks that hold the same one, and owners broadcast theirs.
    volume = 4 * (2 * micro_batches * elements(full, trained=True) + owned) // ranks
    return sent.plus(_round_a_ring(volume, cluster, replicas, stride=ranks))


def _round_a_ring(volume: int, cluster: Cluster, ranks: int, stride: int = 1) -> Sent:
    """Of `ranks` that are `stride` apart. One link in each node leaves it, and this is the mean over the ranks."""
    per_node, span = cluster.gpus_per_node, ranks * stride
    nodes = min(max((first % per_node + span - 1) // per_node + 1 for first in range(0, cluster.gpus, span)), ranks)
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
