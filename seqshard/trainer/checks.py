"""Models and Trainer settings under which a sharded step would not equal one process's."""

import math
from typing import Any

import transformers
from torch import nn
from torch.distributed.tensor import DTensor

from seqshard.errors import UnsupportedModelError
from seqshard.parallel.mesh import check_accelerate
from seqshard.patches.device_map import is_mapped
from seqshard.patches.experts import routed_experts
from seqshard.patches.pipeline.stage import full_structure
from seqshard.patches.state import is_patched, patch_of
from seqshard.patches.structure import is_classifier, transformers_model
from seqshard.trainer.integrations import TRL_METHODS, is_from_trl, is_sft_trainer, is_trl_method
from seqshard.trainer.methods.value_head import ValueHead
from seqshard.trainer.optimizers.names import optimizer_refusal

SHARDED_STAGES = (
    "FSDP2 and ZeRO shard each weight over all ranks, but at pp > 1 a weight belongs to one stage. "
    "Launch with plain DDP, or use pp=1."
)
_OWN_LOSS = "Override compute_loss, as docs/scripts.md shows."
_ROUNDING_ZERO_KEYS = ("zero_quantized_gradients", "zero_quantized_nontrainable_weights", "zero_quantized_weights")


def check_bases(cls: type, ours: type) -> None:
    """A class that mixes `ours` in must not lose another trainer's loss to it, or put TRL's before it."""
    place = cls.__mro__.index(ours)
    theirs = [base for base in cls.__mro__ if is_from_trl(base) and not base.__name__.startswith("_")]
    for base in filter(lambda base: issubclass(base, transformers.Trainer), theirs):
        name = base.__name__
        if not is_sft_trainer(base) and not is_trl_method(base):
            distills = any(word in name for word in ("Distillation", "GKD", "GOLD", "MiniLLM"))
            remedy = "Use seqshard.DistillationTrainer." if distills else "docs/rl.md has seqshard's own trainers."
            raise TypeError(
                f"seqshard.Trainer cannot be mixed into {base.__module__}.{name}, only into TRL's SFTTrainer, "
                f"{', '.join(TRL_METHODS)}. {remedy}"
            )
        if cls.__mro__.index(base) < place:
            raise TypeError(f"{cls.__name__} must name seqshard.Trainer before {name} among its bases.")
        if method := next((one for one in cls.__mro__[:place] if one.__module__.startswith("seqshard.")), None):
            raise TypeError(
                f"seqshard.{method.__name__} has a loss of its own. Mix seqshard.Trainer into TRL's {name}."
            )
    if any(map(is_trl_method, theirs)):  # their loss is kept
        return
    for base in cls.__mro__[place + 1 :]:
        if "compute_loss" in vars(base) and base is not transformers.Trainer and not is_sft_trainer(base):
            raise TypeError(
                f"{base.__name__} has a loss of its own, which seqshard.Trainer would replace in {cls.__name__}. "
                f"Inherit from seqshard.Trainer alone or with one of TRL's trainers. {_OWN_LOSS}"
            )


def check_model(trainer: Any, model: nn.Module, *, takes_classifier: bool, takes_value_head: bool) -> None:
    if is_classifier(model) and not takes_classifier:
        raise UnsupportedModelError(
            f"{type(model).__name__} predicts no tokens, so {type(trainer).__name__} cannot train it. Load it with "
            "AutoModelForCausalLM, or train it on pairs with seqshard.RewardTrainer."
        )
    if isinstance(getattr(model, "value_head", None), ValueHead) and not takes_value_head:
        raise ValueError(
            "The model still has PPO's value head, which would be saved with it. Run `del model.value_head`, "
            "or load the saved model."
        )
    if is_patched(model) and (mesh := patch_of(model).mesh) is not trainer.mesh:
        raise ValueError(
            f"The model was parallelized at {mesh}, but the Trainer's mesh has {trainer.mesh}. "
            "Pass the same mesh to both, or to one only."
        )


def check_no_sft_settings(trainer: Any, loss_type: str | None) -> None:
    """For a trainer of pairs or of sampled responses."""
    name = type(trainer).__name__
    if trainer.args.neftune_noise_alpha:
        raise ValueError(
            f"NEFTune would add noise to the outputs that {name} compares with each other. "
            "Leave neftune_noise_alpha unset."
        )
    if loss_type is not None:
        raise ValueError(f"loss_type chooses a supervised loss, and {name} has its own: docs/rl.md. Leave it out.")
    if trainer.compute_metrics or trainer.preprocess_logits_for_metrics:
        raise ValueError(
            f"{name} evaluates no predicted tokens. Leave compute_metrics and preprocess_logits_for_metrics out; "
            "evaluate() gives the method's own metrics."
        )


def check_settings(trainer: Any, splits_layers: bool = True, has_frozen_experts: bool = False) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    check_accelerate()
    refusals = [
        (
            callable(trainer.compute_loss_func),  # on older transformers, TRL puts a string there
            f"compute_loss_func needs logits, which seqshard never builds. {_OWN_LOSS}",
        ),
        (
            args.label_smoothing_factor,
            "label_smoothing_factor needs logits, which seqshard never builds. Set it to 0.",
        ),
        (trainer.model_init, "model_init would replace the parallelized model. Pass model= instead."),
        (
            not 0 <= (args.neftune_noise_alpha or 0) < math.inf,
            f"neftune_noise_alpha is {args.neftune_noise_alpha}. Pass a number above 0, such as 5, or leave it unset.",
        ),
        (
            args.auto_find_batch_size,
            "auto_find_batch_size lets one rank restart alone, and the others would hang. Set the batch size.",
        ),
        (
            args.train_sampling_strategy == "batch_rebalance",
            "batch_rebalance gives the ranks of an SP group different batches. Choose another sampling strategy.",
        ),
        (
            not args.dataloader_in_order,
            "dataloader_in_order=False gives the ranks of an SP group different batches. Set it to True.",
        ),
        (
            accelerator.split_batches or accelerator.dispatch_batches,
            "split_batches and dispatch_batches cut a batch by rank, but an SP group needs all of it. Turn them off.",
        ),
        (
            args.save_on_each_node,
            "save_on_each_node cannot give each machine a complete checkpoint, as each rank saves its own part. "
            "Put output_dir on a file system that all machines share.",
        ),
        (
            any(isinstance(weight, DTensor) for weight in trainer.model.parameters()),
            "The model is sharded already. Pass it unsharded, and choose FSDP2 in the accelerate config.",
        ),
        (
            is_mapped(trainer.model)
            and (trainer.mesh.world_size > 1 or trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled),
            "A device_map has placed the model, and Trainer can train that only in one plain process. Launch one "
            "without FSDP2 or ZeRO, or load the model without a device_map and split its layers with pp.",
        ),
        (
            args.n_gpu > 1,
            f"One process sees {args.n_gpu} GPUs, so Trainer would use DataParallel. "
            "Launch one process for each GPU, show this one a single GPU, or load the model with a device_map.",
        ),
    ]
    if trainer.mesh.ep_size > 1:
        refusals += _expert_refusals(trainer, has_frozen_experts)
    if trainer.mesh.pp_size > 1:
        refusals += _stage_refusals(trainer, splits_layers)
    elif trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        refusals += _sharding_refusals(args)
        refusals += _fsdp_refusals(accelerator) if trainer.is_fsdp_enabled else _deepspeed_refusals(accelerator)
    layout = {"is_fsdp": trainer.is_fsdp_enabled, "is_zero": trainer.is_deepspeed_enabled}
    if refusal := optimizer_refusal(args.optim.value, ranks=trainer.mesh.world_size, pp=trainer.mesh.pp_size, **layout):
        refusals.append((True, refusal))
    for applies, message in refusals:
        if applies:
            raise ValueError(message)


def _expert_refusals(trainer: Any, has_frozen_experts: bool) -> list[tuple[Any, str]]:
    ep, inner = trainer.mesh.ep_size, transformers_model(trainer.model)
    with full_structure(inner):
        has_experts = bool(routed_experts(inner)) or has_frozen_experts
    return [
        (not has_experts, f"ep is {ep}, but {type(inner).__name__} has no fused, routed experts to split. Use ep=1."),
        (
            trainer.is_deepspeed_enabled,
            f"ZeRO averages and shards each weight over all ranks, but at ep={ep} they hold different experts. Use "
            "FSDP2 or DDP, or ep=1.",
        ),
        (
            trainer.accelerator.mixed_precision not in ("no", "bf16"),
            f"Each rank would scale {trainer.accelerator.mixed_precision} by its own experts. At ep > 1, use bf16.",
        ),
    ]


def _stage_refusals(trainer: Any, splits_layers: bool) -> list[tuple[Any, str]]:
    args, inner = trainer.args, transformers_model(trainer.model)
    stage = patch_of(inner).stage if is_patched(inner) else None
    return [
        (
            not splits_layers,
            f"{type(trainer).__name__} samples responses, which needs all layers in one process. Use pp=1, and shard "
            "the weights with FSDP2 or ZeRO-3.",
        ),
        (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled, SHARDED_STAGES),
        (
            not trainer.compute_loss.__module__.startswith("seqshard."),
            "At pp > 1 only the last stage gets the model's output, so a compute_loss of your own could leave ranks "
            "waiting for each other. Remove it, or use pp=1.",
        ),
        (
            trainer.accelerator.mixed_precision not in ("no", "bf16"),
            f"Each stage would scale {trainer.accelerator.mixed_precision} on its own. At pp > 1, use bf16.",
        ),
        (
            args.use_liger_kernel,
            "use_liger_kernel looks for all layers when training starts, and a stage has only its own. Turn it off, "
            "and apply Liger to the model before it is split.",
        ),
        (
            getattr(args, "activation_offloading", False),
            "activation_offloading needs each backward before the next forward. Turn it off, or use pp=1.",
        ),
        (
            stage is not None and stage.adapters != set(getattr(inner, "peft_config", ())),
            "An adapter was added or merged after the layers were split, so PEFT saw only this stage's modules. "
            "At pp > 1, apply PEFT before parallelize, and merge a saved adapter at pp=1.",
        ),
    ]


def _sharding_refusals(args: Any) -> list[tuple[Any, str]]:
    return [
        (
            args.bf16_full_eval or args.fp16_full_eval,
            "bf16_full_eval and fp16_full_eval cannot cast sharded weights. Turn them off, and use mixed precision.",
        ),
    ]


def _fsdp_refusals(accelerator: Any) -> list[tuple[Any, str]]:
    plugin = accelerator.state.fsdp_plugin
    return [
        (plugin.fsdp_version != 2, "The accelerate config asks for FSDP1. Set fsdp_version: 2 in its fsdp_config."),
        (plugin.ignored_modules, "FSDP2 would not average the gradients of its ignored modules. Name none."),
        (
            getattr(plugin, "activation_checkpointing_offload", False),
            "seqshard does not offload FSDP2's checkpointed activations. Turn that off in the accelerate config.",
        ),
    ]


def _deepspeed_refusals(accelerator: Any) -> list[tuple[Any, str]]:
    plugin = accelerator.state.deepspeed_plugin
    value, mismatches = plugin.get_value, getattr(plugin.hf_ds_config, "mismatches", [])
    rounding = [key for key in _ROUNDING_ZERO_KEYS if value(f"zero_optimization.{key}")]
    devices = [value(f"zero_optimization.offload_{part}.device") for part in ("optimizer", "param")]
    optimizer = value("optimizer.type", "Adam")
    return [
        (plugin.zero_stage not in (1, 2, 3), "ZeRO stage 0 shards nothing. Choose stage 1, 2 or 3, or use DDP."),
        (
            value("tensor_parallel.autotp_size", 1) > 1 or value("sequence_parallel_size", 1) > 1,
            "DeepSpeed's own sequence or tensor parallelism is on as well. Remove it; the mesh alone sets sp.",
        ),
        (rounding, f"ZeRO's {', '.join(rounding)} would change the gradients. Turn that off."),
        ("nvme" in devices, "A checkpoint cannot hold what ZeRO has offloaded to NVMe. Offload to cpu."),
        (
            optimizer.lower() not in ("adagrad", "adam", "adamw", "lion", "rmsprop", "sgd"),
            f"DeepSpeed's {optimizer} would take other steps on a shard than on the full weight. Choose AdamW.",
        ),
        (
            mismatches,
            f"The DeepSpeed config differs from the training settings ({'; '.join(map(str.strip, mismatches))}). "
            "Set those keys to auto in it, or leave them out.",
        ),
    ]
