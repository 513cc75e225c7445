"""`parallelize`, and the model families that it knows."""

from seqshard.patches import (  # noqa: F401 (they register)
    deepseek_v4,
    dense,
    gemma4,
    glm4v,
    moe,
    qwen2_vl,
    qwen3_5,
    qwen3_vl,
    text_only,
)
from seqshard.patches.apply import parallelize, unparallelize
from seqshard.patches.family import Family, register

__all__ = ["Family", "parallelize", "register", "unparallelize"]
