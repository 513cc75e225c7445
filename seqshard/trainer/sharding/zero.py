"""DeepSpeed ZeRO 1, 2 and 3. To DeepSpeed every rank is a data-parallel one, so it shards over them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from seqshard.notices import say_once
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.optimizers import check_on_shards, fit_deepspeed
from seqshard.patches.structure import transformers_model
from seqshard.trainer.sharding.base import MIXED_PRECISION_DTYPES, ShardingStrategy, Slot, Span, worth_saving
from seqshard.trainer.sharding.collect import Shard, Weights
from seqshard.trainer.sharding.packed import check_for_zero

_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class ZeROStrategy(ShardingStrategy):
    is_sharded = True

    def __init__(self, model: nn.Module, mesh: Mesh, accelerator: Any) -> None:
        super().__init__(model, mesh, accelerator)
        self._check_packed(model)

    def _check_packed(self, model: nn.Module) -> None:
        check_for_zero(model, self._plugin.zero_stage, MIXED_PRECISION_DTYPES.get(self.accelerator.mixed_precision))

    def __str__(self) -> str:
        return f"ZeRO-{self._plugin.zero_stage}"

    @property
    def _plugin(self) -> Any:
        return self.accelerator.state.deepspeed_plugin

    @property
    def _engine(self) -> Any:
        """None until training starts."""
        return getattr(self.accelerator.deepspeed_engine_wrapped, "engine", None)

    @property
    def is_on_each_rank(self) -> bool:
        return self._plugin.zero_stage < 3

    @property
    def saves_together(self) -> bool:
        return not self.is_on_each_rank or bool(self._rounded())

    def _rounded(self) -> list[str]:
        """Those that are saved from the master weights, of which each rank has a slice."""
        return [name for name, one in self.trained().items() if self._dtypes.get(name, one.dtype) != one.dtype]

    def check_can_train(self, optimizer: Optimizer | None) -> None:
        if any(
            hasattr(weight, "_hp_mapping") or hasattr(weight, "_z3_optimizer") for weight in self.model.parameters()
        ):
            raise ValueError(
                "DeepSpeed has trained this model already, and its hooks stay on the weights. Call save_model, load "
                "the model again, and give it to a new Trainer."
            )

    def offload_optimizer(self) -> None:
        config = self._plugin.deepspeed_config
        if (given := config["zero_optimization"].get("offload_optimizer") or {}).get("device") != "cpu":
            config["zero_optimization"]["offload_optimizer"] = given | {"device": "cpu"}
            # DeepSpeed's CPU Adam would need a compiler, and could not resume from a checkpoint of torch's AdamW.
            config["zero_force_ds_cpu_optimizer"] = False

    def adopt(self, optimizer: Optimizer) -> Optimizer:
        check_on_shards(optimizer, self.mesh.device)
        fit_deepspeed(optimizer, self._plugin.deepspeed_config)
        return optimizer

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if self._engine is not None:
            yield
        elif self._plugin.zero_stage < 3:
            self.model.to(self.mesh.device)
            yield
        else:
            engine = self._engine_without_optimizer(self.model)
            try:
                yield
            finally:
                engine.destroy()
                # The next engine would keep these, and its backward would go through this one.
                for module in self.model.modules():
                    for name in ("pre_bwd_fn", "post_bwd_fn", "applied_pre_backward_ref_cnt"):
                        vars(module).pop(name, None)

    def hold_frozen(self, model: nn.Module) -> None:
        # An engine removes its hooks when it is collected.
        if "_seqshard_engine" not in vars(model):
            self._check_packed(model)
            vars(model)["_seqshard_engine"] = self._engine_without_optimizer(model)

    def _engine_without_optimizer(self, model: nn.Module) -> Any:
        """Stage 3 gathers weights in hooks, which only an engine installs."""
        import deepspeed

        given = self._plugin.deepspeed_config
        zero = {"stage": 3 if self._plugin.zero_stage == 3 else 0, "stage3_param_persistence_threshold": 0}
        zero |= {key: value for key, value in given["zero_optimization"].items() if key == "offload_param"}
        precision = {name: {"enabled": self.accelerator.mixed_precision == name} for name in ("bf16", "fp16")}
        config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, **precision}
        return deepspeed.initialize(model=model, config=config)[0]

    def shape(self, weight: Tensor) -> list[int]:
        return list(getattr(weight, "ds_shape", weight.shape))

    def slots(self, optimizer: Any) -> list[Slot]:
        return self._partitions() if self._plugin.zero_stage == 3 else self._group_slices()

    def _group_slices(self) -> list[Slot]:
        """Stages 1 and 2 flatten each group of weights, and give each rank a slice."""
        inner = self._engine.optimizer.optimizer
        slots = [Slot(inner, group["params"][0], []) for group in inner.param_groups]
        for name, weight in self.trained().items():
            if (fragment := weight._hp_mapping) is not None:  # type: ignore[attr-defined]
                within, here = fragment.lp_fragment_address, fragment.hp_fragment_address
                slots[fragment.param_group_index].spans.append(Span(name, within.start, here.start, here.numel))
        return slots

    def _partitions(self) -> list[Slot]:
        """Stage 3 pads each weight and cuts it evenly, then joins a rank's parts into sub-groups."""
        zero = self._engine.optimizer
        flats = zero.fp32_partitioned_groups_flat
        slots = [Slot(zero._sub_group_optimizer(index), flat, []) for index, flat in enumerate(flats)]
        for name, weight in self.trained().items():
            index, offset, padded = zero.grad_position[zero.get_param_id(weight)]
            size = weight.ds_numel  # type: ignore[attr-defined]
            start = min(padded * zero._get_param_partition_rank(weight), size)
            slots[index].spans.append(Span(name, start, offset, min(padded, size - start)))
        return slots

    def stepper(self, optimizer: Any) -> Optimizer:
        return self._engine.optimizer.optimizer

    def slots_changed(self, optimizer: Any) -> None:
        zero = self._engine.optimizer
        if self._plugin.zero_stage < 3:
            zero.update_lp_params()
            return
        # What a step does around the optimizer's own.
        zero._partition_all_parameters()
        for index in range(len(zero.fp32_partitioned_groups_flat)):
            zero._reassign_or_swap_out_partitioned_parameters(index)
        if zero.persistent_parameters:
            zero.persistent_parameters[0].all_gather(zero.persistent_parameters)
        zero.invalidate_secondary_tensor()

    def loss_scale(self) -> dict[str, Any]:
        if not self._engine.fp16_enabled():
            return {}
        return {
            name: value for name, value in vars(self._engine.optimizer.loss_scaler).items() if name in _SCALER_STATE
        }

    def set_loss_scale(self, state: dict[str, Any]) -> None:
        if state and state.keys() == self.loss_scale().keys():
            vars(self._engine.optimizer.loss_scaler).update(state)

    def collect(self, job: Callable[[Weights], None], with_base: bool = False) -> None:
        # Saving undoes the renamings of loading. Under ZeRO-3 transformers notes all that it knows, used or not,
        # and would save names that no model has.
        inner = transformers_model(self.model)
        if conversions := getattr(inner, "_weight_conversions", None):
            inner._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
        super().collect(job, with_base)

    def _shards(self, state: dict[str, Tensor]) -> dict[str, Shard]:
        """A trained weight that the model holds in another dtype than is saved comes from the master weights."""
        shards = super()._shards(state)
        rounded = self._rounded() if self._engine is not None else []
        slots = self.slots(None) if rounded else []
        masters = {
            span.name: (span.start, slot.tensor.detach().view(-1)[span.offset : span.offset + span.length])
            for slot in slots
            for span in slot.spans
        }
        for name in shards.keys() & rounded:
            start, values = masters.get(name, (0, torch.empty(0)))
            shards[name] = shards[name]._replace(start=start, values=values)
        return shards

    def _held(self, weight: Any) -> tuple[int, Tensor]:
        if not hasattr(weight, "ds_tensor"):
            return 0, weight
        start = min(len(weight.ds_tensor) * dist.get_rank(weight.ds_process_group), weight.ds_numel)
        return start, weight.ds_tensor[: weight.ds_numel - start]

    def own_weights(self, model: nn.Module) -> Weights:
        if self._rounded():
            say_once(
                f"Rank 0 saves alone, so the weights are rounded to {self.accelerator.mixed_precision}, as "
                "transformers' Trainer saves them. Call save_model on every rank to keep the fp32 master weights."
            )
        return Weights.of(worth_saving(model), self._dtypes)

    @contextmanager
    def _unsharded(self, tensor: Tensor, dtype: torch.dtype) -> Iterator[Tensor]:
        from deepspeed import zero
        from deepspeed.utils import safe_get_full_fp32_param

        if self._engine is not None and tensor.requires_grad and dtype != tensor.dtype:
            yield safe_get_full_fp32_param(tensor)
        else:
            with zero.GatheredParameters([tensor]):
                yield tensor
