"""The memory that a rollout takes on a rank, beside the weights. `generate` and `plan` both decide by this."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import prod
from typing import Any, NamedTuple

from seqshard.mixers.base import Mixer, State
from seqshard.mixers.sharding import is_sharded

BATCH_SIZE, PREFILL_TOKENS = 64, 32_768
USABLE = 0.9
"""The share of the free memory that a rollout plans to fill. The rest is for fragments and kernels' workspace."""
LARGEST_UNSHARDED = 4 * 2**30
"""Of one prompt's KV cache, in bytes. A GPU reads that in 1 to 2 ms, about what an all-gather in each layer costs."""
# In bytes of KV cache. DeepSeek-V3 keeps 5 MB.
_MOST_FOR_A_TOKEN = 2**23
# A KV cache grows by a quarter at a time.
_SPARE = 1.25
# Where prompts come and go, a stack of them is cut down only once half of its places are free.
_SPARE_PROMPTS = 1.5
# Of a step's logits, in fp32: themselves, their log-probs, and what filters and samples those. `top_p` sorts them all.
_LOGIT_COPIES = 8


class Workload(NamedTuple):
    """The arguments of `generate` that decide its memory."""

    num_samples: int
    max_new_tokens: int
    max_batch_size: int = BATCH_SIZE
    max_prefill_tokens: int = PREFILL_TOKENS
    shard_cache: bool | None = None
    speculative_tokens: int = 0


class _Entry(NamedTuple):
    mixer: Mixer
    name: str
    shape: tuple[int, ...]
    itemsize: int

    def nbytes(self, tokens: int) -> int:
        sizes = map(self.mixer.lengths(tokens).get, self.mixer.axes[self.name], self.shape)
        return self.itemsize * prod(sizes)


class Footprint:
    """Of one model, from its `state` after any number of tokens, and its text decoder's `config`."""

    def __init__(self, state: State, config: Any) -> None:
        tensors = ((layer.mixer, name, one) for layer in state for name, one in layer.tensors.items())
        self._entries = Counter(_Entry(mixer, name, tuple(one.shape), one.itemsize) for mixer, name, one in tensors)
        itemsize = min((entry.itemsize for entry in self._entries), default=4)
        self._vocabulary, self.activations = config.vocab_size, itemsize * _activations(config)
        """An estimate for each token of a prefill."""

    @property
    def unshardable(self) -> str | None:
        """The kind of a mixer whose state grows with the tokens, and cannot be sharded."""
        grows = (entry for entry in self._entries if entry.nbytes(2**41) > entry.nbytes(2**40))
        return next((entry.mixer.kind for entry in grows if not is_sharded(entry.mixer, entry.name)), None)

    def state(self, tokens: int, shards: int = 1, *, of_prompt: bool = True) -> int:
        """One prompt's or sample's KV cache, or a shard of it, and its recurrent state."""
        return sum(
            count * one.nbytes(tokens) // (shards if is_sharded(one.mixer, one.name, of_prompt=of_prompt) else 1)
            for one, count in self._entries.items()
        )

    def is_sharded(self, length: int, work: Workload, sp: int) -> bool:
        """Whether a prompt's KV cache stays sharded over the SP group."""
        if sp == 1 or work.shard_cache is not None:
            return sp > 1 and bool(work.shard_cache)
        sizes = (count * one.nbytes(length) for one, count in self._entries.items() if is_sharded(one.mixer, one.name))
        return sum(sizes) > LARGEST_UNSHARDED and not self.unshardable

    def peak(self, lengths: Sequence[int], work: Workload, sp: int, activations: int | None = None) -> int:
        """For prompts of these `lengths`. Those with a sharded cache are decoded apart from the others."""
        sharded = {length for length in set(lengths) if self.is_sharded(length, work, sp)}
        peak = partial(self._peak, work, sp, activations or self.activations)
        return max(
            peak([length for length in lengths if length in sharded], shards=sp),
            peak([length for length in lengths if length not in sharded], shards=1),
        )

    def _peak(self, work: Workload, sp: int, activations: int, lengths: list[int], shards: int) -> int:
        if not lengths:
            return 0
        rows = min(work.max_batch_size, -(-len(lengths) * work.num_samples * shards // sp))
        prefilled = min(sum(lengths), max(work.max_prefill_tokens * sp, *lengths))
        held, tokens = list[int](), 0
        # Each slot may have a prompt of its own, and enough wait to fill all the slots again.
        for length in sorted(lengths, reverse=True)[: rows + -(-rows // work.num_samples)]:
            if tokens < prefilled:
                held.append(self.state(length, shards))
                tokens += length
        prompts = int(sum(held) * (_SPARE_PROMPTS if 1 < len(held) < len(lengths) else 1))
        own = rows * int(_SPARE * self.state(work.max_new_tokens, shards, of_prompt=False))
        step = rows * (1 + work.speculative_tokens) * (activations + 4 * _LOGIT_COPIES * self._vocabulary)
        return prompts + own + max(activations * -(-prefilled // sp), step)


def may_be_long(lengths: Sequence[int]) -> bool:
    """Whether any of these prompts could have a sharded cache, in whatever model."""
    return max(lengths, default=0) * _MOST_FOR_A_TOKEN > LARGEST_UNSHARDED


def _activations(config: Any) -> int:
    """An estimate of the elements that a token has alive within a layer, without gradients."""

    def size(name: str) -> int:
        value = getattr(config, name, None)
        return max(value) if isinstance(value, list | tuple) and value else value if isinstance(value, int) else 0

    hidden, dense = size("hidden_size"), size("intermediate_size") or 4 * size("hidden_size")
    routed = size("num_experts_per_tok") * ((size("moe_intermediate_size") or dense) + hidden)
    return 8 * hidden + 3 * max(dense, routed)
