"""Exact sequence-parallel fine-tuning of stock Hugging Face models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqshard.errors import (
    BatchError,
    CheckpointError,
    EngineError,
    NonFiniteError,
    RankError,
    RewardError,
    RolloutError,
    UnsupportedModelError,
)

if TYPE_CHECKING:
    from seqshard import loss, rollout
    from seqshard.loss import compute_rolled_labels
    from seqshard.parallel.mesh import Mesh, init_mesh
    from seqshard.patches.checks.authors import token_wise
    from seqshard.patches.families.base import Family, register
    from seqshard.patches.families.multimodal import ImageTextFamily
    from seqshard.patches.lazy_loading import load_lazily
    from seqshard.patches.loading import load_stage
    from seqshard.patches.parallelize import compile_layers, parallelize, unparallelize
    from seqshard.patches.vision.transfer import to_device
    from seqshard.trainer.dataloader import replica_loader
    from seqshard.trainer.methods.distillation import DistillationTrainer
    from seqshard.trainer.methods.grpo import GRPOTrainer
    from seqshard.trainer.methods.ppo import PPOTrainer
    from seqshard.trainer.methods.preference import DPOTrainer, RewardTrainer
    from seqshard.trainer.optimizers.muon import muon
    from seqshard.trainer.trainer import Trainer
    from seqshard.verification.verify import verify

__all__ = [
    "BatchError",
    "CheckpointError",
    "DPOTrainer",
    "DistillationTrainer",
    "EngineError",
    "Family",
    "GRPOTrainer",
    "ImageTextFamily",
    "Mesh",
    "NonFiniteError",
    "PPOTrainer",
    "RankError",
    "RewardError",
    "RewardTrainer",
    "RolloutError",
    "Trainer",
    "UnsupportedModelError",
    "compile_layers",
    "compute_rolled_labels",
    "init_mesh",
    "load_lazily",
    "load_stage",
    "loss",
    "muon",
    "parallelize",
    "register",
    "replica_loader",
    "rollout",
    "to_device",
    "token_wise",
    "unparallelize",
    "verify",
]

# Loaded on first use: transformers' Trainer imports every optional package that it finds, and the
# command line should reject a bad recipe without waiting for torch.
_HOMES = {
    "DPOTrainer": "seqshard.trainer.methods.preference",
    "DistillationTrainer": "seqshard.trainer.methods.distillation",
    "Family": "seqshard.patches.families.base",
    "ImageTextFamily": "seqshard.patches.families.multimodal",
    "GRPOTrainer": "seqshard.trainer.methods.grpo",
    "Mesh": "seqshard.parallel.mesh",
    "PPOTrainer": "seqshard.trainer.methods.ppo",
    "RewardTrainer": "seqshard.trainer.methods.preference",
    "Trainer": "seqshard.trainer.trainer",
    "compile_layers": "seqshard.patches.parallelize",
    "compute_rolled_labels": "seqshard.loss",
    "init_mesh": "seqshard.parallel.mesh",
    "load_lazily": "seqshard.patches.lazy_loading",
    "load_stage": "seqshard.patches.loading",
    "muon": "seqshard.trainer.optimizers.muon",
    "parallelize": "seqshard.patches.parallelize",
    "register": "seqshard.patches.families.base",
    "replica_loader": "seqshard.trainer.dataloader",
    "to_device": "seqshard.patches.vision.transfer",
    "token_wise": "seqshard.patches.checks.authors",
    "unparallelize": "seqshard.patches.parallelize",
    "verify": "seqshard.verification.verify",
}


def __getattr__(name: str) -> Any:
    if name in ("loss", "rollout"):
        return import_module(f"seqshard.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'seqshard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
