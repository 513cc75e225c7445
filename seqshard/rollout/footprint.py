"""The memory that a rollout takes on a rank, beside the weights. `generate` and `plan` both decide by this."""

from collections import Counter
from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from seqshard.mixers.base import Mixer, State

# A KV cache grows by a quarter at a time.
_SPARE = 1.25
# Of a step's logits, in fp32: themselves, their log-probs, and what filters and samples those.
_LOGIT_COPIES = 4


class Workload(NamedTuple):
    """The arguments of `generate` that decide its memory."""

    num_samples: int
    max_new_tokens: int
    max_batch_size: int
    max_prefill_tokens: int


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

    def __init__(self, state: State, config: Any, itemsize: int) -> None:
        tensors = ((layer.mixer, name, one) for layer in state for name, one in layer.tensors.items())
        self._entries = Counter(_Entry(mixer, name, tuple(one.shape), one.itemsize) for mixer, name, one in tensors)
        self._vocabulary, self._activations = config.vocab_size, itemsize * _activations(config)

    def state(self, tokens: int) -> int:
        """The KV cache and the recurrent state of one sequence."""
        return sum(count * entry.nbytes(tokens) for entry, count in self._entries.items())

    def peak(self, lengths: Sequence[int], work: Workload, sp: int) -> int:
        """For prompts of these `lengths`."""
        if not lengths:
            return 0
        rows = min(work.max_batch_size, -(-len(lengths) * work.num_samples // sp))
        prefilled = min(sum(lengths), max(work.max_prefill_tokens * sp, *lengths))
        prompts = tokens = 0
        for length in sorted(lengths, reverse=True)[:rows]:
            if tokens < prefilled:
                prompts, tokens = prompts + self.state(length), tokens + length
        own = rows * int(_SPARE * self.state(work.max_new_tokens))
        return prompts + own + max(self._activations * -(-prefilled // sp), 4 * _LOGIT_COPIES * rows * self._vocabulary)


def _activations(config: Any) -> int:
    """An estimate of the elements that a token has alive within a layer, without gradients."""

    def size(name: str) -> int:
        value = getattr(config, name, None)
        return max(value) if isinstance(value, list | tuple) and value else value if isinstance(value, int) else 0

    hidden, dense = size("hidden_size"), size("intermediate_size") or 4 * size("hidden_size")
    routed = size("num_experts_per_tok") * ((size("moe_intermediate_size") or dense) + hidden)
    return 8 * hidden + 3 * max(dense, routed)
