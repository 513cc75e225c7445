"""Trainer settings under which a sharded step would not equal one process's."""

from typing import Any

from seqshard.parallel.mesh import Mesh

_OWN_LOSS = "Override compute_loss, as docs/api.md shows."


def check_settings(trainer: Any, mesh: Mesh) -> None:
    args, accelerator = trainer.args, trainer.accelerator
    other = accelerator.parallelism_config
    refusals = [
        (
            trainer.compute_loss_func,
            f"compute_loss_func needs logits, which seqshard never builds. {_OWN_LOSS}",
        ),
        (
            args.label_smoothing_factor,
            "label_smoothing_factor needs logits, which seqshard never builds. Set it to 0.",
        ),
        (
            trainer.compute_metrics,
            "compute_metrics needs logits, which seqshard never builds. Leave it out; evaluate() gives the loss.",
        ),
        (trainer.model_init, "model_init would replace the parallelized model. Pass model= instead."),
        (
            args.neftune_noise_alpha,
            "NEFTune scales its noise by the sequence's length, which a shard does not see. "
            "Leave neftune_noise_alpha unset.",
        ),
        (
            args.use_liger_kernel,
            "use_liger_kernel replaces the forward that seqshard has patched. Set it to False.",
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
            "split_batches and dispatch_batches cut a batch by rank, but an SP group needs it whole. Turn them off.",
        ),
        (
            other is not None and (other.sp_enabled or other.cp_enabled or other.tp_enabled),
            "accelerate's own sequence, context or tensor parallelism is on as well. "
            "Remove it from parallelism_config; the mesh alone sets sp.",
        ),
        (
            trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled,
            "seqshard.Trainer runs on DDP only. Use an accelerate config without FSDP or DeepSpeed.",
        ),
        (
            args.n_gpu > 1,
            f"One process sees {args.n_gpu} GPUs, so Trainer would use DataParallel. "
            "Launch one process for each GPU, or show this one a single GPU.",
        ),
        (
            accelerator.num_processes != mesh.world_size,
            f"The mesh has {mesh.world_size} ranks, but accelerate sees {accelerator.num_processes}, so gradients "
            "would not be averaged. On CPU, pass TrainingArguments(use_cpu=True).",
        ),
    ]
    for applies, message in refusals:
        if applies:
            raise ValueError(message)
