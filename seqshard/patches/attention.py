"""Route a model's attention modules to sharded attention, through transformers' attention interface."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, PreTrainedConfig

from seqshard.errors import UnsupportedModelError
from seqshard.mixers.attention.chunked import ChunkedAttention
from seqshard.mixers.attention.holes import hide_holes
from seqshard.mixers.attention.mixer import Attention
from seqshard.mixers.attention.options import Scoring
from seqshard.mixers.base import MIXING_ARGUMENT, Mixing
from seqshard.patches.state import Patch

ATTENTION_NAME = "seqshard"


class AttentionConfig:
    """One attention module's view of the shared config, which differs only in the attention function.

    The shared config keeps its stock name, so masks, other models and saved files do too.
    """

    function_name = ATTENTION_NAME
    last_call: tuple[int, int | None] | None = None
    """For counting FLOPs: heads × (query dim + value dim), and the window, as the module last attended with them."""

    def __init__(self, shared: PreTrainedConfig, patch: Patch) -> None:
        self.shared_config, self.patch = shared, patch

    @property
    def _attn_implementation(self) -> str:
        return self.shared_config._attn_implementation if self.patch.runs_stock else self.function_name

    def __getattr__(self, name: str) -> Any:
        # deepcopy and pickle look for their methods before the attributes exist.
        if name.startswith("__") or name == "shared_config":
            raise AttributeError(name)
        return getattr(self.shared_config, name)


def mixer_arguments(mixing: Mixing, mask_kinds: tuple[str, ...]) -> dict[str, Any]:
    """What the decoder must be given for its token mixers to run on a shard."""
    # transformers takes a 4-D mask as ready-made, so an empty one keeps it from building any.
    mask = torch.empty(1, 1, 0, 0, dtype=torch.bool, device=mixing.layout.device)
    vars(mask)[MIXING_ARGUMENT] = mixing  # for the layers that do not hand their keyword arguments on
    return {
        # A keyword argument is still there when checkpointing recomputes a layer; a context variable is not.
        MIXING_ARGUMENT: mixing,
        "attention_mask": dict.fromkeys(mask_kinds, mask) or mask,
        "use_cache": False,
    }


@torch.compiler.disable
def sharded_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    seqshard_mixing: Mixing | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[1, heads, local tokens, dim] -> [1, local tokens, heads, dim]."""
    seqshard_mixing = seqshard_mixing or getattr(attention_mask, MIXING_ARGUMENT, None)
    if seqshard_mixing is None:
        raise UnsupportedModelError(
            f"{type(module).__name__} was not given the batch's layout, so it cannot see the other shards. "
            "Call the model or its decoder, not a layer; a layer must hand its **kwargs on to its attention."
        )
    unknown = [name for name, given in others.items() if isinstance(given, Tensor) and name != "position_ids"]
    if attention_mask is not None and attention_mask.numel():
        unknown.append("a mask of its own")
    if others.get("is_causal") is False:
        unknown.append("is_causal=False")
    if unknown:
        raise UnsupportedModelError(
            f"{type(module).__name__} attends with {' and '.join(unknown)}, which seqshard cannot apply across "
            "shards. Train it without seqshard."
        )
    holes = seqshard_mixing.holes
    scoring = Scoring(
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=sliding_window or module.config.patch.family.mask_window(module),
        softcap=softcap,
        sinks=getattr(module, "sinks", None) if s_aux is None else s_aux,
        dropout=dropout,
        kernel=module.config.patch.attention_kernel,
        exchange=module.config.patch.exchange,
        has_holes=holes is not None,
        blocks=module.config.patch.family.block_attention(module) if seqshard_mixing.layout.spans.blocks else None,
    )
    module.config.last_call = query.shape[1] * (query.shape[3] + value.shape[3]), scoring.window
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if holes is not None:
        query, key, value = hide_holes(query, key, value, holes.to(key.device), scoring.scale)
    chunk = module.config.patch.family.mask_chunk(module)
    if chunk and scoring.blocks:
        raise UnsupportedModelError(
            f"{type(module).__name__} attends in chunks, and both ways within an image. seqshard cannot combine the "
            "two across shards. Train it on text, or without seqshard."
        )
    mixer = ChunkedAttention(chunk) if chunk else Attention(scoring.window)
    return seqshard_mixing.mix(mixer, query, key, value, scoring).contiguous()[None], None


AttentionInterface.register(ATTENTION_NAME, sharded_attention)
