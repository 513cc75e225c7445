"""`transformers.Trainer`, with an SP group in the place of a rank."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from itertools import compress, islice
from typing import Any

import torch
from accelerate import DistributedType
from torch import Tensor, nn
from transformers import TrainingArguments
from transformers.trainer_utils import EvalLoopOutput, has_length

from seqshard.errors import UnsupportedModelError
from seqshard.loss.fused import TokenScores
from seqshard.parallel.mesh import Mesh, init_mesh
from seqshard.parallel.pipeline import from_all_stages, from_last_stage
from seqshard.parallel.timeouts import run_timeout, share_timeout
from seqshard.patches.checks.modules import is_classifier
from seqshard.patches.device_map import devices_of, is_mapped
from seqshard.patches.flops import model_flops
from seqshard.patches.parallelize import options_of, parallelize, transformers_model
from seqshard.patches.pipeline.split import mesh_of
from seqshard.patches.routers import ROUTER_FLAG
from seqshard.patches.state import is_patched, patch_of
from seqshard.trainer.batches import BatchingTrainer
from seqshard.trainer.checks import check_bases, check_settings
from seqshard.trainer.dataloader import empty_batch
from seqshard.trainer.export.configs import ConfiguringTrainer
from seqshard.trainer.faults.fault_watch import WatchingTrainer
from seqshard.trainer.integrations import SFTSettings, apply_kernels, is_sft_trainer, remove_fused_head
from seqshard.trainer.methods.value_head import ValueHead
from seqshard.trainer.metrics import RouterLog, Throughput, mean_scores
from seqshard.trainer.sharding.select import deepspeed_allowed, switch_fsdp_on, wants_fsdp, weights_of
from seqshard.trainer.stages import StagingTrainer


class Trainer(StagingTrainer, BatchingTrainer, WatchingTrainer, ConfiguringTrainer):
    """Takes a stock or parallelized model and any collator. Batch sizes are per DP replica.

    `mesh` defaults to the one that the model was parallelized with or loaded for, and else to `init_mesh()`.
    `save_minutes` also saves a checkpoint once that long has passed since the last one.
    It is also a mixin: `class SFTTrainer(seqshard.Trainer, trl.SFTTrainer)`.
    """

    _trains_classifier = _trains_value_head = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_bases(cls, Trainer)

    def __init__(self, *args: Any, mesh: Mesh | None = None, save_minutes: float = 0, **kwargs: Any) -> None:
        if isinstance(save_minutes, bool) or not isinstance(save_minutes, int | float) or not save_minutes >= 0:
            raise ValueError(f"save_minutes is {save_minutes!r}. Pass a number of minutes, or 0 to turn it off.")
        self._given_mesh, self._save_minutes = mesh, save_minutes
        super().__init__(*args, **kwargs)
        inner = transformers_model(self.model)
        patch = patch_of(inner) if is_patched(inner) else None
        self.mesh = mesh or mesh_of(inner) or init_mesh()
        check_settings(self)
        if self.args.ddp_timeout != TrainingArguments.ddp_timeout:  # the mesh may have started the default group first
            share_timeout(run_timeout(asked=self.args.ddp_timeout_delta))
        if is_classifier(inner) and not self._trains_classifier:
            raise UnsupportedModelError(
                f"{type(inner).__name__} predicts no tokens, so {type(self).__name__} cannot train it. Load it with "
                "AutoModelForCausalLM, or train it on pairs with seqshard.RewardTrainer."
            )
        if isinstance(getattr(inner, "value_head", None), ValueHead) and not self._trains_value_head:
            raise ValueError(
                "The model still has PPO's value head, which would be saved with it. Run `del model.value_head`, "
                "or load the saved model."
            )
        if patch is not None and patch.mesh is not self.mesh:
            raise ValueError(
                f"The model was parallelized at {patch.mesh}, but the Trainer's mesh has {self.mesh}. "
                "Pass the same mesh to both, or to one only."
            )
        if is_sft := any(map(is_sft_trainer, type(self).__mro__)):
            remove_fused_head(inner)
        apply_kernels(self, inner)
        parallelize(self.model, self.mesh, **options_of(inner))
        self._patch = patch_of(inner)
        self._backbone = self._patch.family.backbone(inner)
        self._weights = weights_of(self.model, self.mesh, self.accelerator, self.args)
        self._sft = SFTSettings(self, inner) if is_sft else None
        # The loss arrives divided by the whole step's targets, so Trainer must not divide it again.
        self.model_accepts_loss_kwargs = True
        self._meter = Throughput(self.mesh, set(devices_of(inner)))
        self._forwards_with_tokens, self._step_logs = 1, dict[str, float]()
        self._router_log = RouterLog() if self._patch.has_routers else None

    def create_accelerator_and_postprocess(self) -> None:
        with deepspeed_allowed(self.args):
            super().create_accelerator_and_postprocess()
        if wants_fsdp(self.args) and self.accelerator.distributed_type == DistributedType.MULTI_CPU:
            switch_fsdp_on(self.accelerator, self.args.fsdp_plugin_args)
            self.is_fsdp_enabled = True

    def is_local_process_zero(self) -> bool:
        """Trainer goes by the local index, which is 0 on every rank that sees only its own GPU."""
        return self.accelerator.is_local_main_process

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        self._weights.place()
        optimizer = super().create_optimizer(*args, **kwargs)
        # DeepSpeed drops empty groups, and a checkpoint's groups must not depend on the way of sharding.
        if self.lr_scheduler is None:
            sizes = zip(
                *from_all_stages([len(one["params"]) for one in optimizer.param_groups], self.mesh), strict=True
            )
            optimizer.param_groups[:] = compress(optimizer.param_groups, map(any, sizes))
        self._weights.adopt(optimizer)
        return optimizer

    def _clip_grad_norm(self, model: nn.Module) -> Tensor | float:
        return self._weights.clip_gradients(self.args.max_grad_norm)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], int]:
        self._meter.start()
        self.model.train()  # as in the forward, for what a jump in position_ids means depends on it
        self._waiting = []
        drawn = list(islice(self._draw(epoch_iterator), num_batches))
        if not drawn:
            return [], 0
        batches, rooms, token_counts, target_counts = map(list, zip(*drawn, strict=True))
        tokens, targets = sum(token_counts), sum(target_counts)
        # A stream may end within a step, and transformers 5.17 then carries its gradients into the next one.
        batches += [empty_batch() for _ in range(num_batches - len(batches))]
        # A forward without any token has no balance loss, and must not thin out the others'.
        self._forwards_with_tokens = max(sum(map(bool, token_counts)), 1)
        if self._router_log is not None:
            self._router_log.start_step()
        self._meter.tokens += tokens
        self._meter.room += sum(rooms)
        for batch in batches[: len(drawn)] if self.mesh.sp_rank == 0 else ():
            self._meter.work.add(self._backbone, batch)
            self._note_batch(batch, max(self._meter.work.lengths, default=0))
        if self.args.include_num_input_tokens_seen != "no" or self._sft:
            self.state.num_input_tokens_seen += tokens
        return batches, targets

    def _track_num_input_tokens(self, inputs: dict[str, Any]) -> None:
        """`get_batch_samples` has counted them. Trainer would count each token once for each SP rank."""

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Any],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Any:
        """The step's loss must be the mean of the ranks' results. The model's loss already is, on every rank."""
        options = {"num_items_in_batch": num_items_in_batch, "return_dict": True}
        if self.model.training and num_items_in_batch is not None:
            options["accumulation_steps"] = self._forwards_with_tokens
        outputs = model(**{**(self._sft.arguments if self._sft else {}), **inputs, **options})
        if self._router_log is not None and self.model.training:
            self._router_log.add(outputs, self._forwards_with_tokens)
        loss = self._sft.loss(outputs, num_items_in_batch) if self._sft else outputs.loss
        return (loss, outputs) if return_outputs else loss

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._patch.scoring(self._sft.scores) if self._sft else nullcontext():
            return super().training_step(*args, **kwargs)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._meter.stop()
        # Here and not in `log`, which a script may call on one rank.
        if self.control.should_log and self.state.global_step > self._globalstep_last_logged:
            self._step_logs = self._read_meters()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _read_meters(self) -> dict[str, float]:
        model, work = transformers_model(self.model), self._meter.work
        flops = model_flops(model, work, self._weights.shape) if work.lengths else 0
        logs = self._meter.read(flops, self._weights.compute_dtype)
        if self._router_log is not None:
            logs |= from_last_stage(self._router_log.read(), self.mesh)
        if self._sft:
            logs |= self._sft.logs(mean_scores(self._sft.scores)) | {"num_tokens": self.state.num_input_tokens_seen}
        return logs

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        logs.update(self._step_logs)
        self._step_logs = {}
        super().log(logs, start_time)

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

        So would a balance loss, which is left out.
        """
        model = self.model.eval()
        if not self.is_in_train and (self.args.bf16_full_eval or self.args.fp16_full_eval):
            device = None if is_mapped(model) else self.args.device
            model.to(device, torch.bfloat16 if self.args.bf16_full_eval else torch.float16)
        if hasattr(self.optimizer, "eval"):  # schedule-free optimizers keep other weights for evaluation
            self.optimizer.eval()
        self.callback_handler.eval_dataloader = dataloader
        with self._weights.evaluating():
            metrics = {
                f"{metric_key_prefix}_{name}": value for name, value in self._evaluate_batches(dataloader).items()
            }
        # The length of a stream is not known, and Trainer only reports speeds from this.
        samples = self.num_examples(dataloader) if has_length(dataloader) else 0
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=samples)

    def _evaluate_batches(self, dataloader: Any) -> dict[str, float]:
        scores = TokenScores(self.args.device, with_entropy=self._sft is not None)
        with self._patch.scoring(scores):
            metrics = {"loss": self._mean_loss(dataloader)}
        if means := mean_scores(scores):
            metrics["perplexity"] = torch.tensor(means["nll"], dtype=torch.float64).exp().item()
            metrics |= {"token_accuracy": means["accuracy"], **(self._sft.logs(means) if self._sft else {})}
        return metrics

    def _mean_loss(self, dataloader: Any) -> float:
        total, items = torch.zeros((), dtype=torch.float64, device=self.args.device), 0
        drawn = self._draw(iter(dataloader))
        while some := list(islice(drawn, self._batches_at_once)):
            batches, counts = [self._without_balance(batch) for batch, *_ in some], [count for *_, count in some]
            losses = self._evaluate_each(batches, partial(self._batch_loss, iter(counts)))
            for count, loss in zip(counts, losses, strict=True):
                total += 0 if loss is None else count * loss
                items += count
                self._count_prediction_step()
        if not items:
            raise ValueError("The evaluation data has no target, so it has no loss. Check its labels.")
        # A subclass's compute_loss may differ by replica, and the ranks must agree on what they log and keep.
        return self.accelerator.reduce(total, "sum").item() / self.mesh.stage_size / items

    def _batch_loss(self, counts: Iterator[int], batch: dict[str, Any]) -> Tensor:
        return self.compute_loss(self.model, self._prepare_inputs(batch), num_items_in_batch=next(counts))

    def _without_balance(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs if self._router_log is None else {**inputs, ROUTER_FLAG: False}

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError(
            "predict() returns logits, which seqshard never builds. Call evaluate() for the loss, or "
            "model(..., output_log_probs=True) for each token's log-probability."
        )
