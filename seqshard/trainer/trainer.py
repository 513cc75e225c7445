"""`transformers.Trainer`, with an SP group in the place of a rank.

The methods stand in the order in which transformers' loop calls them: set-up, the start of a run, a step, evaluation,
saving. An override of one of its private methods is listed in the test of upstream names.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import compress, islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import torch
import transformers
from accelerate import DistributedType
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils.deepspeed import DummyOptim
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import IterableDataset
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, has_length

from seqshard.errors import BatchError
from seqshard.loss.fused import TokenScores
from seqshard.parallel.mesh import Mesh, init_mesh
from seqshard.parallel.pipeline import from_all_stages, from_last_stage
from seqshard.parallel.sync import BatchSync
from seqshard.parallel.timeouts import run_timeout, share_timeout
from seqshard.patches.arguments import LABELS, MARKERS, Request
from seqshard.patches.batch import CountedBatch, count_batch, vision_of
from seqshard.patches.device_map import devices_of, is_mapped
from seqshard.patches.experts import own_gradient_reduction
from seqshard.patches.flops import model_flops
from seqshard.patches.parallelize import parallelize, refresh_patches
from seqshard.patches.pipeline.split import mesh_of
from seqshard.patches.routers import ROUTER_FLAG
from seqshard.patches.state import is_patched, patch_of, shadowed
from seqshard.patches.structure import transformers_model
from seqshard.patches.vision.sharded_encoder import ReadAhead
from seqshard.patches.vision.transfer import defer_pixels, splits_pixels
from seqshard.trainer.bias_update import BiasUpdate
from seqshard.trainer.checkpoints.checkpointer import Checkpointer
from seqshard.trainer.checks import check_bases, check_model, check_no_sft_settings, check_settings
from seqshard.trainer.dataloader import empty_batch, sample_count, trainer_loader
from seqshard.trainer.evaluation import NLL, evaluate_parts, mean_metrics
from seqshard.trainer.faults.fault_watch import FaultWatch
from seqshard.trainer.faults.reporting import explain_memory, plan_command
from seqshard.trainer.idle_encoders import IdleEncoders
from seqshard.trainer.integrations import (
    ONLINE_TRAINERS,
    SFTSettings,
    apply_kernels,
    is_sft_trainer,
    is_trl_method,
    loss_arguments,
    remove_fused_head,
)
from seqshard.trainer.metrics import Mean, RouterLog, Throughput, mean_scores
from seqshard.trainer.predictions import Predictions, check_predictions
from seqshard.trainer.sharding.base import Batch
from seqshard.trainer.sharding.select import making_accelerator, select_strategy, switch_fsdp_on, wants_fsdp
from seqshard.trainer.trl_mixin.method import TRLMethod
from seqshard.trainer.trl_mixin.online import TRLOnlineMethod

CAPACITY = "seqshard_capacity"
"""A batch's key for how many tokens it could compute, where its shape does not show that."""


class _Drawn(NamedTuple):
    batch: Batch
    counted: CountedBatch
    """While this is held, the forward does not parse the batch again."""
    capacity: int
    tokens: int
    """The real ones of all replicas."""
    items: int
    """What the loss is a mean over, on all replicas: targets, unless a method counts otherwise."""
    is_packed: bool = False
    """Whether it came with a `CAPACITY`, in which a shared prefix counts once."""


class Trainer(transformers.Trainer):
    """Takes a stock or parallelized model and any collator. Batch sizes are per DP replica.

    `mesh` defaults to the one that the model was parallelized with or loaded for, and else to `init_mesh()`.
    `save_minutes` also saves a checkpoint once that long has passed since the last one.
    `train_sampler` gives the order of the samples, alike on all ranks. `extra_logs` adds to each training log.
    `loss_type="dft"` weights each target's cross-entropy by its probability.
    `bias_update_rate` moves the routing biases of a mixture of experts toward an even load after each step.
    It is also a mixin: `class SFTTrainer(seqshard.Trainer, trl.SFTTrainer)`, and so for TRL's DPO, KTO, Reward, GRPO
    and RLOO trainers.
    """

    optimizer: Any
    _trains_classifier = _trains_value_head = False
    _reads_records = False
    """Whether the datasets hold records that this trainer tokenizes, so that no column is unused."""
    _splits_layers = True
    """Whether this kind of trainer works at pp > 1."""
    _is_supervised = True
    """Whether the loss is that of predicting the labels."""
    _trl: TRLMethod | None = None
    """If this is mixed into one of TRL's trainers that keeps its own loss."""
    _has_frozen_experts = False
    """Whether `ep` has a teacher's experts to split, even if the trained model has none."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_bases(cls, Trainer)

    def __init__(
        self,
        model: Any = None,
        *args: Any,
        mesh: Mesh | None = None,
        save_minutes: float = 0,
        train_sampler: Any = None,
        extra_logs: Callable[[], dict[str, Any]] = dict,
        loss_type: str | None = None,
        bias_update_rate: float = 0,
        **kwargs: Any,
    ) -> None:
        if isinstance(save_minutes, bool) or not isinstance(save_minutes, int | float) or not save_minutes >= 0:
            raise ValueError(f"save_minutes is {save_minutes!r}. Pass a number of minutes, or 0 to turn it off.")
        rate = bias_update_rate
        if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 <= rate < math.inf:
            raise ValueError(f"bias_update_rate is {rate!r}. Pass a number such as 0.001, or 0 to turn it off.")
        self._given_mesh, self._train_sampler, self._extra_logs = mesh, train_sampler, extra_logs
        use_cache = getattr(getattr(model, "config", None), "use_cache", True)  # Trainer turns it off
        if base := next(filter(is_trl_method, type(self).__mro__), None):
            if train_sampler is not None and base.__name__ in ("KTOTrainer", *ONLINE_TRAINERS):
                raise ValueError(f"TRL's {base.__name__} relies on its own order of samples. Leave train_sampler out.")
            mesh = mesh or (mesh_of(transformers_model(model)) if isinstance(model, nn.Module) else None) or init_mesh()
            self._trl = (TRLOnlineMethod if base.__name__ in ONLINE_TRAINERS else TRLMethod)(self, base, mesh)
            self._is_supervised, self._trains_classifier = False, base.__name__ == "RewardTrainer"
        with self._trl.building((*args, *kwargs.values())) if self._trl else nullcontext():
            super().__init__(model, *args, **kwargs)

        inner = transformers_model(self.model)
        self.mesh = mesh or mesh_of(inner) or init_mesh()
        check_settings(self, self._splits_layers, self._has_frozen_experts)
        if not self._is_supervised:
            check_no_sft_settings(self, loss_type)
        elif self.compute_metrics is not None and not self.args.prediction_loss_only:
            check_predictions(self, "compute_metrics")
        if self.args.ddp_timeout != TrainingArguments.ddp_timeout:  # the mesh may have started the default group first
            share_timeout(run_timeout(asked=self.args.ddp_timeout_delta))
        check_model(self, inner, takes_classifier=self._trains_classifier, takes_value_head=self._trains_value_head)
        if is_sft := any(map(is_sft_trainer, type(self).__mro__)):
            remove_fused_head(inner)
        apply_kernels(self, inner)
        if is_patched(inner):
            refresh_patches(self.model)
        else:
            parallelize(self.model, self.mesh)
        self._patch = patch_of(inner)
        self._sft = SFTSettings(self, inner, loss_type) if is_sft else None
        self._loss_type = self._sft.loss_type if self._sft else "nll" if loss_type is None else loss_type
        self._loss_arguments = loss_arguments(self._loss_type) | (self._sft.arguments if self._sft else {})
        # The loss arrives divided by the whole step's targets, so Trainer must not divide it again.
        self.model_accepts_loss_kwargs = self._trl is None

        self._bias_update = BiasUpdate(self.model, rate, self.accelerator) if rate else None
        self.sharding = select_strategy(self.model, self.mesh, self.accelerator, self.args)
        self.checkpointer = Checkpointer(
            self,
            self.sharding,
            save_minutes=save_minutes,
            use_cache=use_cache,
            stock_save=self._save,
            push=self._push_from_checkpoint,
        )
        if self._bias_update is not None:
            self.add_callback(self._bias_update)
            self.checkpointer.buffers, self.checkpointer.exporter.updates_biases = self._bias_update.buffers, True
        if self.mesh.pp_rank == 0 and (vision := vision_of(inner)):
            self.add_callback(IdleEncoders(vision, self.sharding))
        self.fault_watch = FaultWatch(self, self.sharding, self.checkpointer)

        self._meter = Throughput(self.mesh, set(devices_of(inner)))
        self._router_log = RouterLog() if self._patch.has_routers else None
        self._forwards_with_tokens, self._logged_step, self._step_logs = 1, 0, dict[str, float]()
        self._counted: list[CountedBatch] = []
        self._skipped: list[Batch] = []
        self._put_off_save = self._put_off_evaluation = False
        self._predictions: Predictions | None = None
        self._evaluated_parts: list[dict[str, Mean]] | None = None
        self.current_gradient_accumulation_steps = 1  # Trainer sets it only within its loop
        if self._trl:
            self._trl.attach(self._record_forward)

    def create_accelerator_and_postprocess(self) -> None:
        with making_accelerator(self.args):
            super().create_accelerator_and_postprocess()
        if wants_fsdp(self.args) and self.accelerator.distributed_type == DistributedType.MULTI_CPU:
            switch_fsdp_on(self.accelerator, self.args.fsdp_plugin_args)
            self.is_fsdp_enabled = True
        if self._trl:
            self._trl.configure()

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        mesh = self._given_mesh or mesh_of(transformers_model(model))
        # The full model may not fit, so a rank's part moves once it is cut out.
        if mesh is not None and max(mesh.pp_size, mesh.ep_size) > 1:
            return
        try:
            super()._move_model_to_device(model, device)
        except torch.OutOfMemoryError as error:
            plan = plan_command(device, model.config.name_or_path)
            raise torch.OutOfMemoryError(explain_memory(error, plan)) from error

    def is_local_process_zero(self) -> bool:
        """Trainer goes by the local index, which is 0 on every rank that sees only its own GPU."""
        return self.accelerator.is_local_main_process

    def add_frozen_model(self, model: nn.Module) -> None:
        """A reference or reward model. A resumed run must have the same one, and no save may replace its files."""
        self.checkpointer.frozen_models.append(model)

    # The start of a run.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with self.fault_watch.training():
            self.sharding.check_can_train(self.optimizer)
            if self._trl and resume_from_checkpoint:
                self._trl.check_can_resume()
            settings = {"bias_update_rate": self._bias_update.rate if self._bias_update else 0}
            settings |= self._method_settings()
            run = self.checkpointer.running(resume_from_checkpoint, settings, self._order_settings())
            with run, self.fault_watch.saving_on_stop(), self._with_neftune(), own_gradient_reduction(self.model):
                resumed = self.checkpointer.resumed
                return super().train(resumed and str(resumed.path), *args, **kwargs)

    @contextmanager
    def _with_neftune(self) -> Iterator[None]:
        """The forward adds the noise. Trainer's own hook would scale it by the shard's length."""
        alpha = self.neftune_noise_alpha or 0.0
        with shadowed(self._patch, "neftune_alpha", alpha), shadowed(self, "neftune_noise_alpha", None):
            yield

    def _method_settings(self) -> dict[str, Any]:
        """Those that a resumed run must share, by their keyword arguments, and as JSON would give them back."""
        if self._trl:
            return self._trl.settings()
        return {"loss_type": self._loss_type, "neftune_noise_alpha": float(self.neftune_noise_alpha or 0)}

    def _order_settings(self) -> dict[str, Any]:
        """As `_method_settings`, for those that decide which samples a step gets."""
        return {}

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """The weights are loaded with the optimizer's state, once both are sharded."""

    def _get_dataloader(
        self,
        dataset: Any,
        description: str,
        batch_size: int,
        sampler_fn: Callable[[Any], Any] | None = None,
        is_training: bool = False,
        dataloader_key: str | None = None,
    ) -> Any:
        collator = self.data_collator
        if not self._reads_records and isinstance(dataset, datasets.Dataset):
            dataset = self._remove_unused_columns(dataset, description=description)
        elif not self._reads_records:
            collator = self._get_collator_with_removed_columns(collator, description=description)
        sampler = self._train_sampler if is_training else None
        if isinstance(dataset, IterableDataset):
            if sampler is not None:
                raise ValueError("train_sampler cannot order a stream. Leave it out, or pass a dataset with indices.")
        elif sampler is None and sampler_fn is not None:
            sampler = sampler_fn(dataset)
        if self._trl:
            return self._trl.loader(dataset, collator, sampler, batch_size)
        read_ahead = None
        if self.mesh.pp_rank == 0 and (vision := vision_of(transformers_model(self.model))):
            read_ahead = ReadAhead(vision.family.encoders(vision.host.config), self.mesh.sp_rank, self.mesh.sp_size)
        return trainer_loader(dataset, collator, sampler, batch_size, self.mesh, self.args, read_ahead)

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        # The stock signature hides some of these in **kwargs, and Trainer would drop their columns.
        self._signature_columns.extend(name for name in (*MARKERS, *LABELS) if name not in self._signature_columns)

    def get_total_train_batch_size(self, args: TrainingArguments) -> int:
        return self._train_batch_size * args.gradient_accumulation_steps * self.mesh.dp_size

    def num_examples(self, dataloader: Any) -> int:
        return sample_count(dataloader)

    def _init_training_state(self, max_steps: int, steps_in_epoch: int, epochs: int, *args: Any) -> tuple[int, int]:
        """Gives the first epoch, and how many of its batches to skip."""
        start = super()._init_training_state(max_steps, steps_in_epoch, epochs, *args)
        if self.state.global_step >= max_steps:  # Trainer would take one more step before it looked
            return epochs, 0
        return self.checkpointer.start_in_data(*start)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        self.sharding.place()
        # Not in our own `create_optimizer`, which a subclass's need not call.
        with shadowed(self, "create_optimizer", partial(self._adopt_optimizer, self.create_optimizer)):
            model, train_dataloader = super()._prepare_for_training(max_steps, train_dataloader, None)
        if self.checkpointer.resumed is not None and isinstance(model, DistributedDataParallel):
            # DDP regroups the gradients after its first backward, and their order decides how their sums round.
            if self._trl:
                self._trl.warm_up(model)
            else:
                self.training_step(model, empty_batch(), 0)
            model.zero_grad()
        self.checkpointer.start_training(max_steps)
        self._logged_step = self.state.global_step
        return model, train_dataloader

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        self.sharding.place()
        # A checkpoint's groups must not depend on the sharding strategy. Newer transformers would give split experts
        # groups of their own, which torch's optimizers do not need, and DeepSpeed drops empty ones.
        with shadowed(transformers.trainer, "has_mixed_dtensor", lambda weights: False):
            optimizer = super().create_optimizer(*args, **kwargs)
        if self.lr_scheduler is None:
            sizes = from_all_stages([len(group["params"]) for group in optimizer.param_groups], self.mesh)
            optimizer.param_groups[:] = compress(optimizer.param_groups, map(any, zip(*sizes, strict=True)))
        return optimizer

    def _adopt_optimizer(self, create: Callable[..., Any], *args: Any) -> Any:
        optimizer = create(*args) or self.optimizer
        if isinstance(optimizer, AcceleratedOptimizer):  # an earlier `train` has left it in accelerate's wrapper
            self.sharding.adopt(optimizer.optimizer)
        elif not isinstance(optimizer, DummyOptim):  # which stands for one that DeepSpeed's config names
            self.optimizer = optimizer = self.sharding.adopt(optimizer)
        return optimizer

    def _load_rng_state(self, checkpoint: str | None) -> None:
        self.checkpointer.load_rng_state()

    # A step: draw and count its batches, run each forward and backward, clip, and then log, evaluate and save.

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        self._meter.start()
        self.sharding.start_step()
        self.model.train()  # as in the forward, for what a jump in position_ids means depends on it
        if self._trl:  # its batches are counted when the model is called
            batches = self._trl.draw(epoch_iterator, num_batches)
            self._meter.steps += bool(batches)
            return batches, None
        if not (drawn := list(islice(self._draw(epoch_iterator), num_batches))):
            return [], 0
        self._meter.steps += 1
        # A forward without any token has no load-balancing loss, and must not thin out the others'.
        self._forwards_with_tokens = max(sum(one.tokens > 0 for one in drawn), 1)
        if self._router_log is not None:
            self._router_log.start_step()
        self._counted = [one.counted for one in drawn]
        # Regrouping by prefix has emptied these on all replicas. A step's last forward reduces the gradients.
        self._skipped = [one.batch for one in drawn[:-1] if one.is_packed and not one.tokens]
        for one in drawn:
            self._record(one)
        # A stream may end within a step, and transformers 5.17 then carries its gradients into the next one.
        fillers = [empty_batch() for _ in range(num_batches - len(drawn))]
        return [one.batch for one in drawn] + fillers, sum(one.items for one in drawn)

    def _draw(self, source: Iterator[Any]) -> Iterator[_Drawn]:
        """Each batch, checked and counted as its forward will count it."""
        while True:
            with BatchSync(self.mesh, all_replicas=True, all_stages=True) as sync:
                # Within the sync, as a dataset or collator may fail on one replica alone: on a damaged image, say.
                batches = list(islice(source, 1))
                for batch in batches:
                    is_packed = CAPACITY in batch
                    capacity, counted = _take_capacity(batch), self._count_items(batch, sync)
            if not batches:
                return
            # The other replicas' counts have a shared prefix once for each document.
            computed = [sum(counted.lengths) - sum(counted.shared)] if counted.shared else sync.counts.real
            self.fault_watch.longest_batch = max(self.fault_watch.longest_batch, *computed)
            yield _Drawn(batches[0], counted, capacity, sync.counts.total, sync.targets, is_packed)

    def _count_items(self, batch: Any, sync: BatchSync) -> CountedBatch:
        """Leaves in `sync.targets` this rank's part of what the loss is a mean over."""
        arguments = {name: value for name, value in batch.items() if value is not None}
        if not Request.of(arguments).loss:
            raise BatchError(
                f"A batch has no labels, only {', '.join(arguments)}. Have the collator add labels: "
                "a copy of input_ids, with -100 where a token is not to be learned."
            )
        return count_batch(transformers_model(self.model), arguments, sync)

    def _record(self, drawn: _Drawn) -> None:
        """A training batch, for the logs and the saved configs."""
        self._meter.tokens += drawn.tokens
        self._meter.capacity += drawn.capacity
        self._meter.overlap += sum(drawn.counted.shared) if drawn.is_packed else 0
        if self.args.include_num_input_tokens_seen != "no" or self._sft:
            self.state.num_input_tokens_seen += drawn.tokens
        if self.mesh.sp_rank == 0:
            self._meter.work.add(drawn.counted)
            self.checkpointer.exporter.configs.note_batch(drawn.batch, max(drawn.counted.lengths, default=0))

    def _record_forward(self, batch: Batch, counted: CountedBatch, tokens: int) -> None:
        self._record(_Drawn(batch, counted, _take_capacity(batch), tokens, items=0))

    def training_step(self, model: nn.Module, inputs: Batch, num_items_in_batch: Any = None) -> Tensor:
        if any(inputs is batch for batch in self._skipped):
            return torch.zeros((), device=self.args.device)
        step = partial(super().training_step, model, num_items_in_batch=num_items_in_batch)
        forwards = self.current_gradient_accumulation_steps - len(self._skipped)
        counting = self._bias_update.counting() if self._bias_update else nullcontext()
        around = self._trl.training() if self._trl else nullcontext()
        with self._patch.scoring(self._sft.scores) if self._sft else nullcontext(), counting, around:
            return self.sharding.train(inputs, step, forwards, self._before_stages)

    def _before_stages(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """At pp > 1 a loss may call the model once, so what it needs of other forwards is added to the batches here."""
        return batches

    def _prepare_input(self, data: Any) -> Any:
        """Under DeepSpeed, Trainer would round a video's times to bf16."""
        if isinstance(data, Tensor):
            return data.to(self.args.device, non_blocking=data.is_cpu)
        # Not every batch comes from the loader: those of sampled responses are collated later.
        return super()._prepare_input(defer_pixels(data) if self._needs_only_some_pixels() else data)

    def _needs_only_some_pixels(self) -> bool:
        """A forward that is sized by its distinct tokens may hold more copies of an image than fit on the device."""
        shares = self._patch.share_prefixes and (self._reads_records or any(one.shared for one in self._counted))
        return splits_pixels(self.mesh) or (shares and self.mesh.device.type != "cpu")

    def compute_loss(
        self,
        model: nn.Module,
        inputs: Batch,
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The step's loss must be the mean of the ranks' results. The model's loss already is, on every rank."""
        if self._trl:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        options = {"num_items_in_batch": num_items_in_batch, "return_dict": True}
        if self.model.training and num_items_in_batch is not None:
            options["accumulation_steps"] = self._forwards_with_tokens
        outputs = model(**{**self._loss_arguments, **inputs, **options})
        if self._router_log is not None and self.model.training:
            self._router_log.add(outputs, self._forwards_with_tokens)
        return (outputs.loss, outputs) if return_outputs else outputs.loss

    def floating_point_ops(self, inputs: Batch) -> int:
        flops = super().floating_point_ops(inputs)
        if flops and self.mesh.ep_size > 1:  # Trainer has counted only this rank's experts
            others = (self.mesh.ep_size - 1) * self.sharding.split_elements
            flops += 6 * inputs[self.model.main_input_name].numel() * others
        return flops // self.mesh.sp_size

    def _track_num_input_tokens(self, inputs: Batch) -> None:
        """`_record` has counted them. Trainer would count each token once for each SP rank."""

    def _clip_grad_norm(self, model: nn.Module) -> Tensor | float:
        return self.sharding.clip_gradients(self.args.max_grad_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | float | None = None) -> Tensor | float:
        """Trainer asks just before the optimizer's step."""
        norm = self.sharding.clip_gradients(torch.inf) if grad_norm is None else grad_norm
        self.fault_watch.finite.check(0.0 if norm is None else norm)  # DeepSpeed may be told to compute none
        if self._bias_update is not None:
            self._bias_update.gradient_norm = norm
        return norm

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        control = self.control
        self._meter.stop()
        # Here and not in `log`, which a script may call on one rank.
        if control.should_log and self.state.global_step > self._logged_step:
            self._step_logs, self._logged_step = self._read_meters() | self._extra_logs(), self.state.global_step
        # A save waits until a checkpoint is enough to resume from. So does the evaluation that ranks it.
        save, evaluate = control.should_save or self._put_off_save, control.should_evaluate or self._put_off_evaluation
        waits = not self._can_save_now() or (not evaluate and self._ends_evaluated_epoch())
        self._put_off_save, self._put_off_evaluation = save and waits, evaluate and waits
        control.should_save, control.should_evaluate = save and not waits, evaluate and not waits
        super()._maybe_log_save_evaluate(*args, **kwargs)
        if not waits:
            self.fault_watch.after_step()

    def _ends_evaluated_epoch(self) -> bool:
        """Then the evaluation comes in a second call, and a run that resumed from a save before it would miss it."""
        epoch = self.state.epoch
        return self.args.eval_strategy == "epoch" and epoch % 1 == 0 and epoch >= self.args.eval_delay

    def _can_save_now(self) -> bool:
        """Between two steps: whether a checkpoint would hold all that the next one needs."""
        return self._trl is None or self._trl.can_save()

    def _read_meters(self) -> dict[str, float]:
        model, work = transformers_model(self.model), self._meter.work
        flops = model_flops(model, work, self.sharding.shape) if work.lengths else 0
        logs = self._meter.read(flops, self.sharding.compute_dtype)
        if self._router_log is not None:
            logs |= from_last_stage(self._router_log.read(), self.mesh)
        if self._sft:
            logs |= {name: mean.value for name, mean in self._sft.logs(mean_scores(self._sft.scores)).items()}
            logs["num_tokens"] = self.state.num_input_tokens_seen
        return logs

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs.update(self._step_logs)
        self._step_logs = {}
        super().log(logs, start_time)

    # Evaluation.

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """One within training. SIGTERM drops it, unless its result steers the run."""
        may_drop = self.fault_watch.leaving_evaluation(allowed=self.args.metric_for_best_model is None)
        with may_drop, torch.random.fork_rng(devices=[]):  # at pp > 1 each forward draws a number
            return super()._evaluate(*args, **kwargs)

    def evaluate(
        self,
        eval_dataset: Any = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
        **kwargs: Any,
    ) -> dict[str, float]:
        """A dict of datasets gives each one's metrics, and also the means over all of them."""
        evaluate = partial(super().evaluate, eval_dataset, ignore_keys, metric_key_prefix, **kwargs)
        if self._evaluated_parts is not None:  # Trainer comes back here for each part
            return evaluate()
        with self.fault_watch.evaluating():
            if not isinstance(self.eval_dataset if eval_dataset is None else eval_dataset, dict):
                return evaluate()
            with shadowed(self, "_evaluated_parts", parts := list[dict[str, Mean]]()):
                # TRL's own metrics come with each part's log.
                return evaluate() if self._trl else evaluate_parts(self, evaluate, parts, metric_key_prefix)

    @torch.no_grad()
    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        """Means over all targets. Trainer's mean of batch means would change with the mesh.

        So would a load-balancing loss, which is left out.
        """
        model = self.model.eval()
        if not self.is_in_train and (self.args.bf16_full_eval or self.args.fp16_full_eval):
            device = None if is_mapped(model) else self.args.device
            model.to(device, torch.bfloat16 if self.args.bf16_full_eval else torch.float16)
        if hasattr(self.optimizer, "eval"):  # schedule-free optimizers keep other weights for evaluation
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        is_loss_only = self.args.prediction_loss_only if prediction_loss_only is None else prediction_loss_only
        predictions = None
        if not is_loss_only and ((keeps_all := description == "Prediction") or self.compute_metrics is not None):
            if not self._is_supervised:
                check_no_sft_settings(self, None)
            predictions = Predictions(self, keeps_all=keeps_all)
        with self.sharding.evaluating(), shadowed(self, "_predictions", predictions):
            means = self._evaluate_batches(dataloader)
        if self._evaluated_parts is not None:
            self._evaluated_parts.append(means)
        metrics, prefix = mean_metrics([means], metric_key_prefix), f"{metric_key_prefix}_"
        if predictions is not None:
            metrics |= {prefix + name.removeprefix(prefix): value for name, value in predictions.metrics().items()}
        arrays = {} if predictions is None else predictions.arrays()
        # The length of a stream is not known, and Trainer only reports speeds from this.
        samples = self.num_examples(dataloader) if has_length(dataloader) else 0
        return EvalLoopOutput(arrays.get("predictions"), arrays.get("label_ids"), metrics, samples)

    def _evaluate_batches(self, dataloader: Any) -> dict[str, Mean]:
        if self._trl:
            return {"loss": self._trl.mean_loss(dataloader, self._count_prediction_step)}
        scores = TokenScores(self.args.device, with_entropy=self._sft is not None)
        with self._patch.scoring(scores):
            metrics = {"loss": self._mean_loss(dataloader)}
        if means := mean_scores(scores):
            metrics |= {NLL: means["nll"], "token_accuracy": means["accuracy"]}
            metrics |= self._sft.logs(means) if self._sft else {}
        return metrics

    def _mean_loss(self, dataloader: Any) -> Mean:
        total, items = torch.zeros((), dtype=torch.float64, device=self.args.device), 0
        source = self._draw(iter(dataloader))
        while drawn := list(islice(source, self.sharding.evaluation_batches)):
            batches, counts = [self._without_aux_loss(one.batch) for one in drawn], [one.items for one in drawn]
            results = self.sharding.evaluate(batches, partial(self._batch_loss, iter(counts)), self._before_stages)
            for one, result in zip(drawn, results, strict=True):
                loss, ids = result or (0, None)
                total += one.items * loss
                items += one.items
                if self._predictions is not None:
                    self._predictions.add(one.batch, ids)
                self._count_prediction_step()
        if not items:
            raise ValueError("The evaluation data has no target, so it has no loss. Check its labels.")
        # A subclass's compute_loss may differ by replica, and the ranks must agree on what they log and keep.
        return Mean(self.accelerator.reduce(total, "sum").item() / self.mesh.stage_size, items)

    def _batch_loss(self, counts: Iterator[int], batch: Batch) -> tuple[Tensor, Tensor | None]:
        """With the predicted ids, if they are wanted."""
        inputs, compute = self._prepare_inputs(batch), partial(self.compute_loss, num_items_in_batch=next(counts))
        if self._predictions is None:
            return compute(self.model, inputs), None
        result = compute(self.model, {**inputs, "output_predictions": True}, return_outputs=True)
        if not isinstance(result, tuple) or getattr(result[1], "predictions", None) is None:
            raise ValueError(
                "compute_metrics and predict() need the model's predictions. Have compute_loss pass all its inputs to "
                "the model, and return (loss, outputs) if return_outputs is set."
            )
        return result[0], result[1].predictions

    def _inference_inputs(self, batch: Batch) -> Batch:
        """For a forward that is not trained on, such as a reference model's."""
        return self._without_aux_loss(self._prepare_inputs(batch))

    def _without_aux_loss(self, inputs: Batch) -> Batch:
        return inputs if self._router_log is None else {**inputs, ROUTER_FLAG: False}

    def _count_prediction_step(self) -> None:
        self.control = self.callback_handler.on_prediction_step(self.args, self.state, self.control)  # type: ignore[has-type]
        self.fault_watch.after_evaluation_batch()

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers, for a `preprocess_logits_for_metrics` that takes the argmax. Batches need labels."""
        if not self._is_supervised:
            raise ValueError(f"{type(self).__name__} predicts no tokens. Call evaluate() for the method's own metrics.")
        with self.fault_watch.evaluating():
            return super().predict(*args, **kwargs)

    # Saving, and the end of a run.

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if self.checkpointer.wants_this_step:
            self.checkpointer.save()

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._counted, self._skipped = [], []
        with self.checkpointer.pruning_at_end():
            return super()._finalize_training(*args, **kwargs)

    def _load_best_model(self) -> None:
        self.checkpointer.load_best()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """A stock model or PEFT adapter, with its processor and whatever else its source had."""
        self.fault_watch.save_model(Path(output_dir or self.args.output_dir))
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def push_to_hub(self, *args: Any, **kwargs: Any) -> Any:
        with shadowed(self.checkpointer.exporter.configs, "is_pushing", True):
            return super().push_to_hub(*args, **kwargs)


def _take_capacity(batch: Any) -> int:
    """How many tokens the batch would hold if it were packed without a gap."""
    if CAPACITY in batch:
        return batch.pop(CAPACITY)
    tokens = next((batch[name] for name in ("input_ids", "inputs_embeds") if batch.get(name) is not None), None)
    return math.prod(tokens.shape[:2]) if isinstance(tokens, Tensor) else 0
