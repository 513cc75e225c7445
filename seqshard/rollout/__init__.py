"""Sampling from a parallelized model: the SP group prefills a prompt once, and hands its state to those that decode."""

from seqshard.rollout.admission import HandoffWarning
from seqshard.rollout.calls import generate, prefill
from seqshard.rollout.counters import Counters
from seqshard.rollout.decoding import Sample
from seqshard.rollout.handoff import Handoff

__all__ = ["Counters", "Handoff", "HandoffWarning", "Sample", "generate", "prefill"]
