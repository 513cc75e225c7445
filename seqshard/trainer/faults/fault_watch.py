"""The part of `Trainer` that watches for faults, and saves on SIGTERM."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqshard.errors import CheckpointError, first_line
from seqshard.parallel.pipeline import from_all_stages
from seqshard.trainer.checkpoints.checkpointer import CheckpointingTrainer
from seqshard.trainer.faults.callers import SaveCall
from seqshard.trainer.faults.finite import FiniteCheck
from seqshard.trainer.faults.reporting import explain_memory, plan_command, what_is_kept
from seqshard.trainer.faults.signals import (
    Terminated,
    rescue_on_error,
    rescue_on_sigterm,
    sigterm_came,
    sigterm_held,
    sigterm_is_held,
)
from seqshard.trainer.faults.watch import Watch, say, watched


class _Stop(BaseException):
    """Leaves Trainer's loops between two steps, on all ranks at once."""


class WatchingTrainer(CheckpointingTrainer):
    _longest_batch: int
    _may_leave_evaluation = False
    _finite: FiniteCheck
    _is_saved_by_caller = False
    """A recipe holds SIGTERM itself, and calls `save_model` on all ranks right after `train`."""
    _has_unsaved_steps = False
    """Between a `train` whose last step has no checkpoint, and a `save_model` on all ranks."""
    _needs_rescue = False
    """On rank 0 during that time, until it has written a model."""
    _last_weights: dict[str, Tensor] | None = None
    """On rank 0 during that time, if it holds only a part of the model: all of it, on the host."""

    def _plan_command(self) -> str:
        return plan_command(self.mesh.device, self.model.config.name_or_path, self._longest_batch)

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        try:
            super()._move_model_to_device(model, device)
        except torch.OutOfMemoryError as error:
            plan = plan_command(device, model.config.name_or_path)
            raise torch.OutOfMemoryError(explain_memory(error, plan)) from error

    @contextmanager
    def _watched(self, is_alone: bool = False) -> Iterator[Watch]:
        # The script's own handler runs once the watch has ended, which would give it only a few seconds.
        with sigterm_held() as raise_if_signalled, watched(self._plan_command, is_alone) as watch:
            watch.what_is_kept = lambda: what_is_kept(Path(self.args.output_dir), self._run_id) if self._run_id else ""
            yield watch
            raise_if_signalled()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._finite = FiniteCheck(self._weights, lambda: self.state.global_step + 1)
        self.accelerator.backward = self._finite
        self._is_saved_by_caller = sigterm_is_held()
        try:
            with self._watched():
                self._stop_guarding()
                with suppress(_Stop):
                    output = super().train(*args, **kwargs)
                    if self.state.global_step > self._saved_step and not self._is_saved_by_caller:
                        self._guard_unsaved_steps()
                    return output
                self.is_in_train = False
                self._save_unsaved_steps()
                raise Terminated(f"Stopped by SIGTERM after step {self.state.global_step}.")
        finally:
            del self.accelerator.backward

    def _guard_unsaved_steps(self) -> None:
        """From here until `save_model` the ranks are in the script's hands, so rank 0 must be able to save alone."""
        if not self._weights.is_on_each_rank:
            size = sum(from_all_stages(self._weights.saved_bytes(), self.mesh))
            dist.broadcast_object_list(fits := [2 * size < psutil.virtual_memory().available], 0)
            state = self._weights.gathered() if fits[0] else None
            self._last_weights = state if self.args.should_save else None
        self._has_unsaved_steps, self._needs_rescue = True, self.args.should_save
        rescue_on_sigterm(self._rescue)
        rescue_on_error(self._rescue)

    def _stop_guarding(self) -> None:
        self._has_unsaved_steps, self._needs_rescue, self._last_weights = False, False, None
        rescue_on_sigterm(None)

    def _can_save_alone(self) -> bool:
        return self._weights.is_on_each_rank or self._last_weights is not None

    def _rescue(self) -> None:
        """Talks to no other rank. The script may have saved in `output_dir` itself, by other means."""
        if self._needs_rescue and self._can_save_alone():
            self._export_alone(folder := self._unused_folder(), self._last_weights)
            say(f"The run ends before save_model, so the model of step {self.state.global_step} is saved in {folder}.")

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if not self._has_unsaved_steps:
            with watched(self._plan_command):
                return super().evaluate(*args, **kwargs)
        self._may_leave_evaluation = True
        try:
            with self._watched() as watch:
                with suppress(_Stop):
                    return super().evaluate(*args, **kwargs)
                dist.broadcast_object_list(folder := [self._unused_folder()], 0)
                self._save_together(folder[0], watch)
                raise Terminated(f"Stopped by SIGTERM after step {self.state.global_step}.")
        finally:
            self._may_leave_evaluation = False

    def _save_final(self, folder: Path) -> None:
        if not dist.is_initialized():  # the script has closed the process group
            if self.args.should_save:
                self._save_alone(folder)
            return
        if self._is_saved_by_caller:
            with self._watched() as watch:
                self._save_together(folder, watch)
            return
        call = SaveCall(self.state.global_step, folder)
        if not self.args.should_save and not call.join():
            return
        with sigterm_held() as raise_if_signalled:
            is_alone = self.args.should_save and not call.all_come(self._weights.saves_together, self._can_save_alone())
            with self._watched(is_alone) as watch:
                with call.alone() if is_alone else nullcontext():
                    (self._save_alone if is_alone else self._save_together)(folder, watch)
                raise_if_signalled()

    def _save_together(self, folder: Path, watch: Watch) -> None:
        self._last_weights = None  # the script may have changed them since, and they are gathered again
        super()._save_final(folder)
        if not self.is_in_train:
            watch.what_is_kept = lambda: f"The model is saved in {folder}."
            self._stop_guarding()

    def _place_model(self, folder: Path, state: dict[str, Tensor] | None, name: str | None) -> None:
        self._needs_rescue = False
        try:
            super()._place_model(folder, state, name)
        except (OSError, CheckpointError) as error:
            is_other_disk = error.__cause__ is not None and not folder.is_relative_to(self.args.output_dir)
            if not self._has_unsaved_steps or not (isinstance(error, OSError) or is_other_disk):
                raise
            super()._place_model(spare := self._unused_folder(), state, name)
            raise CheckpointError(
                f"The model cannot be saved in {folder} ({first_line(error)}), so it is saved in {spare}."
            ) from error

    def _save_alone(self, folder: Path, watch: Watch | None = None) -> None:
        if is_saved := self._can_save_alone():
            self._export_alone(folder, self._last_weights)
        if is_saved and not self.is_in_train:
            # The other ranks do not know of this save, and all must agree on `_has_unsaved_steps`.
            rescue_on_sigterm(None)
            if watch is not None:
                as_left = "" if self._weights.is_on_each_rank else ", as train() left it,"
                watch.what_is_kept = lambda: f"The model{as_left} is saved in {folder}."
        if not self._weights.is_on_each_rank:
            raise CheckpointError(
                "save_model was called on rank 0, and the other ranks did not call it, but the weights are held as "
                f"{self._weights}, so all must help to collect them. Call it on every rank: only rank 0 writes."
            )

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
