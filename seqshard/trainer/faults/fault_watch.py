"""Watch a trainer's `train`, `evaluate` and `save_model`, so that a fault or SIGTERM loses as little as it can.

During training, SIGTERM saves a checkpoint after the step. Between `train` and `save_model` the ranks are in the
script's hands and may not meet again, so rank 0 is kept able to save the last steps alone.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

from seqshard.errors import CheckpointError, EngineError, RewardError, RolloutError
from seqshard.parallel.sync import from_first_rank
from seqshard.patches.state import shadowed
from seqshard.trainer.checkpoints.checkpointer import Checkpointer
from seqshard.trainer.faults.callers import SaveCall
from seqshard.trainer.faults.finite import FiniteCheck
from seqshard.trainer.faults.reporting import plan_command, what_is_kept
from seqshard.trainer.faults.signals import (
    Terminated,
    rescue_on_error,
    rescue_on_sigterm,
    sigterm_came,
    sigterm_held,
    sigterm_is_held,
)
from seqshard.trainer.faults.watch import Watch, say, watched
from seqshard.trainer.sharding.base import ShardingStrategy
from seqshard.trainer.sharding.collect import Weights


class _Stop(BaseException):
    """Leaves Trainer's loops between two steps, on all ranks at once."""


class FaultWatch:
    """It reads only the public attributes of transformers' Trainer."""

    def __init__(self, trainer: transformers.Trainer, sharding: ShardingStrategy, checkpointer: Checkpointer) -> None:
        self._trainer, self._sharding, self._mesh = trainer, sharding, sharding.mesh
        self._checkpointer, self._exporter = checkpointer, checkpointer.exporter
        self.finite = FiniteCheck(sharding, lambda: trainer.state.global_step + 1)
        self.longest_batch = 0
        """The most tokens that a replica has computed in one forward, which an out-of-memory error plans for."""
        self._may_leave_evaluation = False
        self._is_saved_by_caller = False
        """A recipe holds SIGTERM itself, and calls `save_model` on all ranks right after `train`."""
        self._is_guarding = False
        """Between a `train` whose last step has no checkpoint, and a `save_model` on all ranks."""
        self._last_weights: Weights | None = None
        """On rank 0 during that time, if it holds only a part of the model: a snapshot of all of it."""

    @contextmanager
    def training(self) -> Iterator[None]:
        """Around all of `train`."""
        self._is_saved_by_caller = sigterm_is_held()
        with self.finite.watching(), self._watched():
            self._stop_guarding()
            yield
            if self._checkpointer.has_unsaved_steps and not self._is_saved_by_caller:
                self._start_guarding()

    @contextmanager
    def saving_on_stop(self) -> Iterator[None]:
        """Around the training loop. SIGTERM and a failed reward or engine stop all ranks between two steps."""
        try:
            with suppress(_Stop):
                yield
                return
        except (EngineError, RewardError, RolloutError):
            if self._trainer.args.save_strategy != "no":
                self._checkpointer.save_unsaved_steps()
            raise
        self._trainer.is_in_train = False
        self._checkpointer.save_unsaved_steps()
        raise self._terminated()

    def after_step(self) -> None:
        """Stop on SIGTERM, or save by the clock. Every rank must make this call."""
        is_due = self._checkpointer.is_time_to_save and not self._trainer.control.should_training_stop
        if self._stop_on_sigterm(wants_save=is_due):
            self._checkpointer.save_unsaved_steps()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Around `evaluate`. After `train`, SIGTERM ends it with the unsaved model in a spare folder."""
        if not self._is_guarding:
            with watched(self._plan_command):
                yield
            return
        with self.leaving_evaluation(), self._watched() as watch:
            with suppress(_Stop):
                yield
                return
            self._save_together(from_first_rank(self._checkpointer.ownership.spare_folder()), watch)
            raise self._terminated()

    def leaving_evaluation(self, allowed: bool = True) -> AbstractContextManager[None]:
        """An evaluation may outlast the time left after SIGTERM. Within this it is dropped."""
        return shadowed(self, "_may_leave_evaluation", allowed)

    def after_evaluation_batch(self) -> None:
        """Every rank must make this call."""
        if self._may_leave_evaluation:
            self._stop_on_sigterm()

    def save_model(self, folder: Path) -> None:
        """On all ranks, or on rank 0 alone."""
        is_writer = self._trainer.args.should_save
        if not dist.is_initialized():  # the script has closed the process group
            if is_writer:
                self._save_alone(folder)
            return
        if self._is_saved_by_caller:
            with self._watched() as watch:
                self._save_together(folder, watch)
            return
        call = SaveCall(self._trainer.state.global_step, folder)
        if not is_writer and not call.join():
            return
        with sigterm_held() as raise_if_signalled:
            is_alone = is_writer and not call.all_come(self._sharding.saves_together, self._can_save_alone())
            with self._watched(is_alone) as watch:
                with call.alone() if is_alone else nullcontext():
                    (self._save_alone if is_alone else self._save_together)(folder, watch)
                raise_if_signalled()

    def _save_together(self, folder: Path, watch: Watch) -> None:
        self._last_weights = None  # the script may have changed them since, and they are collected again
        self._exporter.save(folder, is_only_copy=self._is_guarding)
        if not self._trainer.is_in_train:
            watch.what_is_kept = lambda: f"The model is saved in {folder}."
            self._stop_guarding()

    def _save_alone(self, folder: Path, watch: Watch | None = None) -> None:
        if is_saved := self._can_save_alone():
            self._exporter.save_alone(folder, self._last_weights, is_only_copy=self._is_guarding)
        if is_saved and not self._trainer.is_in_train:
            # The other ranks do not know of this save, and all must agree on `_is_guarding`.
            rescue_on_sigterm(None)
            if watch is not None:
                as_left = "" if self._sharding.is_on_each_rank else ", as train() left it,"
                watch.what_is_kept = lambda: f"The model{as_left} is saved in {folder}."
        if not self._sharding.is_on_each_rank:
            raise CheckpointError(
                "save_model was called on rank 0, and the other ranks did not call it, but the weights are held as "
                f"{self._sharding}, so all must help to collect them. Call it on every rank: only rank 0 writes."
            )

    def _can_save_alone(self) -> bool:
        return self._sharding.is_on_each_rank or self._last_weights is not None

    def _start_guarding(self) -> None:
        if not self._sharding.is_on_each_rank:
            self._last_weights = self._exporter.snapshot()
        self._is_guarding, self._exporter.has_written = True, False
        rescue_on_sigterm(self._rescue)
        rescue_on_error(self._rescue)

    def _stop_guarding(self) -> None:
        self._is_guarding, self._last_weights = False, None
        rescue_on_sigterm(None)

    def _rescue(self) -> None:
        """Talks to no other rank. The script may have saved in `output_dir` itself, by other means."""
        is_needed = self._is_guarding and self._trainer.args.should_save and not self._exporter.has_written
        if is_needed and self._can_save_alone():
            folder, step = self._checkpointer.ownership.spare_folder(), self._trainer.state.global_step
            self._exporter.save_alone(folder, self._last_weights, is_only_copy=True)
            say(f"The run ends before save_model, so the model of step {step} is saved in {folder}.")

    def _stop_on_sigterm(self, wants_save: bool = False) -> bool:
        """Every rank must make this call, and all stop if one has had the signal.

        Gives whether any rank `wants_save`, which travels with the signal because the ranks' clocks differ.
        """
        dist.all_reduce(votes := torch.tensor([int(sigterm_came()), int(wants_save)], device=self._mesh.device))
        signalled, wanted = votes.tolist()
        if signalled:
            raise _Stop
        return wanted > 0

    def _terminated(self) -> Terminated:
        return Terminated(f"Stopped by SIGTERM after step {self._trainer.state.global_step}.")

    @contextmanager
    def _watched(self, is_alone: bool = False) -> Iterator[Watch]:
        # The script's own handler runs once the watch has ended, which would give it only a few seconds.
        with sigterm_held() as raise_if_signalled, watched(self._plan_command, is_alone) as watch:
            watch.what_is_kept = self._what_is_kept
            yield watch
            raise_if_signalled()

    def _what_is_kept(self) -> str:
        run_id = self._checkpointer.run_id
        return what_is_kept(self._checkpointer.ownership.folder, run_id) if run_id else ""

    def _plan_command(self) -> str:
        return plan_command(self._mesh.device, self._trainer.model.config.name_or_path, self.longest_batch)
