"""A model's training step, as one contender takes it."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.harness import ranks
from benchmarks.harness.agreement import Limits, Outcome
from benchmarks.harness.counters import Mark, Stage, peak_bytes, saved_bytes, stages_of

Batch = dict[str, Tensor]
LIMITS = Limits(2e-3, 8e-2) if ranks.ON_GPU else Limits(1e-6, 5e-5)
STAGES = ("the layers' forward", "the head", "the layers' backward", "the embedding's backward")


def model_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch, use_cache=False, return_dict=True).loss


@dataclass
class Contender:
    model: Any
    sharded: bool = False
    """Then its gradients are right once they are averaged over the ranks."""
    loss: Callable[[Any, Batch], Tensor] = model_loss
    patches: Callable[[], AbstractContextManager[object]] = nullcontext
    """What its library changes for the whole process. That lasts for one step, so the others never see it."""

    def forward(self, batch: Batch) -> Tensor:
        with self.patches():
            return self.loss(self.model, batch)

    def step(self, batch: Batch, after_forward: Mark = lambda: None, keep_gradients: bool = False) -> Tensor:
        if not keep_gradients:
            self.model.zero_grad()
        with self.patches():
            loss = self.loss(self.model, batch)
            after_forward()
            loss.backward()
        return loss.detach()

    def outcome(self, batch: Batch) -> Outcome:
        return self._taken(self.step(batch))

    def saved_bytes(self, batch: Batch) -> int:
        """On the rank that has most."""
        return max(ranks.gather(saved_bytes(lambda: self.forward(batch), self.model.parameters())))

    def peak_outcome(self, batch: Batch) -> tuple[Outcome, int]:
        """With this rank's most bytes, beyond the weights and their gradients."""
        losses = []
        self._allocate_gradients()
        peak = peak_bytes(lambda: losses.append(self.step(batch, keep_gradients=True)))
        return self._taken(losses[0]), peak

    def staged_outcome(self, batch: Batch) -> tuple[Outcome, list[Stage]]:
        """With this rank's bytes in each of a Llama's `STAGES`, beyond the weights and their gradients."""
        decoder, losses = self.model.model, []
        self._allocate_gradients()

        def work(mark: Mark) -> None:
            def mark_backward(module: nn.Module, inputs: Any, output: Tensor) -> None:
                output.register_hook(lambda _: mark())

            with (
                decoder.embed_tokens.register_forward_hook(mark_backward),
                decoder.norm.register_forward_hook(mark_backward),
                decoder.norm.register_forward_hook(lambda *_: mark()),
            ):
                losses.append(self.step(batch, keep_gradients=True))

        stages = stages_of(work)
        if len(stages) != len(STAGES):
            raise RuntimeError(f"The step had {len(stages)} stages, not {len(STAGES)}, so they cannot be compared.")
        return self._taken(losses[0]), stages

    def _allocate_gradients(self) -> None:
        for weight in self.model.parameters():
            weight.grad = torch.zeros_like(weight)

    def _taken(self, loss: Tensor) -> Outcome:
        gradients = [weight.grad for weight in self.model.parameters() if weight.requires_grad]
        self.model.zero_grad()
        if self.sharded:
            average_(gradients)
        return Outcome(loss, gradients)


def average_(gradients: list[Tensor]) -> None:
    for gradient in gradients if ranks.SIZE > 1 else ():
        dist.all_reduce(gradient.div_(ranks.SIZE))


def twin(model: nn.Module) -> Any:
    """Another instance with the very same weights, so that each contender adds no memory."""
    return copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
