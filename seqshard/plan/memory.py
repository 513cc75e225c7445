"""All that the fullest rank holds."""

from typing import NamedTuple

from seqshard.plan.activations import state_size, step_memory
from seqshard.plan.dry_run import DryRuns
from seqshard.plan.settings import Choice, Cluster, rows_of
from seqshard.plan.state import rank_state

# Every rank has the whole batch's ids, labels and positions, and the layout's slots, in int64.
_BATCH_BYTES = 32


class Memory(NamedTuple):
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
    stage: int

    @property
    def total(self) -> int:
        held = self.weights + self.gradients + self.optimizer + self.buffers + self.reserve
        return held + self.activations + self.head - self.not_at_once


def rank_memory(runs: DryRuns, cluster: Cluster, length: int, choice: Choice) -> Memory:
    blueprint, stages = runs.blueprint, []
    batches = _BATCH_BYTES * length * rows_of(blueprint.recipe) * choice.micro_batches
    # States and their gradients, each on its way in and on its way out.
    messages = 4 * state_size(blueprint, runs.trace(length, choice)) if choice.pp > 1 else 0
    for index, stage in enumerate(blueprint.stages(choice.pp)):
        state, step = rank_state(blueprint, stage, choice), step_memory(runs, length, choice, index)
        buffers = batches + max(state.buffers + messages, state.updating - step.peak)
        apart = step.activations + step.head - step.peak
        stages.append(
            Memory(*state[:3], step.activations, step.head, buffers, cluster.reserve, apart, step.host, index)
        )
    ranks = [memory.host for memory in stages for _ in range(choice.stage_size)]
    host = max(
        sum(ranks[first : first + cluster.gpus_per_node]) for first in range(0, len(ranks), cluster.gpus_per_node)
    )
    return max(stages, key=lambda memory: memory.total)._replace(host=host)


def least_memory(runs: DryRuns, cluster: Cluster, choice: Choice) -> int:
    """What the fullest rank needs at any length. It takes no dry run."""
    states = (rank_state(runs.blueprint, stage, choice) for stage in runs.blueprint.stages(choice.pp))
    return cluster.reserve + max(sum(state[:3]) + max(state.buffers, state.updating) for state in states)
