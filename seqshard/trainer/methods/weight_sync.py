"""Bring the trained weights to an outside engine."""

from seqshard.rollout.engine import Engine
from seqshard.trainer.trainer import Trainer


def push_weights(trainer: Trainer, engine: Engine, version: int) -> None:
    """Every rank must make this call."""
    trainer.sharding.collect(lambda weights: engine.update_weights(weights, version))
