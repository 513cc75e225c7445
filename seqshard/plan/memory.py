"""What the fullest rank holds: weights, gradients and optimizer state under each sharding strategy, and activations.

The first three follow from the weights' shapes. The activations come from the dry run of one layer of each kind.
"""

from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

import torch

from seqshard.loss.chunks import default_chunk_rows
from seqshard.patches.activations.memory_options import MemoryOptions
from seqshard.patches.structure import head_features, output_vocabulary
from seqshard.plan.choices import Choice, Cluster
from seqshard.plan.dry_run import EMBEDDINGS, HEAD, LAST_NORM, DryRuns, Trace
from seqshard.plan.meta_model import MetaModel, Stage
from seqshard.plan.meter import Usage
from seqshard.plan.rollouts import Rollout, rollout_of
from seqshard.plan.weights import Weights, elements, padded, scales_size, size, split_by, trained_of
from seqshard.rollout.footprint import USABLE
from seqshard.trainer.optimizers.names import MUON

# In elements. DeepSpeed's default for `reduce_bucket_size` is the first, and for `stage3_max_live_parameters` and
# `sub_group_size` the second.
_ZERO_BUCKET, _ZERO3_GROUP = 5 * 10**8, 10**9
# Every rank has the full batch's ids, labels and positions, and the layout's slots, in int64.
_BATCH_BYTES = 32


class RankMemory(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    head: int
    buffers: int
    reserve: int
    not_at_once: int
    """By which the peak of the activations and the head together is below their sum."""
    host: int
    """What the fullest node's ranks offload."""
    host_state: int
    """The part of that which `offload_optimizer` puts there."""
    stage: int
    rollout: int = 0
    """All that it holds while it samples, with the reserve and without gathered weights."""
    gathered: int = 0
    """What a rollout's full weights add to that. It is 0 unless they are sharded, and fit."""

    @property
    def total(self) -> int:
        return max(self.in_training, self.rollout)

    @property
    def in_training(self) -> int:
        held = self.weights + self.gradients + self.optimizer + self.buffers + self.reserve
        return held + self.activations + self.head - self.not_at_once


def rank_memory(runs: DryRuns, cluster: Cluster, length: int, choice: Choice) -> RankMemory:
    meta_model, stages = runs.meta_model, []
    batches = _BATCH_BYTES * runs.batch(length).tokens * choice.micro_batches
    # States and their gradients, each on its way in and on its way out.
    messages = 4 * state_size(meta_model, runs.trace(length, choice)) if choice.pp > 1 else 0
    spare = _kept_for_other_documents(runs, length, choice)
    for index, state in enumerate(_states(meta_model, choice.placement)):
        step = step_memory(runs, length, choice, index)
        worst = step_memory(runs, length, choice, index, spare) if spare else step
        buffers = batches + max(state.buffers + messages + worst.peak - step.peak, state.updating - step.peak)
        apart = step.activations + step.head - step.peak
        on_device = *state[:3], step.activations, step.head, buffers, cluster.reserve, apart
        stages.append(RankMemory(*on_device, worst.host + state.host, state.host, index))
    if rollout := rollout_of(runs, length, choice):
        stages = [_with_rollout(stages[0], rollout, runs, cluster, choice)]
    return max(stages, key=lambda memory: memory.total)._replace(
        host=_in_a_node([memory.host for memory in stages], cluster),
        host_state=_in_a_node([memory.host_state for memory in stages], cluster),
    )


def _with_rollout(memory: RankMemory, rollout: Rollout, runs: DryRuns, cluster: Cluster, choice: Choice) -> RankMemory:
    """A rollout comes between two steps, when there are no gradients but those in DDP's and ZeRO's buffers."""
    meta_model, itemsize = runs.meta_model, compute_itemsize(runs.meta_model)
    held = memory.weights + memory.optimizer + memory.reserve + memory.gradients * (not choice.is_fsdp)
    if not choice.is_fsdp and choice.sharding != "zero3":
        casts = (
            _autocast_copies(runs, replace(choice, checkpointing=True), at) for at in range(len(meta_model.layers))
        )
        return memory._replace(rollout=held + sum(casts) + rollout.peak)
    units, root = fsdp_units(meta_model, choice.shards)
    sizes = [size(sum(split_by(unit, choice.ep), Weights()), itemsize=itemsize) for unit in (root, *units)]
    # One unit runs while the next arrives.
    in_turn, at_once = sizes[0] + 2 * max(sizes[1:]), sum(sizes) + max(sizes)
    fits = meta_model.recipe.rl.gather_weights and at_once + rollout.peak <= USABLE * (cluster.gpu_memory - held)
    return memory._replace(rollout=held + in_turn + rollout.peak, gathered=max(at_once - in_turn, 1) * fits)


def _kept_for_other_documents(runs: DryRuns, length: int, choice: Choice) -> int:
    """The bytes that an attention layer may keep beyond the planned ones: fetched keys can outweigh Ulysses' heads."""
    trace, config = runs.trace(length, choice), runs.meta_model.decoder.config
    is_kept = choice.keep_attention or not choice.checkpointing
    if not (is_kept and trace.spare_rows and (runs.meta_model.recipe.data.packing or trace.batch.rows > 1)):
        return 0
    head_dim = runs.meta_model.attention_size("head_dim") or config.hidden_size // config.num_attention_heads
    # A row is a query and its output, or a key and its value.
    return trace.spare_rows * 2 * head_dim * compute_itemsize(runs.meta_model)


def _in_a_node(by_stage: list[int], cluster: Cluster) -> int:
    """The most that a node's ranks have together, from what a rank of each stage has."""
    ranks, per_node = [own for own in by_stage for _ in range(cluster.gpus // len(by_stage))], cluster.gpus_per_node
    return max(sum(ranks[first : first + per_node]) for first in range(0, len(ranks), per_node))


class LeastMemory(NamedTuple):
    gpu: int
    host: int


def least_memory(runs: DryRuns, cluster: Cluster, choice: Choice) -> LeastMemory:
    """What the fullest rank and the fullest node need at any length. It takes no dry run."""
    states = _states(runs.meta_model, choice.placement)
    gpu = cluster.reserve + max(sum(state[:3]) + max(state.buffers, state.updating) for state in states)
    return LeastMemory(gpu, _in_a_node([state.host for state in states], cluster))


class State(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    buffers: int
    """During forward and backward."""
    updating: int
    """What the optimizer's step takes, when the activations and those buffers are gone."""
    host: int = 0
    """Beside those, with an offloaded optimizer."""


@lru_cache(maxsize=512)
def _states(meta_model: MetaModel, placement: Choice) -> list[State]:
    return [rank_state(meta_model, stage, placement) for stage in meta_model.stages(placement.pp)]


def rank_state(meta_model: MetaModel, stage: Stage, choice: Choice) -> State:
    held = stage.weights + meta_model.frozen_weights(stage)
    if choice.sharding == "ddp":
        state = _replicated(meta_model, stage, held, choice)
    else:
        state = (_fsdp if choice.is_fsdp else _zero)(meta_model, held, choice)
    return state._replace(weights=state.weights + scales_size(held))


def compute_itemsize(meta_model: MetaModel) -> int:
    """Of the weights that FSDP2 and ZeRO hand to the layers."""
    recipe = meta_model.recipe
    return 4 if recipe.train.mixed_precision == "none" and recipe.model.dtype == "float32" else 2


def has_owners(meta_model: MetaModel, weights: Weights, choice: Choice) -> bool:
    """Whether a recipe steps these with `MasterWeights`, unless they are sharded."""
    is_asked = choice.offload_optimizer or (meta_model.optimizer.name == MUON and choice.stage_size > 1)
    return any(is_asked or one.itemsize < 4 for one in trained_of(weights))


def fsdp_units(meta_model: MetaModel, ranks: int) -> tuple[list[Weights], Weights]:
    """Those that are gathered in turn, and what stays gathered during a step."""
    layers = [padded(weights, ranks) for weights in meta_model.layer_weights]
    embeddings, head = padded(meta_model.embeddings, ranks), padded(meta_model.head, ranks)
    return (layers, embeddings | head) if meta_model.is_tied else ([embeddings, *layers, head], Weights())


def _replicated(meta_model: MetaModel, stage: Stage, held: Weights, choice: Choice) -> State:
    dense, experts = split_by(held, choice.ep)
    held, optimizer, tied = dense + experts, meta_model.optimizer, size(stage.tied, trained=True)
    gradients, stepped = size(held, trained=True), trained_of(held if stage.layers.start == 0 else held - stage.tied)
    # DDP's buckets stay, and a backward that does not fill them makes gradients of its own. Split experts have none.
    accumulates = choice.micro_batches > 1 or meta_model.recipe.is_online
    buffers = size(dense, trained=True) if accumulates and choice.pp == 1 and choice.stage_size > 1 else 0
    if not has_owners(meta_model, stepped, choice):
        return State(size(held), gradients, optimizer.size(stepped), buffers, max(tied, optimizer.scratch(stepped)))
    masters = sum(
        optimizer.of_fullest_owner(
            weights, ranks, lambda one: 4 * one.elements * (one.itemsize < 4 or choice.offload_optimizer)
        )
        for weights, ranks in ((stepped - experts, choice.stage_size), (experts, choice.stage_size // choice.ep))
    )
    updating = 4 * max(one.elements for one in stepped) + optimizer.scratch(stepped)
    if choice.offload_optimizer:
        return State(size(held), gradients, 0, buffers, tied, host=masters + updating)
    return State(size(held), gradients, masters, buffers, updating)


def _fsdp(meta_model: MetaModel, held: Weights, choice: Choice) -> State:
    ranks, optimizer = choice.shards, meta_model.optimizer
    full, itemsize = padded(held, ranks), compute_itemsize(meta_model)
    shard = elements(full, trained=True) // ranks
    units, root = fsdp_units(meta_model, ranks)
    # With ep a rank's shard is as large, but it gathers only its own experts.
    gathered = [sum(split_by(unit, choice.ep), Weights()) for unit in units]
    weights = 4 * shard + size(full, trained=False) // ranks
    buffers = _in_backward(gathered, itemsize) + size(root, itemsize=itemsize)
    owned = optimizer.owned_under_fsdp(held)
    state = optimizer.size(padded(held - owned, ranks)) // ranks + optimizer.of_fullest_owner(owned, choice.stage_size)
    # An owner has a full weight and its gradient, and twice that while they travel and are stepped.
    updating = 16 * max((one.elements for one in owned), default=0)
    if not choice.offload_optimizer:
        return State(weights, 4 * shard, state, buffers, updating)
    # The shards of weights and gradients are in pinned memory, which torch rounds up to powers of two.
    pinned = sum(
        count * (1 + one.is_trained) * _power_of_two(one.nbytes(4 if one.is_trained else None) // ranks)
        for one, count in full.items()
    )
    # A unit's shard arrives in fp32, and its gradient's shard leaves so. Tied ends' gradient has no shards to hide in.
    largest = max(size(unit, itemsize=itemsize) for unit in units) // itemsize
    passing = 4 * (largest + max(elements(unit, trained=True) for unit in units)) // ranks
    passing += (itemsize + 4) * elements(root, trained=True)
    return State(0, 0, 0, buffers + passing, updating, host=pinned + state + updating)


def _in_backward(units: list[Weights], itemsize: int) -> int:
    """A unit's backward holds it unsharded with its gradient, and the next unit. The last fp32 gradient is leaving."""
    sizes = [0, *(size(unit, itemsize=itemsize) for unit in units), 0]
    trained = [0, *(elements(unit, trained=True) for unit in units), 0]
    return max(
        sizes[unit] + itemsize * trained[unit] + sizes[unit - 1] + 4 * max(trained[unit : unit + 2])
        for unit in range(1, len(units) + 1)
    )


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()


def _zero(meta_model: MetaModel, held: Weights, choice: Choice) -> State:
    level, ranks, itemsize = int(choice.sharding[-1]), choice.stage_size, compute_itemsize(meta_model)
    total, trained = elements(held), elements(held, trained=True)
    shard, moments = -(-trained // ranks), 4 * meta_model.optimizer.tensors
    largest = max(one.elements for one in held)
    weights = itemsize * -(-total // ranks) if level == 3 else size(held, itemsize=itemsize)
    buffers = _ZERO_BUCKET
    if level == 3:  # it gathers a module at a time, keeps some for backward, and copies a gradient to scatter it
        buffers += meta_model.largest_module + min(total, _ZERO3_GROUP) + min(largest, trained)
    if choice.offload_optimizer:  # gradients follow it as they are reduced, and the host holds them in both types
        host = (4 + moments + 4 + itemsize) * shard
        return State(weights, itemsize * trained * (level == 1), 0, itemsize * buffers, 0, host)
    return State(
        weights=weights,
        gradients=itemsize * (trained if level == 1 else shard),
        optimizer=(4 + moments) * shard,
        buffers=itemsize * buffers,
        updating=4 * min(shard, _ZERO3_GROUP + largest) if level == 3 else (4 + itemsize) * shard,
    )


class StepMemory(NamedTuple):
    """In bytes. The first two peak at different moments, so `peak` may be less than their sum."""

    activations: int
    head: int
    peak: int
    host: int


def step_memory(runs: DryRuns, length: int, choice: Choice, stage: int = 0, spare: int = 0) -> StepMemory:
    """Of a step through all of a stage's layers, if each one with attention keeps `spare` bytes more."""
    meta_model, trace = runs.meta_model, _keeping(runs.trace(length, choice), spare)
    layers, is_last = meta_model.stages(choice.pp)[stage].layers, stage == choice.pp - 1
    kinds = [meta_model.kinds[layer] for layer in layers]
    offloaded = MemoryOptions(offload_activations=choice.offload).offloaded_layers(len(kinds), backward_follows=is_last)
    # What a layer leaves for its backward is all that goes to the host. The 0 at the end is for the layer before all.
    on_host = [trace.forward[kind].kept * (place < offloaded) for place, kind in enumerate(kinds)] + [0]
    copies = [_autocast_copies(runs, choice, layer) for layer in layers]
    timeline, teacher = _Timeline(), _teacher_memory(runs, trace, choice, stage)

    timeline.take(teacher.forward)
    timeline.take(trace.forward[EMBEDDINGS])
    if encoding := trace.encoding if stage == 0 else None:
        timeline.take(encoding.forward)
        copies[0] += encoding.copies
    for place, kind in enumerate(kinds):
        timeline.live += copies[place]
        timeline.take(trace.forward[kind])
        timeline.live -= on_host[place - 1]  # a layer late
    timeline.live -= on_host[-2]
    head = at_head = 0
    if is_last:
        timeline.take(trace.forward[LAST_NORM])
        forward, backward = trace.forward[HEAD], trace.backward[HEAD]
        forward = forward._replace(peak=forward.peak + teacher.at_head)
        head, waiting = max(forward.peak, forward.kept + backward.peak), timeline.live + forward.kept - sum(copies)
        at_head = max(timeline.live + forward.peak, waiting + backward.peak)
        timeline.live = waiting + backward.kept - teacher.freed
        timeline.take(trace.backward.get(LAST_NORM, Usage()))
    else:
        waiting = timeline.live - sum(copies)
        timeline.live = waiting + state_size(meta_model, trace)  # its gradient

    timeline.live += on_host[-2]
    for place in reversed(range(len(kinds))):
        timeline.live += on_host[place - 1]  # a layer ahead
        timeline.take(trace.backward.get(kinds[place], Usage()))
    if encoding:
        timeline.take(encoding.backward)
    if stage == 0:
        timeline.take(trace.backward.get(EMBEDDINGS, Usage()))

    # With fewer micro-batches than stages, all forwards come first. Otherwise a backward follows each.
    in_flight = choice.micro_batches if choice.micro_batches < choice.pp else choice.pp - stage
    others = (in_flight - 1) * waiting
    return StepMemory(others + timeline.peak, head, others + max(timeline.peak, at_head), in_flight * sum(on_host))


class _TeacherMemory(NamedTuple):
    """In bytes."""

    forward: Usage = Usage()
    """It keeps its last hidden states, and if it is sharded a copy of its head."""
    at_head: int = 0
    """Beside the student's head."""
    freed: int = 0
    """By that head's backward."""


def _teacher_memory(runs: DryRuns, trace: Trace, choice: Choice, stage: int) -> _TeacherMemory:
    teacher, own = runs.meta_model.teacher, runs.meta_model.stages(choice.pp)[stage].teacher
    if teacher is None or own is None:
        return _TeacherMemory()
    itemsize, is_gathered = compute_itemsize(teacher), choice.is_fsdp or choice.sharding == "zero3"
    peak = trace.teacher[EMBEDDINGS].kept + max(trace.teacher[teacher.kinds[layer]].peak for layer in own.layers)
    if is_gathered:  # a unit and the next, beside the tied ends
        units, root = fsdp_units(teacher, choice.shards)
        largest = max(size(sum(split_by(unit, choice.ep), Weights()), itemsize=itemsize) for unit in units)
        peak += 2 * largest + size(root, itemsize=itemsize)
    if stage < choice.pp - 1:
        return _TeacherMemory(Usage(peak))

    width, vocabulary = head_features(teacher.model)
    states, head = trace.tokens * width * itemsize, size(teacher.head, itemsize=itemsize)
    kept = states * (choice.micro_batches if choice.pp > 1 else 1) + head * is_gathered
    own_vocabulary, dtype = output_vocabulary(runs.meta_model.config), torch.float32 if itemsize == 4 else torch.half
    rows = default_chunk_rows(torch.empty(own_vocabulary, 0, dtype=dtype, device="meta" if runs.on_gpu else "cpu"))
    # The teacher's logits, and for the cross-entropy a copy of the student's.
    columns = (vocabulary or own_vocabulary) + own_vocabulary * bool(
        runs.meta_model.recipe.distill.cross_entropy_weight
    )
    is_cast = not is_gathered and size(teacher.head) > head
    at_head = min(trace.tokens, rows) * columns * itemsize + states + head * is_cast
    return _TeacherMemory(Usage(peak + kept, kept), at_head, states + head * is_gathered)


def _keeping(trace: Trace, spare: int) -> Trace:
    forward, backward = dict(trace.forward), dict(trace.backward)
    for part, usage in trace.forward.items():
        if usage.attention_bytes and part in backward:
            forward[part] = usage._replace(peak=usage.peak + spare, kept=usage.kept + spare)
            backward[part] = backward[part]._replace(kept=backward[part].kept - spare)
    return replace(trace, forward=forward, backward=backward)


def state_size(meta_model: MetaModel, trace: Trace) -> int:
    """Of what one stage hands to the next. Under autocast it travels in fp32."""
    recipe, width = meta_model.recipe, prod(meta_model.family.streams(meta_model.decoder.config))
    is_half = recipe.train.mixed_precision == "none" and recipe.model.dtype == "bfloat16"
    return trace.tokens * width * (2 if is_half else 4)


class _Timeline:
    """The bytes that are alive as the parts run one after another."""

    live = peak = 0

    def take(self, usage: Usage) -> None:
        self.peak = max(self.peak, self.live + usage.peak)
        self.live += usage.kept


def _autocast_copies(runs: DryRuns, choice: Choice, layer: int) -> int:
    """Autocast keeps its copies of trained fp32 weights until the forward ends. Unless checkpointed, they are saved."""
    if not choice.checkpointing or not runs.autocasts() or runs.computes_in_half(choice):
        return 0
    weights = runs.meta_model.layer_weights[layer].items()
    return sum(
        2 * one.elements * count
        for one, count in weights
        if one.is_trained and one.itemsize == 4 and len(one.shape) == 2
    )
