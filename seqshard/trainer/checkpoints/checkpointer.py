"""Save a trainer's checkpoints, and resume from them.

Each rank writes its shards of the weights and of the optimizer's state, and one rename commits them. A checkpoint
also gets a stock model, which a resumed run does not read.
"""

import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers
from safetensors import safe_open
from torch import Tensor, nn
from transformers import TrainerCallback, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import has_length

from seqshard.atomic import flush, removed_on_error
from seqshard.data.digests import file_digest
from seqshard.errors import CheckpointError
from seqshard.parallel.sync import from_all_ranks, on_first_rank, raise_on_all_ranks
from seqshard.patches.device_map import devices_of
from seqshard.patches.state import patch_of, shadowed
from seqshard.patches.structure import transformers_model
from seqshard.trainer.checkpoints import folders, integrity, training_state
from seqshard.trainer.checkpoints.best import KeepBest
from seqshard.trainer.checkpoints.folders import Checkpoint
from seqshard.trainer.checkpoints.identity import ModelIdentity, RunIdentity
from seqshard.trainer.checkpoints.training_state import PieceReader, pieces_of, state_file, weights_among
from seqshard.trainer.export.exporter import Exporter, check_finite
from seqshard.trainer.output.disk import UNFINISHED, make_empty, writing
from seqshard.trainer.output.ownership import Ownership
from seqshard.trainer.output.tensor_files import write_safetensors
from seqshard.trainer.sharding.base import ShardingStrategy


class Checkpointer:
    """It reads only the public attributes of transformers' Trainer. Every rank must call each public method."""

    def __init__(
        self,
        trainer: transformers.Trainer,
        sharding: ShardingStrategy,
        *,
        save_minutes: float,
        use_cache: bool,
        stock_save: Callable[..., None],
        push: Callable[[str], None],
    ) -> None:
        """`push` sends a checkpoint to the Hub. `use_cache` and `stock_save` are `Exporter`'s."""
        self._trainer, self._sharding, self._mesh = trainer, sharding, sharding.mesh
        self._save_minutes, self._push = save_minutes, push
        self.frozen_models: list[nn.Module] = []
        """The reference model and the reward models."""
        self.method_state: training_state.MethodState | None = None
        self.buffers: Callable[[], dict[str, Tensor]] = dict
        """This stage's buffers that training changes. They are saved and loaded with the weights."""
        self.ownership = Ownership(trainer, self.frozen_models)
        self.exporter = Exporter(trainer, sharding, self.ownership, stock_save, use_cache)
        self.identity = RunIdentity(trainer, self._mesh)
        self.saves_last_step = True
        """Not if the caller saves the model right after `train`."""
        self.on_commit: Callable[[Path], None] = lambda path: None
        """Rank 0 calls it as soon as a run could resume from that checkpoint."""
        self.settle_reference: Callable[[Checkpoint | None], dict[str, Any]] = lambda checkpoint: {}
        """Every rank calls it with the checkpoint to resume, before any sharding. It gives more method settings."""
        self.run_id: str | None = None
        """Of the run that began or resumed last."""
        self.resumed: Checkpoint | None = None
        self._record: dict[str, Any] = {}
        """On rank 0: the run's identity, for its manifests."""
        self._saved_step, self._saved_at = 0, 0.0
        self._position = _DataPosition()
        self._best: KeepBest | None = None
        trainer.add_callback(self._position)

    def keep_best(self) -> None:
        """If there is a `metric_for_best_model`: save each new best step, and let early stopping outlast a resume."""
        if self._trainer.args.metric_for_best_model is not None:
            self._best = KeepBest(self._trainer)
            self._trainer.add_callback(self._best)

    @property
    def wants_this_step(self) -> bool:
        """Of one that Trainer asks to save."""
        state = self._trainer.state
        return (
            self.saves_last_step or state.global_step < state.max_steps or state.global_step == state.best_global_step
        )

    @property
    def has_unsaved_steps(self) -> bool:
        return self._trainer.state.global_step > self._saved_step

    @property
    def is_time_to_save(self) -> bool:
        """By this rank's clock. It starts when a save ends, so that slow saves still leave time to train."""
        return 0 < 60 * self._save_minutes <= time.monotonic() - self._saved_at

    # Beginning and resuming a run, in the order of the calls.

    @contextmanager
    def running(self, wanted: Any, method_settings: dict[str, Any], order_settings: dict[str, Any]) -> Iterator[None]:
        """Around `train`. Claims the output folder, and finds the checkpoint that is `wanted` for resuming."""
        with self.ownership.claimed():
            checkpoint = self._find(wanted) if wanted else None
            method_settings = method_settings | self.settle_reference(checkpoint)
            models = ModelIdentity.of(self._trainer.model, self.frozen_models, self._mesh)

            def begin() -> str:
                self._record = self.identity.record(models, method_settings, order_settings, checkpoint)
                return uuid.uuid4().hex[:12] if checkpoint is None else checkpoint.run_id  # whatever the seed

            self.run_id, self.resumed = on_first_rank(begin, CheckpointError), checkpoint
            self._saved_step = self._trainer.state.global_step  # an earlier run's steps are not this one's to save
            configs = self.exporter.configs
            configs.start_run(checkpoint.manifest if checkpoint else None)
            if self._trainer.args.should_save:
                _ = self.exporter.source  # hours from now, the name may stand for another commit, or the Hub be away
            yield
            configs.gather()
            configs.update_model()

    def _find(self, wanted: Any) -> Checkpoint:
        if isinstance(wanted, Checkpoint):  # a recipe has verified it
            return wanted
        if wanted is not True:
            return integrity.verified(on_first_rank(partial(Checkpoint.open, Path(wanted)), CheckpointError))
        found = on_first_rank(partial(folders.complete_checkpoints, self.ownership.folder, warn=True), CheckpointError)
        own = [checkpoint for checkpoint in found if checkpoint.run_id == self.run_id]
        if (checkpoint := integrity.newest_good(own or found)) is None:
            raise CheckpointError(f"{self.ownership.folder} has no complete checkpoint. Train without resuming.")
        return checkpoint

    def start_in_data(self, epoch: int, batches: int) -> tuple[int, int]:
        """The first epoch, and the batches to skip in it. The arguments are Trainer's, which are wrong for a stream."""
        args, is_stream = self._trainer.args, not has_length(self._trainer.train_dataset)
        if self._resume_best():
            return self._trainer.state.num_train_epochs, 0
        if self.resumed is not None and is_stream and not args.ignore_data_skip:
            manifest = self.resumed.manifest
            epoch, batches = manifest["epoch"], manifest["steps_in_epoch"] * args.gradient_accumulation_steps
        self._position.start(epoch, batches // args.gradient_accumulation_steps)
        return epoch, batches

    def start_training(self, max_steps: int) -> None:
        """Once the weights and the optimizer are sharded, which is when a resumed run can load them."""
        args, self._saved_step = self._trainer.args, self._trainer.state.global_step
        if self.resumed is not None:
            self._load(self.resumed, with_state=True)
            if self._trainer.state.global_step >= max_steps:  # then there was no call of `start_in_data`
                self._resume_best()
        with raise_on_all_ranks(CheckpointError):
            if args.should_save:
                if args.save_strategy != "no" or self._save_minutes:
                    self.ownership.check_names_are_free(range(self._saved_step + 1, max_steps + 1))
                self._set_aside(self.resumed.passed_over if self.resumed else ())
        self._saved_at = time.monotonic()

    def _resume_best(self) -> bool:
        return self._best is not None and self.resumed is not None and self._best.resume(self.resumed)

    def load_rng_state(self) -> None:
        if self.resumed is not None:
            # On another mesh the ranks of a new SP group must still agree, so all take rank 0's.
            rank = dist.get_rank() if self.resumed.manifest["ranks"] == self._mesh.world_size else 0
            with safe_open(state_file(self.resumed.path, rank), "pt") as file:
                training_state.set_random_state(file, self._mesh.device, devices_of(self._trainer.model))

    def load_best(self) -> None:
        def find() -> Checkpoint:
            path = Path(self._trainer.state.best_model_checkpoint)
            checkpoint = folders.find_own(path, str(self.run_id)) or Checkpoint.open(path)
            if checkpoint.run_id != self.run_id:
                raise CheckpointError(f"This run's best checkpoint is gone, and {path} is now another run's.")
            return checkpoint

        self._load(integrity.verified(on_first_rank(find, CheckpointError)), with_state=False)

    def _load(self, checkpoint: Checkpoint, with_state: bool) -> None:
        manifest, sharding, optimizer = checkpoint.manifest, self._sharding, self._trainer.optimizer
        # What `parallelize` freezes never had a gradient, though the run that saved it may have left it trainable.
        ours, unreached = sharding.shapes(), tuple(patch_of(transformers_model(sharding.model)).frozen)
        saved = {name: one for name, one in manifest["shapes"].items() if name in ours or not name.endswith(unreached)}
        with raise_on_all_ranks(CheckpointError):
            if differing := sorted(name for name in saved | ours if saved.get(name) != ours.get(name)):
                raise CheckpointError(
                    f"{checkpoint.path} trained other weights than this run does, such as {differing[0]}. "
                    "Resume with the same model, adapters and frozen parts."
                )
            if with_state:
                for key, kind in self._optimizer_record().items():
                    if manifest.get(key, kind) != kind:
                        raise CheckpointError(
                            f"{checkpoint.path} holds the state of {manifest[key]}, but this run uses {kind}. "
                            "Resume with the same optimizer."
                        )
                training_state.set_schedule_state(optimizer, self._trainer.lr_scheduler, manifest["schedule"])
                sharding.set_loss_scale(manifest["loss_scale"])
            with PieceReader.open(checkpoint.path, manifest["ranks"]) as reader:
                for part in training_state.parts_of(sharding.slots(optimizer)):
                    reader.fill(part, with_state)
                reader.fill_buffers(self.buffers())
            if with_state and self.method_state and (state := training_state.read_method_state(checkpoint.path)):
                self.method_state.load_state_dict(state)
        sharding.slots_changed(optimizer)

    # Saving, between two steps.

    def save(self) -> None:
        """All ranks write their shards at once, but one exports the model, so that comes after the commit."""
        args, step = self._trainer.args, self._trainer.state.global_step
        target = self.ownership.folder / f"checkpoint-{step}"
        self._trainer.store_flos()
        self.exporter.configs.gather()
        self._commit(target)
        self._saved_step = step
        if args.should_save:
            self.on_commit(target)
        if not args.save_only_model:
            self.exporter.save_in_checkpoint(target, f"The stock model in {target}")
        self._prune(target)
        if args.push_to_hub:
            self._push(str(target))
        self._saved_at = time.monotonic()

    def save_unsaved_steps(self) -> None:
        """A save that Trainer has not asked for, so the callbacks are told here."""
        if self.has_unsaved_steps:
            trainer = self._trainer
            self.save()
            with raise_on_all_ranks(CheckpointError):
                trainer.callback_handler.on_save(trainer.args, trainer.state, trainer.control)

    def _commit(self, target: Path) -> None:
        """Write all that a resumed run reads, and move it into place."""
        args, state, shapes = self._trainer.args, self._trainer.state, self._sharding.shapes()
        staging, steps = target.with_name(target.name + UNFINISHED), range(state.global_step, state.global_step + 1)
        on_first_rank(partial(self.ownership.check_names_are_free, steps), CheckpointError)
        with removed_on_error(staging) if args.should_save else nullcontext():
            with raise_on_all_ranks(CheckpointError), writing(target):
                if args.should_save:
                    make_empty(staging)
            with raise_on_all_ranks(CheckpointError), writing(target):
                own = self._write_shards(staging) if not args.save_only_model or args.load_best_model_at_end else {}
            checksums = {name: value for theirs in from_all_ranks(own) for name, value in theirs.items()}
            if args.save_only_model:  # the model is all that such a checkpoint is for
                self.exporter.save_in_checkpoint(staging, str(target))
            with raise_on_all_ranks(CheckpointError), writing(target):
                best = target.with_name(f"checkpoint-{state.best_global_step}")
                if best == target:
                    state.best_model_checkpoint = str(best)
                elif found := folders.find_own(best, str(self.run_id)):
                    state.best_model_checkpoint = str(found.path)
                if args.should_save:
                    self._write_trainer_state(staging)
                    folders.commit_checkpoint(staging, target, self._manifest(shapes), checksums)

    def _write_shards(self, staging: Path) -> dict[str, str]:
        """Gives the checksum of this rank's file, by its name."""
        if not staging.is_dir():
            raise CheckpointError(
                f"Rank {dist.get_rank()} cannot see {staging}, which rank 0 made. Each rank saves its own part of a "
                "checkpoint, so put output_dir on a file system that all machines share."
            )
        trainer = self._trainer
        pieces = pieces_of(self._sharding.slots(trainer.optimizer), with_state=not trainer.args.save_only_model)
        check_finite(weights_among(pieces), trainer.state.global_step)
        pieces |= training_state.random_state(self._mesh.device, devices_of(trainer.model))
        if dist.get_rank(self._mesh.stage_group) == 0:
            pieces |= {training_state.BUFFER + name: one for name, one in self.buffers().items()}
        if self.method_state and dist.get_rank() == 0 and not trainer.args.save_only_model:
            pieces |= {training_state.METHOD + name: one for name, one in self.method_state.state_dict().items()}
        write_safetensors(pieces, path := state_file(staging, dist.get_rank()))
        flush(path)
        return {path.name: file_digest(path)}

    def _write_trainer_state(self, staging: Path) -> None:
        trainer, states = self._trainer, dict[str, list[Any]]()
        for callback in (*trainer.callback_handler.callbacks, trainer.control):
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        trainer.state.stateful_callbacks = {name: both if both[1:] else both[0] for name, both in states.items()}
        trainer.state.save_to_json(str(staging / TRAINER_STATE_NAME))

    def _manifest(self, shapes: dict[str, list[int]]) -> dict[str, Any]:
        trainer = self._trainer
        manifest = {"ranks": self._mesh.world_size, "shapes": shapes, "run_id": self.run_id, **self._record}
        moot = self.identity.moot_order()
        manifest["run"] = {name: value for name, value in manifest.get("run", {}).items() if name not in moot}
        manifest |= self.exporter.configs.trained_on.record()
        if trainer.args.save_only_model:
            return manifest
        defaults = self._sharding.stepper(trainer.optimizer).defaults
        return manifest | {
            "epoch": self._position.epoch,
            "steps_in_epoch": trainer.state.global_step - self._position.steps_before_epoch,
            **self._optimizer_record(),
            "schedule": training_state.schedule_state(trainer.optimizer, trainer.lr_scheduler, defaults),
            "loss_scale": self._sharding.loss_scale(),
        }

    def _optimizer_record(self) -> dict[str, str]:
        stepper = self._sharding.stepper(self._trainer.optimizer)
        return {"optimizer": type(stepper).__name__, "optimizer_kind": training_state.optimizer_kind(stepper)}

    # Pruning, which spares other runs' checkpoints and this run's inputs.

    def _prune(self, newest: Path) -> None:
        args, run = self._trainer.args, self.ownership.folder
        own = partial(folders.complete_checkpoints, run, run_id=self.run_id)
        damaged = integrity.changed_since_saved(own) if args.save_total_limit else []
        with raise_on_all_ranks(CheckpointError), writing(newest):
            if args.should_save:
                self._set_aside(damaged)
                best = self._trainer.state.best_model_checkpoint
                folders.prune(run, args.save_total_limit, best, self.run_id, self.ownership.inputs_in(run))

    def _set_aside(self, damaged: Iterable[Path]) -> None:
        """Or pruning would keep them in the place of good ones."""
        for path in damaged:
            if path.name not in self.ownership.inputs_in(path.parent):
                folders.set_aside(path)

    @contextmanager
    def pruning_at_end(self) -> Iterator[None]:
        """With a limit of 1 Trainer ends by removing all checkpoints but the best, also other runs' and inputs."""
        args = self._trainer.args
        if args.save_total_limit != 1 or (best := self._trainer.state.best_model_checkpoint) is None:
            yield
            return
        with shadowed(args, "save_total_limit", None):
            yield
        with raise_on_all_ranks(CheckpointError):
            if args.should_save and (kept := folders.find_own(Path(best), str(self.run_id))):
                spared = self.ownership.inputs_in(run := self.ownership.folder)
                for checkpoint in folders.complete_checkpoints(run, run_id=self.run_id):
                    if checkpoint.path.name not in spared and not checkpoint.path.samefile(kept.path):
                        shutil.rmtree(checkpoint.path, ignore_errors=True)


class _DataPosition(TrainerCallback):
    """Where the run is in its data. Trainer derives that from an epoch's length, which a stream does not have."""

    epoch = steps_before_epoch = _skipped_steps = 0

    def start(self, epoch: int, skipped_steps: int) -> None:
        self.epoch, self._skipped_steps = epoch - 1, skipped_steps

    def on_epoch_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.epoch += 1
        self.steps_before_epoch, self._skipped_steps = state.global_step - self._skipped_steps, 0
