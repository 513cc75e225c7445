"""The part of `Trainer` that watches for faults, and saves on SIGTERM."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqshard.trainer.checkpoints.trainer import CheckpointingTrainer
from seqshard.trainer.faults.finite import FiniteCheck
from seqshard.trainer.faults.memory import explain_memory, plan_command
from seqshard.trainer.faults.messages import what_is_kept
from seqshard.trainer.faults.signals import Terminated, sigterm_came, sigterm_held
from seqshard.trainer.faults.watch import Watch, watched


class _Stop(BaseException):
    """Leaves Trainer's loops between two steps, on all ranks at once."""


class WatchingTrainer(CheckpointingTrainer):
    _longest_batch: int
    _may_leave_evaluation = False
    _finite: FiniteCheck

    def _plan_command(self) -> str:
        return plan_command(self.mesh.device, self.model.config.name_or_path, self._longest_batch)

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        try:
            super()._move_model_to_device(model, device)
        except torch.OutOfMemoryError as error:
            plan = plan_command(device, model.config.name_or_path)
            raise torch.OutOfMemoryError(explain_memory(error, plan)) from error

    @contextmanager
    def _watched(self) -> Iterator[Watch]:
        # The script's own handler runs once the watch has ended, which would give it only a few seconds.
        with sigterm_held() as raise_if_signalled, watched(self._plan_command) as watch:
            watch.what_is_kept = partial(what_is_kept, Path(self.args.output_dir))
            yield watch
            raise_if_signalled()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._finite = FiniteCheck(self._weights, lambda: self.state.global_step + 1)
        self.accelerator.backward = self._finite
        try:
            with self._watched():
                with suppress(_Stop):
                    return super().train(*args, **kwargs)
                self.is_in_train = False
                self._save_unsaved_steps()
                raise Terminated(f"Stopped by SIGTERM after step {self.state.global_step}.")
        finally:
            del self.accelerator.backward

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with watched(self._plan_command):
            return super().evaluate(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with self._watched() as watch:
            super().save_model(output_dir, _internal_call)
            if not self.is_in_train:
                watch.what_is_kept = lambda: f"The model is saved in {output_dir or self.args.output_dir}."

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | float | None = None) -> Tensor | float:
        """Trainer asks just before the optimizer's step."""
        norm = self._weights.clip_gradients(torch.inf) if grad_norm is None else grad_norm
        self._finite.check(0.0 if norm is None else norm)  # DeepSpeed may be told to compute none
        return norm

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if self._can_save_now():
            is_due = self._is_time_to_save() and not self.control.should_training_stop
            if self._stop_on_sigterm(wants_save=is_due):
                self._save_unsaved_steps()

    def _can_save_now(self) -> bool:
        """Between two steps: whether a checkpoint would hold all that the next one needs."""
        return True

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """An evaluation may outlast the time left after SIGTERM. It is dropped, unless its result steers the run."""
        self._may_leave_evaluation = self.args.metric_for_best_model is None
        try:
            with torch.random.fork_rng(devices=[]):  # at pp > 1 each forward draws a number
                return super()._evaluate(*args, **kwargs)
        finally:
            self._may_leave_evaluation = False

    def _count_prediction_step(self) -> None:
        self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)  # type: ignore[has-type]
        if self._may_leave_evaluation:
            self._stop_on_sigterm()

    def _stop_on_sigterm(self, wants_save: bool = False) -> bool:
        """Every rank must make this call, and all stop if one has had the signal.

        Gives whether any rank `wants_save`, which travels with the signal because the ranks' clocks differ.
        """
        dist.all_reduce(votes := torch.tensor([int(sigterm_came()), int(wants_save)], device=self.mesh.device))
        signalled, wanted = votes.tolist()
        if signalled:
            raise _Stop
        return wanted > 0
