"""The part of `Trainer` that saves checkpoints and resumes from them."""

import shutil
import time
import uuid
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch.distributed as dist
import transformers
from safetensors import safe_open
from safetensors.torch import save_file
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState

from seqshard.data.digests import file_digest, files_digest
from seqshard.errors import CheckpointError
from seqshard.notices import say_once
from seqshard.parallel.sync import raise_on_all_ranks
from seqshard.patches.checks.modules import is_classifier
from seqshard.patches.device_map import devices_of
from seqshard.patches.parallelize import transformers_model
from seqshard.trainer.checkpoints import folders, integrity, training_state
from seqshard.trainer.checkpoints.folders import UNFINISHED, Checkpoint
from seqshard.trainer.checkpoints.identity import MODEL, DataIdentity, ModelIdentity
from seqshard.trainer.checkpoints.training_state import PieceReader, pieces_of, state_file, weights_among
from seqshard.trainer.dataloader import data_seed, empty_batch
from seqshard.trainer.output.model_files import model_folder, weight_files
from seqshard.trainer.output.ownership import OwningTrainer

# How much a forward holds, and where a value head starts, whose trained weights a checkpoint has.
_FREE_SETTINGS = ("samples_per_forward", "value_head")


class CheckpointingTrainer(OwningTrainer):
    _resumed: Checkpoint | None = None
    _run_id: str | None = None
    """Of the run that this trainer began or resumed last."""
    _identity: dict[str, Any]
    """On rank 0: what that run's manifests say of its models, settings and data."""
    _epoch = _steps_before_epoch = _saved_step = 0
    _save_minutes = _saved_at = 0.0

    def _run_identity(self) -> dict[str, Any]:
        """What a resumed run must share with the one that was saved, by the names that the user knows."""
        args = self.args
        if args.ignore_data_skip:
            return {}
        return {
            "the global batch (dp × batch size × accumulation steps)": self.get_total_train_batch_size(args),
            "the data's seed": data_seed(args),
            "the length of the training data": _length(self.train_dataset),
            **(self._stream_identity() if isinstance(self.train_dataset, IterableDataset) else {}),
        }

    def _stream_identity(self) -> dict[str, Any]:
        """Workers each read a part of a stream, and take turns to fill a forward."""
        workers = max(self.args.dataloader_num_workers, 1)
        forward = {"a stream's dp × batch size": self.mesh.dp_size * self._train_batch_size} if workers > 1 else {}
        return {"the number of a stream's workers": workers, **forward}

    def _method_settings(self) -> dict[str, Any]:
        """By their keyword arguments, and as JSON would give them back."""
        return {}

    def _run_settings(self) -> dict[str, Any]:
        """As `_run_identity`, for what has nothing to do with the data's order."""
        # The checkpoint's values of these would silently take the place of new ones.
        settings = {"learning_rate": float(self.args.learning_rate), "weight_decay": float(self.args.weight_decay)}
        return settings | self._source_identity()

    def _source_identity(self) -> dict[str, str]:
        """A script may also load what the run has saved, or a local copy of a Hub model, so only like meets like."""
        name = str(transformers_model(self.model).config.name_or_path)
        if not (source := Path(name)).is_dir():
            return {"the model's name on the Hub": name} if model_folder(name) else {}
        is_own = (source / folders.MANIFEST).exists() or source.resolve().is_relative_to(
            Path(self.args.output_dir).resolve()
        )
        weights = [] if is_own or not name else weight_files(source)
        return {"the fingerprint of the model's files": files_digest(weights, whole=False)} if weights else {}

    def _data_identity(self) -> DataIdentity | None:
        return None if self.args.ignore_data_skip else DataIdentity.of(self.train_dataset)

    def _is_same(self, name: str, saved: Any, now: Any) -> bool:
        return bool(saved == now)

    def _identity_remedy(self, checkpoint: Checkpoint, is_data: bool) -> str:
        if is_data:
            return "Restore it, or set ignore_data_skip=True to go on in another data order."
        return "Restore it, or load the checkpoint as a model and start a new run in another output_dir."

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """All ranks write their shards at once, but one exports the model, so that comes after the commit."""
        args, run = self.args, Path(self._get_output_dir(trial=trial))
        target = run / f"checkpoint-{self.state.global_step}"
        self.store_flos()
        self._commit(target)
        self._saved_step = self.state.global_step
        if not args.save_only_model:
            self._export(target, f"The stock model in {target}")
        self._prune(run, target)
        if args.push_to_hub:
            self._push_from_checkpoint(str(target))
        self._saved_at = time.monotonic()

    def _prune(self, run: Path, newest: Path) -> None:
        keep, best = self.args.save_total_limit, self.state.best_model_checkpoint
        damaged = (
            integrity.changed_since_saved(partial(folders.whole_checkpoints, run, run_id=self._run_id)) if keep else []
        )
        with raise_on_all_ranks(CheckpointError), folders.writing(newest):
            if self.args.should_save:
                self._set_aside(damaged)
                folders.prune(run, keep, best, self._run_id, self._inputs_in(run))

    def _set_aside(self, damaged: Iterable[Path]) -> None:
        """Or pruning would keep them in the place of good ones."""
        for path in damaged:
            if path.name not in self._inputs_in(path.parent):
                folders.set_aside(path)

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        """With a limit of 1 Trainer ends by removing all checkpoints but the best, also other runs' and inputs."""
        if self.args.save_total_limit != 1 or (best := self.state.best_model_checkpoint) is None:
            return super()._finalize_training(*args, **kwargs)
        self.args.save_total_limit = None
        try:
            output = super()._finalize_training(*args, **kwargs)
        finally:
            self.args.save_total_limit = 1
        with raise_on_all_ranks(CheckpointError):
            if self.args.should_save and (kept := folders.find_own(Path(best), str(self._run_id))):
                spared = self._inputs_in(run := Path(self.args.output_dir))
                for checkpoint in folders.whole_checkpoints(run, run_id=self._run_id):
                    if checkpoint.path.name not in spared and not checkpoint.path.samefile(kept.path):
                        shutil.rmtree(checkpoint.path, ignore_errors=True)
        return output

    def _commit(self, target: Path) -> None:
        """Write all that a resumed run reads, and move it into place."""
        args, staging, shapes = self.args, target.with_name(target.name + UNFINISHED), self._weights.shapes()
        step, checksums = self.state.global_step, {}
        integrity.on_first_rank(partial(self._check_names_are_free, range(step, step + 1)))
        with folders.removed_on_error(staging) if args.should_save else nullcontext():
            with raise_on_all_ranks(CheckpointError), folders.writing(target):
                if args.should_save:
                    folders.make_empty(staging)
            with raise_on_all_ranks(CheckpointError), folders.writing(target):
                if not args.save_only_model or args.load_best_model_at_end:
                    self._write_state(staging)
                    path = state_file(staging, dist.get_rank())
                    checksums[path.name] = file_digest(path)
            checksums = {name: value for own in integrity.from_all_ranks(checksums) for name, value in own.items()}
            if args.save_only_model:  # the model is all that such a checkpoint is for
                self._export(staging, str(target))
            with raise_on_all_ranks(CheckpointError), folders.writing(target):
                best = target.with_name(f"checkpoint-{self.state.best_global_step}")
                if best == target:
                    self.state.best_model_checkpoint = str(best)
                elif found := folders.find_own(best, str(self._run_id)):
                    self.state.best_model_checkpoint = str(found.path)
                if args.should_save:
                    self._write_trainer_state(staging)
                    folders.commit_checkpoint(staging, target, self._manifest(shapes), checksums)

    def _is_time_to_save(self) -> bool:
        """By this rank's clock. It starts when a save ends, so that slow saves still leave time to train."""
        return 0 < 60 * self._save_minutes <= time.monotonic() - self._saved_at

    def _save_unsaved_steps(self) -> None:
        """Between two steps. Every rank must make this call."""
        if self.state.global_step > self._saved_step:
            # Past a recipe's own method, which leaves the last step to the saved model.
            CheckpointingTrainer._save_checkpoint(self, self.model_wrapped, None)
            with raise_on_all_ranks(CheckpointError):
                self.callback_handler.on_save(self.args, self.state, self.control)

    def _write_state(self, staging: Path) -> None:
        if not staging.is_dir():
            raise CheckpointError(
                f"Rank {dist.get_rank()} cannot see {staging}, which rank 0 made. Each rank saves its own part of a "
                "checkpoint, so put output_dir on a file system that all machines share."
            )
        pieces = pieces_of(self._weights.slots(self.optimizer), with_state=not self.args.save_only_model)
        self._check_finite(weights_among(pieces))
        streams = training_state.random_state(self.mesh.device, devices_of(self.model))
        save_file(pieces | streams, path := state_file(staging, dist.get_rank()))
        folders.flush(path)

    def _write_trainer_state(self, staging: Path) -> None:
        states: dict[str, list[Any]] = {}
        for callback in (*self.callback_handler.callbacks, self.control):
            if isinstance(callback, ExportableState):
                states.setdefault(type(callback).__name__, []).append(callback.state())
        self.state.stateful_callbacks = {name: both if both[1:] else both[0] for name, both in states.items()}
        self.state.save_to_json(str(staging / TRAINER_STATE_NAME))

    def _manifest(self, shapes: dict[str, list[int]]) -> dict[str, Any]:
        manifest = {"ranks": self.mesh.world_size, "run": self._run_identity(), "shapes": shapes}
        manifest |= {"run_id": self._run_id, **self._identity}
        if self.args.save_only_model:
            return manifest
        return manifest | {
            "epoch": self._epoch,
            "steps_in_epoch": self.state.global_step - self._steps_before_epoch,
            "optimizer": type(self._weights.stepper(self.optimizer)).__name__,
            "schedule": training_state.schedule_state(self.optimizer, self.lr_scheduler),
            "loss_scale": self._weights.loss_scale(),
        }

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._weights.check_can_train(self.optimizer)
        with self._owning_folder():
            self._begin_run(self._find_checkpoint(resume_from_checkpoint) if resume_from_checkpoint else None)
            return super().train(self._resumed and str(self._resumed.path), *args, **kwargs)

    def _find_checkpoint(self, wanted: Any) -> Checkpoint:
        if isinstance(wanted, Checkpoint):  # a recipe has verified it
            return wanted
        if wanted is not True:
            return integrity.verified(integrity.on_first_rank(partial(Checkpoint.open, Path(wanted))))
        found = integrity.on_first_rank(partial(folders.whole_checkpoints, Path(self.args.output_dir), warn=True))
        own = [checkpoint for checkpoint in found if checkpoint.run_id == self._run_id]
        if (checkpoint := integrity.newest_good(own or found)) is None:
            raise CheckpointError(f"{self.args.output_dir} has no whole checkpoint. Train without resuming.")
        return checkpoint

    def _begin_run(self, checkpoint: Checkpoint | None) -> None:
        models, data = ModelIdentity.of(self._labelled_models(), self.mesh), self._data_identity()

        def begin() -> str:
            method = {name: value for name, value in self._method_settings().items() if name not in _FREE_SETTINGS}
            settings = self._run_settings() | method
            self._identity = {"models": models.record(), "settings": settings, "data": data and data.record()}
            if checkpoint is None:
                return uuid.uuid4().hex[:12]  # whatever the seed
            self._check_same_run(checkpoint, models, data)
            return checkpoint.run_id

        self._run_id, self._resumed = integrity.on_first_rank(begin), checkpoint

    def _labelled_models(self) -> dict[str, Any]:
        models, numbers = {MODEL: self.model}, count(1)
        for model in self._frozen_models:
            is_judge = is_classifier(transformers_model(model))
            models[f"reward model {next(numbers)}" if is_judge else "the reference model"] = model
        return models

    def _check_same_run(self, checkpoint: Checkpoint, models: ModelIdentity, data: DataIdentity | None) -> None:
        path, manifest = checkpoint.path, checkpoint.manifest
        if not checkpoint.is_resumable:
            raise CheckpointError(
                f"{path} was saved with save_only_model, so it has no optimizer state. Load it with from_pretrained, "
                "and start a new run."
            )
        order = self._difference(manifest["run"], self._run_identity())
        if order is None and data is not None and manifest.get("data") and data.differs(manifest["data"]):
            order = "the training data has the length that it had, but other samples or another order"
        cause = order or self._difference(manifest.get("settings", {}), self._identity["settings"])
        if cause := cause or models.difference(checkpoint):
            others = [one for one in folders.whole_checkpoints(path.parent) if one.run_id != checkpoint.run_id]
            hint = f" The folder also has another run's {others[-1].path}, which you can name." if others else ""
            remedy = self._identity_remedy(checkpoint, is_data=order is not None)
            raise CheckpointError(f"{path} cannot be resumed: {cause}. {remedy}{hint}")
        if data is not None and not (data.first or data.stored):
            say_once("The training data cannot be read ahead, so its samples are not compared with the checkpoint's.")

    def _difference(self, saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
        """What a checkpoint does not name is not compared."""
        changed = (name for name in ours if name in saved and not self._is_same(name, saved[name], ours[name]))
        return next((f"{name} was {saved[name]}, and is now {ours[name]}" for name in changed), None)

    def _init_training_state(self, max_steps: int, steps_in_epoch: int, *args: Any) -> tuple[int, int]:
        """Trainer divides the step by an epoch's steps, which it does not know of a stream."""
        epoch, batches = super()._init_training_state(max_steps, steps_in_epoch, *args)
        if self._resumed is None or self.args.ignore_data_skip or _length(self.train_dataset) is not None:
            return epoch, batches
        manifest = self._resumed.manifest
        return manifest["epoch"], manifest["steps_in_epoch"] * self.args.gradient_accumulation_steps

    def _run_epoch(self, *, epoch: int, epochs_trained: int, steps_trained_in_current_epoch: int, **rest: Any) -> None:
        skipped = steps_trained_in_current_epoch if epoch == epochs_trained else 0
        self._epoch = epoch
        self._steps_before_epoch = self.state.global_step - skipped // self.args.gradient_accumulation_steps
        if self.state.global_step >= self.state.max_steps:  # Trainer would take one more step before it looked
            self.control.should_training_stop = True
            return
        super()._run_epoch(
            epoch=epoch,
            epochs_trained=epochs_trained,
            steps_trained_in_current_epoch=steps_trained_in_current_epoch,
            **rest,
        )

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights are loaded with the optimizer's state, once both are sharded."""

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        self._weights.place()
        model, train_dataloader = super()._prepare_for_training(max_steps, train_dataloader, None)
        self._saved_step = self.state.global_step
        if self._resumed is not None:
            if isinstance(model, DistributedDataParallel):
                self._settle_buckets(model)
            self._load(self._resumed, with_state=True)
        with raise_on_all_ranks(CheckpointError):
            if self.args.should_save:
                if self.args.save_strategy != "no" or self._save_minutes:
                    self._check_names_are_free(range(self.state.global_step + 1, max_steps + 1))
                self._set_aside(self._resumed.passed_over if self._resumed else ())
        self._saved_at = time.monotonic()
        return model, train_dataloader

    def _settle_buckets(self, model: DistributedDataParallel) -> None:
        """DDP regroups the gradients after its first backward, and their order decides how their sums round."""
        self.current_gradient_accumulation_steps = 1
        self.training_step(model, empty_batch(), 0)
        model.zero_grad()

    def _load(self, checkpoint: Checkpoint, with_state: bool) -> None:
        manifest, weights = checkpoint.manifest, self._weights
        saved, ours = manifest["shapes"], weights.shapes()
        with raise_on_all_ranks(CheckpointError):
            if differing := sorted(name for name in saved | ours if saved.get(name) != ours.get(name)):
                raise CheckpointError(
                    f"{checkpoint.path} trained other weights than this run does, such as {differing[0]}. "
                    "Resume with the same model, adapters and frozen parts."
                )
            if with_state:
                if (optimizer := type(weights.stepper(self.optimizer)).__name__) != manifest["optimizer"]:
                    raise CheckpointError(
                        f"{checkpoint.path} holds the state of {manifest['optimizer']}, but this run uses "
                        f"{optimizer}. Resume with the same optimizer."
                    )
                training_state.set_schedule_state(self.optimizer, self.lr_scheduler, manifest["schedule"])
                weights.set_loss_scale(manifest["loss_scale"])
            with PieceReader.open(checkpoint.path, manifest["ranks"]) as reader:
                for slot in weights.slots(self.optimizer):
                    reader.fill(slot, with_state)
        weights.slots_changed(self.optimizer)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._resumed is not None:
            manifest = self._resumed.manifest
            # On another mesh the ranks of a new SP group must still agree, so all take rank 0's.
            rank = dist.get_rank() if manifest["ranks"] == self.mesh.world_size else 0
            with safe_open(state_file(self._resumed.path, rank), "pt") as file:
                training_state.set_random_state(file, self.mesh.device, devices_of(self.model))

    def _load_best_model(self) -> None:
        def find() -> Checkpoint:
            path = Path(self.state.best_model_checkpoint)
            checkpoint = folders.find_own(path, str(self._run_id)) or Checkpoint.open(path)
            if checkpoint.run_id != self._run_id:
                raise CheckpointError(f"This run's best checkpoint is gone, and {path} is now another run's.")
            return checkpoint

        checkpoint = integrity.verified(integrity.on_first_rank(find))
        self._load(checkpoint, with_state=False)


def _length(dataset: Any) -> int | None:
    return len(dataset) if transformers.trainer_utils.has_length(dataset) else None
