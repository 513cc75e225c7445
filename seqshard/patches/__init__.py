"""`parallelize`, the forward that it gives a model, and the model families that it knows."""

from seqshard.patches.families import (  # noqa: F401 (they register)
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
