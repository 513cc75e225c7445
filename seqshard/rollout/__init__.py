"""Sampling from a parallelized model: the SP group prefills a prompt once, and hands its state to those that decode."""

from seqshard.rollout.decoding import Counters, Sample
from seqshard.rollout.generation import generate, prefill
from seqshard.rollout.handoff import Handoff
from seqshard.rollout.handoff_checks import HandoffWarning

__all__ = ["Counters", "Handoff", "HandoffWarning", "Sample", "generate", "prefill"]
