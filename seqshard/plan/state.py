"""What a rank holds of the weights, gradients and optimizer state under each way of sharding, and its buffers."""

from collections import Counter
from typing import NamedTuple

from seqshard.parallel.dealing import deal_by_cost
from seqshard.plan.blueprint import Blueprint, Stage, Weights, elements, size
from seqshard.plan.settings import Choice

# In elements. The accelerate configs leave DeepSpeed's `reduce_bucket_size` at the first, and its
# `stage3_max_live_parameters` and `sub_group_size` at the second.
_ZERO_BUCKET, _ZERO3_GROUP = 5 * 10**8, 10**9


class State(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    buffers: int
    """During forward and backward."""
    updating: int
    """What the optimizer's step takes, when the activations and those buffers are gone."""


def rank_state(blueprint: Blueprint, stage: Stage, choice: Choice) -> State:
    held = stage.weights + blueprint.companions(stage)
    moments = 8 if blueprint.recipe.train.optimizer == "adamw" else 0
    if choice.sharding == "ddp":
        return _replicated(blueprint, stage, held, choice, moments)
    if choice.sharding == "fsdp2":
        return _fsdp(blueprint, held, choice.stage_size, moments)
    return _zero(blueprint, held, choice, moments)


def compute_itemsize(blueprint: Blueprint) -> int:
    """Of the weights that FSDP2 and ZeRO hand to the layers."""
    recipe = blueprint.recipe
    return 4 if recipe.train.mixed_precision == "none" and recipe.model.dtype == "float32" else 2


def has_masters(weights: Weights) -> bool:
    """Whether a recipe steps these with `MasterWeights`, unless they are sharded."""
    return any(one.is_trained and one.itemsize < 4 for one in weights)


def padded(weights: Weights, ranks: int) -> Weights:
    """FSDP2 cuts a weight along its first axis into equal shards, even 128 experts for 1,024 ranks."""
    whole = Weights()
    for one, count in weights.items():
        rows, *others = one.shape or (1,)
        whole[one._replace(shape=(-(-rows // ranks) * ranks, *others))] += count
    return whole


def fsdp_units(blueprint: Blueprint, ranks: int) -> tuple[list[Weights], Weights]:
    """Those that are gathered in turn, and what stays whole during a step."""
    layers = [padded(weights, ranks) for weights in blueprint.layer_weights]
    embeddings, head = padded(blueprint.embeddings, ranks), padded(blueprint.head, ranks)
    return (layers, embeddings | head) if blueprint.is_tied else ([embeddings, *layers, head], Weights())


def _replicated(blueprint: Blueprint, stage: Stage, held: Weights, choice: Choice, moments: int) -> State:
    gradients = size(held, trained=True)
    stepped = held if stage.layers.start == 0 else held - stage.tied
    # DDP's buckets stay, and a backward that does not fill them makes gradients of its own.
    accumulates = choice.micro_batches > 1 or blueprint.recipe.is_online
    buffers = gradients if accumulates and choice.pp == 1 and choice.stage_size > 1 else 0
    if not has_masters(stepped):
        return State(size(held), gradients, moments * elements(stepped, trained=True), buffers, size(stage.tied, True))
    counts, loads = [one.elements for one in stepped.elements() if one.is_trained], Counter[int]()
    for count, owner in zip(counts, deal_by_cost(counts, choice.stage_size), strict=True):
        loads[owner] += count
    return State(size(held), gradients, (4 + moments) * max(loads.values()), buffers, 4 * max(counts))


def _fsdp(blueprint: Blueprint, held: Weights, ranks: int, moments: int) -> State:
    whole, itemsize = padded(held, ranks), compute_itemsize(blueprint)
    shard = elements(whole, trained=True) // ranks
    units, root = fsdp_units(blueprint, ranks)
    totals, trained = ([0, *(elements(unit, which) for unit in units), 0] for which in (None, True))
    # In a unit's backward it is whole, with its gradient, and so is the next. The last one's fp32 gradient is leaving.
    gathered = max(
        itemsize * (totals[unit] + trained[unit] + totals[unit - 1]) + 4 * max(trained[unit : unit + 2])
        for unit in range(1, len(units) + 1)
    )
    weights = 4 * shard + size(whole, trained=False) // ranks
    return State(weights, 4 * shard, moments * shard, gathered + itemsize * elements(root), 0)


def _zero(blueprint: Blueprint, held: Weights, choice: Choice, moments: int) -> State:
    level, ranks, itemsize = int(choice.sharding[-1]), choice.stage_size, compute_itemsize(blueprint)
    total, trained = elements(held), elements(held, trained=True)
    shard = -(-trained // ranks)
    largest = max(one.elements for one in held)
    weights = -(-total // ranks) if level == 3 else total
    buffers = _ZERO_BUCKET
    if level == 3:  # it gathers a module at a time, keeps some for backward, and copies a gradient to scatter it
        buffers += blueprint.largest_module + min(total, _ZERO3_GROUP) + min(largest, trained)
    return State(
        weights=itemsize * weights,
        gradients=itemsize * (trained if level == 1 else shard),
        optimizer=(4 + moments) * shard,
        buffers=itemsize * buffers,
        updating=4 * min(shard, _ZERO3_GROUP + largest) if level == 3 else (4 + itemsize) * shard,
    )
