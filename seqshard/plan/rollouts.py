"""What a rank holds beside its weights and optimizer state while it samples, by the rules of `generate`."""

from bisect import bisect_left
from functools import partial
from typing import NamedTuple

from seqshard.plan.choices import Choice
from seqshard.plan.dry_run import EMBEDDINGS, DryRuns
from seqshard.rollout.footprint import Workload


class Rollout(NamedTuple):
    """In bytes."""

    peak: int
    """The KV cache, with a prefill's activations or a step's logits."""
    prompt_cache: int
    """Of one longest prompt, on all ranks together."""
    shards_cache: bool


def rollout_of(runs: DryRuns, length: int, choice: Choice) -> Rollout | None:
    """For rows of up to `length` tokens. None unless the built-in engine samples."""
    recipe = runs.meta_model.recipe
    if not recipe.is_online or recipe.vllm.url is not None:
        return None
    footprint, trace = runs.footprint(choice), runs.trace(length, choice)
    work = Workload(recipe.rl.num_samples, min(recipe.rl.max_new_tokens, length - 1))
    work = work._replace(max_batch_size=recipe.rl.decode_batch_size or work.max_batch_size)
    longest, count = length - work.max_new_tokens, recipe.train.batch_size * choice.micro_batches
    is_sharded = partial(footprint.is_sharded, work=work, sp=choice.sp)
    # Shorter prompts may take more, as a rank holds all of their cache.
    unsharded = max(bisect_left(range(1, longest + 1), True, key=is_sharded), 1)
    # The dry run knows of tiles, but its layers may also keep tensors for a backward.
    layer = max(trace.forward[kind].peak for kind in set(runs.meta_model.kinds)) + trace.forward[EMBEDDINGS].kept
    activations = min(layer // trace.tokens, footprint.activations)
    peak = max(footprint.peak([one] * count, work, choice.sp, activations) for one in {longest, unsharded})
    return Rollout(peak, footprint.state(longest), is_sharded(longest))
