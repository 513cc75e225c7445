"""Sampling from a parallelized model: the SP group prefills a prompt once, and hands its state to those that decode.

Read generation.py first, then scheduling.py, prefilling.py and decoding.py.
What each kind of layer keeps is in `seqshard.mixers`.
"""

from seqshard.patches.replay import RoutedExperts
from seqshard.rollout.decoding import Sample
from seqshard.rollout.engine import Engine
from seqshard.rollout.generation import generate, prefill
from seqshard.rollout.handoff import Handoff
from seqshard.rollout.handoff_checks import HandoffWarning
from seqshard.rollout.runner import Counters
from seqshard.rollout.turns import NextTurn, Turn
from seqshard.rollout.vllm import VLLMEngine

__all__ = [
    "Counters",
    "Engine",
    "Handoff",
    "HandoffWarning",
    "NextTurn",
    "RoutedExperts",
    "Sample",
    "Turn",
    "VLLMEngine",
    "generate",
    "prefill",
]
