"""Decide what a rank holds during a rollout: gathered weights or their shards, and a full KV cache or a shard of it."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch.distributed.fsdp import FSDPModule

from seqshard.errors import BatchError
from seqshard.notices import say_once
from seqshard.parallel.devices import free_memory
from seqshard.parallel.sync import from_all_ranks
from seqshard.rollout.footprint import USABLE, Footprint, Workload, may_be_long
from seqshard.rollout.gathering import gathered, gathered_bytes, runs_alone
from seqshard.rollout.inputs import Prompt
from seqshard.rollout.runner import Runner

_LARGEST_BATCH = 1024
_NO_ROOM = (
    "The full weights do not fit beside a rollout's KV cache, so they are gathered for each token, which is slow. "
    "Make room with fewer samples or new tokens, a larger sp or an offloaded optimizer, or sample with vLLM."
)


def check_choices(**choices: Any) -> None:
    for name, value in choices.items():
        if not isinstance(value, bool | None):
            raise BatchError(f"{name} must be True, False, or None to decide by memory, not {value!r}.")


def place(runner: Runner, prompts: list[Prompt], work: Workload, gather_weights: bool | None) -> set[Prompt]:
    """Gives the prompts whose KV cache is to stay sharded.

    It is a collective of the ranks that share weights. Afterwards they may no longer be `runner.in_lockstep`.
    """
    lengths, sp = [len(prompt.tokens) for prompt in dict.fromkeys(prompts)], runner.mesh.sp_size
    if runner.in_lockstep:
        _gather_weights(runner, lengths, work, gather_weights)
    if sp == 1 or not runner.anyone(may_be_long(lengths) if work.shard_cache is None else work.shard_cache):
        return set()
    sizes = _footprint(runner)
    with runner.sync():
        if work.shard_cache and sizes.unshardable:
            raise BatchError(
                f"{type(runner.model).__name__} has {sizes.unshardable} layers, whose KV cache seqshard cannot shard. "
                "Leave shard_cache out."
            )
    return {prompt for prompt in prompts if sizes.is_sharded(len(prompt.tokens), work, sp)}


def batch_size(runner: Runner, prompts: list[Prompt], work: Workload, may_grow: bool) -> int:
    """`work`'s, or if it `may_grow` the most that fit in half of the free memory. A collective, as `place` is.

    A step costs a GPU little more for many samples than for few. Sizes double, so that a rerun finds the same one.
    """
    is_limited = may_grow and len(prompts) * work.num_samples > work.max_batch_size
    if not runner.anyone(is_limited):
        return work.max_batch_size
    # With a `device_map`, the fullest device decides.
    others = {weight.device for weight in runner.root.parameters() if weight.device.type == runner.device.type}
    footprint, room = _footprint(runner), min(map(free_memory, {runner.device, *others})) / 2
    lengths, size = [len(prompt.tokens) for prompt in prompts], work.max_batch_size
    while is_limited and size < _LARGEST_BATCH:
        if footprint.peak(lengths, work._replace(max_batch_size=2 * size), runner.mesh.sp_size) > room:
            break
        size *= 2
    return min(from_all_ranks(size, runner.mesh.sp_group))


def _gather_weights(runner: Runner, lengths: list[int], work: Workload, wish: bool | None) -> None:
    size = gathered_bytes(runner.root)
    room = USABLE * free_memory(runner.mesh.device) - size
    *wishes, is_short, has_shards = runner.largest(*(wish is one for one in (None, False, True)), room < 0, size)
    if sum(wishes) > 1:
        raise BatchError("The ranks differ in gather_weights, but they share weights. Pass the same value on all.")
    if not has_shards or wish is False:
        return
    if is_short and not wish:
        say_once(_NO_ROOM)
        return
    with ExitStack() as stack:
        gather = partial(stack.enter_context, gathered(runner.root))
        if isinstance(runner.root, FSDPModule):  # it sets its units up in its first forward
            runner.in_forward(gather)
        else:
            gather()
        # Only a forward shows what the layers keep, and before this it would have gathered the weights once more.
        is_short = _footprint(runner).peak(lengths, work, runner.mesh.sp_size) > room and not wish
        # A hook may have sharded the weights again after that forward.
        is_short, talks = runner.largest(is_short, not runs_alone(runner.root))
        if is_short:
            say_once(_NO_ROOM)
            return
        runner.exits.enter_context(stack.pop_all())
    if not talks and runner.mesh.ep_size == 1:
        runner.leave_lockstep()


def _footprint(runner: Runner) -> Footprint:
    return Footprint(runner.template(), runner.model.config.get_text_config())
