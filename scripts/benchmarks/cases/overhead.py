"""seqshard's own time in a Llama step at sp=1: all but the stock modules, the attention kernels and the head's sums.

Two steps differ by more than 2% from noise alone, so it is timed within one. The clock runs for the whole forward
except in those parts, and in backward for each autograd node that was made while it ran. On a GPU each reading waits
for the device, so the figure also holds the host's time that a real step hides.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from benchmarks.harness import llama, ranks
from benchmarks.harness.agreement import OURS
from benchmarks.harness.contender import Batch, Contender, twin
from benchmarks.harness.counters import is_attention_kernel
from benchmarks.harness.llama import STOCK
from benchmarks.harness.report import Report
from benchmarks.harness.timing import Spread
from seqshard import token_wise
from seqshard.loss import linear_cross_entropy
from seqshard.patches.attention import ATTENTION_NAME

BARE = "stock decoder, fused head"


class OwnClock(TorchDispatchMode):
    """As a dispatch mode, it leaves out the attention kernels."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds = 0.0
        self.nodes: set[int] = set()
        self._started: tuple[float, int] | None = None

    def start(self, *_: Any) -> None:
        ranks.synchronize()
        self._started = time.perf_counter(), torch.autograd._get_sequence_nr()

    def stop(self, *_: Any) -> None:
        ranks.synchronize()
        if self._started is None:
            raise RuntimeError("One stock module ran within another, so seqshard's own time cannot be told apart.")
        (since, first_node), self._started = self._started, None
        self.seconds += time.perf_counter() - since
        self.nodes.update(range(first_node, torch.autograd._get_sequence_nr()))

    def resume(self, *_: Any) -> None:
        self.__enter__()
        self.start()

    def pause(self, *_: Any) -> None:
        self.stop()
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not is_attention_kernel(op):
            return op(*args, **(kwargs or {}))
        self.stop()
        result = op(*args, **(kwargs or {}))
        self.start()
        return result


@contextmanager
def clocked(model: Any, clock: OwnClock) -> Iterator[None]:
    def attention(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        clock.resume()
        result = function(*args, **kwargs)
        clock.pause()
        return result

    decoder = model.model
    with ExitStack() as stack:
        for module in (decoder.embed_tokens, decoder.rotary_emb, *decoder.layers, decoder.norm, model.lm_head):
            stack.enter_context(module.register_forward_pre_hook(token_wise(clock.stop)))
            stack.enter_context(module.register_forward_hook(token_wise(clock.start)))
        ALL_ATTENTION_FUNCTIONS[ATTENTION_NAME] = partial(attention, ALL_ATTENTION_FUNCTIONS[ATTENTION_NAME])
        stack.callback(ALL_ATTENTION_FUNCTIONS.__delitem__, ATTENTION_NAME)
        yield


def own_seconds(ours: Contender, batch: Batch, clock: OwnClock) -> tuple[float, float]:
    """In forward, and in backward."""
    ours.model.zero_grad()
    clock.seconds, clock.nodes = 0.0, set()
    clock.start()
    loss = ours.forward(batch)
    clock.stop()
    forward, waiting, seen = clock.seconds, [loss.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
            if node._sequence_nr() in clock.nodes:
                node.register_prehook(clock.resume)
                node.register_hook(clock.pause)
    loss.backward()
    return forward, clock.seconds - forward


def bare_loss(model: Any, batch: Batch) -> Tensor:
    hidden = model.model(input_ids=batch["input_ids"], use_cache=False).last_hidden_state.squeeze(0)
    return linear_cross_entropy(hidden, model.lm_head.weight, F.pad(batch["labels"][0, 1:], (0, 1), value=-100))


def run(settings: SimpleNamespace, report: Report) -> None:
    stock, batch = llama.make_model(settings), llama.make_batch(settings.vocabulary, settings.tokens)
    contenders = {OURS: llama.ours(stock), BARE: Contender(twin(stock), loss=bare_loss), STOCK: Contender(stock)}
    turns = llama.time_lone_steps(
        report, "Full steps", contenders, batch, contenders[STOCK].outcome(batch), settings.rounds
    )

    ours, clock = contenders[OURS], OwnClock()
    with clocked(ours.model, clock):
        # With a new hook on the head, seqshard checks the model again.
        _, *own = (own_seconds(ours, batch, clock) for _ in range(1 + settings.rounds))
    forward, backward = 100 * torch.tensor(own).T / turns[OURS].median()
    parts = {"forward": forward, "backward": backward, "both": forward + backward}
    report.table("seqshard's own time", {name: {"% of a step": Spread.of(shares)} for name, shares in parts.items()})
    report.target("seqshard's own time, in % of a step,", Spread.of(parts["both"]), "under", 2)
