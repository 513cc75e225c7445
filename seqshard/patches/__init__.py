"""`parallelize`, and the model families that it knows."""

from seqshard.patches import dense as dense  # registers its families
from seqshard.patches.apply import parallelize, unparallelize
from seqshard.patches.family import Family, register

__all__ = ["Family", "parallelize", "register", "unparallelize"]
