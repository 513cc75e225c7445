"""The memory of a step through all of a stage's layers, from the dry run of one of each kind."""

from math import prod
from typing import NamedTuple

from seqshard.patches.levers import Levers
from seqshard.plan.blueprint import Blueprint
from seqshard.plan.dry_run import EMBEDDINGS, HEAD, LAST_NORM, DryRuns, Stretch, Trace
from seqshard.plan.settings import Choice


class StepMemory(NamedTuple):
    """In bytes. The first two peak at different moments, so `peak` may be less than their sum."""

    activations: int
    head: int
    peak: int
    host: int


def step_memory(runs: DryRuns, length: int, choice: Choice, stage: int = 0) -> StepMemory:
    blueprint, trace = runs.blueprint, runs.trace(length, choice)
    layers, is_last = blueprint.stages(choice.pp)[stage].layers, stage == choice.pp - 1
    kinds = [blueprint.kinds[layer] for layer in layers]
    offloaded = Levers(offload_activations=choice.offload).offloaded_layers(len(kinds), backward_follows=is_last)
    # What a layer leaves for its backward is all that goes to the host. The 0 at the end is for the layer before all.
    parked = [trace.forward[kind].kept * (place < offloaded) for place, kind in enumerate(kinds)] + [0]
    copies = [_autocast_copies(runs, choice, layer) for layer in layers]
    course = _Course()

    course.take(trace.forward[EMBEDDINGS])
    for place, kind in enumerate(kinds):
        course.live += copies[place]
        course.take(trace.forward[kind])
        course.live -= parked[place - 1]  # a layer late
    course.live -= parked[-2]
    head = at_head = 0
    if is_last:
        course.take(trace.forward[LAST_NORM])
        forward, backward = trace.forward[HEAD], trace.backward[HEAD]
        head, waiting = max(forward.peak, forward.kept + backward.peak), course.live + forward.kept - sum(copies)
        at_head = max(course.live + forward.peak, waiting + backward.peak)
        course.live = waiting + backward.kept
        course.take(trace.backward.get(LAST_NORM, Stretch()))
    else:
        waiting = course.live - sum(copies)
        course.live = waiting + state_size(blueprint, trace)  # its gradient

    course.live += parked[-2]
    for place in reversed(range(len(kinds))):
        course.live += parked[place - 1]  # a layer ahead
        course.take(trace.backward.get(kinds[place], Stretch()))
    if stage == 0:
        course.take(trace.backward.get(EMBEDDINGS, Stretch()))

    # With fewer micro-batches than stages, all forwards come first. Otherwise a backward follows each.
    in_flight = choice.micro_batches if choice.micro_batches < choice.pp else choice.pp - stage
    others = (in_flight - 1) * waiting
    return StepMemory(others + course.peak, head, others + max(course.peak, at_head), in_flight * sum(parked))


def state_size(blueprint: Blueprint, trace: Trace) -> int:
    """Of what one stage hands to the next. Under autocast it travels in fp32."""
    recipe, width = blueprint.recipe, prod(blueprint.family.streams(blueprint.decoder.config))
    is_half = recipe.train.mixed_precision == "none" and recipe.model.dtype == "bfloat16"
    return trace.tokens * width * (2 if is_half else 4)


class _Course:
    live = peak = 0

    def take(self, stretch: Stretch) -> None:
        self.peak = max(self.peak, self.live + stretch.peak)
        self.live += stretch.kept


def _autocast_copies(runs: DryRuns, choice: Choice, layer: int) -> int:
    """Autocast keeps its copies of trained fp32 weights until the forward ends. Unless checkpointed, they are saved."""
    if not choice.checkpointing or not runs.autocasts() or runs.computes_in_half(choice):
        return 0
    weights = runs.blueprint.layer_weights[layer].items()
    return sum(
        2 * one.elements * count
        for one, count in weights
        if one.is_trained and one.itemsize == 4 and len(one.shape) == 2
    )
