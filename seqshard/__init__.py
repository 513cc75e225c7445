"""Exact sequence-parallel fine-tuning of stock Hugging Face models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from seqshard.errors import BatchError, CheckpointError, NonFiniteError, RankError, RewardError, UnsupportedModelError

if TYPE_CHECKING:
    from seqshard import loss, rollout
    from seqshard.loss import compute_rolled_labels
    from seqshard.parallel.mesh import Mesh, init_mesh
    from seqshard.patches import Family, parallelize, register, unparallelize
    from seqshard.patches.authors import token_wise
    from seqshard.patches.compiling import compile_layers
    from seqshard.patches.pixels import to_device
    from seqshard.patches.stage_loading import load_stage
    from seqshard.trainer.base import Trainer
    from seqshard.trainer.loader import replica_loader
    from seqshard.trainer.methods.grpo import GRPOTrainer
    from seqshard.trainer.methods.pairs import DPOTrainer, RewardTrainer
    from seqshard.trainer.methods.ppo import PPOTrainer
    from seqshard.verification.entry import verify

__all__ = [
    "BatchError",
    "CheckpointError",
    "DPOTrainer",
    "Family",
    "GRPOTrainer",
    "Mesh",
    "NonFiniteError",
    "PPOTrainer",
    "RankError",
    "RewardError",
    "RewardTrainer",
    "Trainer",
    "UnsupportedModelError",
    "compile_layers",
    "compute_rolled_labels",
    "init_mesh",
    "load_stage",
    "loss",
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
    "DPOTrainer": "seqshard.trainer.methods.pairs",
    "Family": "seqshard.patches",
    "GRPOTrainer": "seqshard.trainer.methods.grpo",
    "Mesh": "seqshard.parallel.mesh",
    "PPOTrainer": "seqshard.trainer.methods.ppo",
    "RewardTrainer": "seqshard.trainer.methods.pairs",
    "Trainer": "seqshard.trainer.base",
    "compile_layers": "seqshard.patches.compiling",
    "compute_rolled_labels": "seqshard.loss",
    "init_mesh": "seqshard.parallel.mesh",
    "load_stage": "seqshard.patches.stage_loading",
    "parallelize": "seqshard.patches",
    "register": "seqshard.patches",
    "replica_loader": "seqshard.trainer.loader",
    "to_device": "seqshard.patches.pixels",
    "token_wise": "seqshard.patches.authors",
    "unparallelize": "seqshard.patches",
    "verify": "seqshard.verification.entry",
}


def __getattr__(name: str) -> Any:
    if name in ("loss", "rollout"):
        return import_module(f"seqshard.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'seqshard' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
