"""One varlen attention call for each block of a vision encoder, through transformers' attention interface."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from seqshard.mixers.attention.kernels import attend
from seqshard.mixers.attention.options import Scoring
from seqshard.parallel.devices import Movable, send_ahead
from seqshard.parallel.layout import Spans
from seqshard.parallel.precision import matmul_dtype
from seqshard.patches.attention import AttentionConfig

# An encoder hands all its frames or windows to one call only if the function's name has "flash" in it.
ENCODER_ATTENTION_NAME = "seqshard_flash_encoder"
# Without the longest length beside the offsets, each block would read it from the device.
_LONGEST_ARGUMENTS = {"cu_seqlens": "max_seqlen", "cu_window_seqlens": "max_window_seqlen"}


class EncoderAttentionConfig(AttentionConfig):
    """The view of the shared config that an attention module of a vision encoder has."""

    function_name = ENCODER_ATTENTION_NAME


class EncoderSpans(Movable):
    """One forward's frames, and its windows if the encoder has any."""

    def __init__(self, lengths: list[list[int]], device: torch.device) -> None:
        # Windows subdivide frames, so two partitions with equally many parts are the same one.
        self._by_count = {len(some): Spans.of(some, device) for some in lengths}
        self._lengths, self._device = lengths, device

    @property
    def device(self) -> torch.device:
        return self._device

    def _copy_to(self, device: torch.device) -> "EncoderSpans":
        return EncoderSpans(self._lengths, device)

    def matching(self, offsets: Tensor | None) -> Spans:
        """Those that a block asks for. Only the shape of its `offsets` is read, so the host does not wait."""
        return self._by_count[len(self._lengths[0]) if offsets is None else len(offsets) - 1]


class _Longest(int):
    """The longest span's length, with the spans. Qwen3-Omni's audio encoder hands its blocks no other keyword."""

    spans: EncoderSpans


def encoder_arguments(tables: dict[str, Tensor], device: torch.device) -> dict[str, Any]:
    """The encoder's keyword arguments, from the host's `GridEncoder.tables`."""
    lengths = {name: tables[name].diff().tolist() for name in _LONGEST_ARGUMENTS if name in tables}
    spans = EncoderSpans(list(lengths.values()), device)
    longest = {_LONGEST_ARGUMENTS[name]: _Longest(max(some)) for name, some in lengths.items()}
    for length in longest.values():
        length.spans = spans
    return {
        **{name: send_ahead(table, device) for name, table in tables.items()},
        **longest,
        # A keyword argument is still there when checkpointing recomputes a block.
        "seqshard_spans": spans,
    }


@torch.compiler.disable
def encoder_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    cu_seq_lens_q: Tensor | None = None,
    max_length_q: int | None = None,
    scaling: float,
    dropout: float,
    seqshard_spans: EncoderSpans | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """[1, heads, patches, dim] -> [1, patches, heads, dim]. A patch sees all of its own frame or window."""
    if isinstance(max_length_q, _Longest):
        seqshard_spans = max_length_q.spans
    if seqshard_spans is not None:
        spans = seqshard_spans.to(query.device).matching(cu_seq_lens_q)
    elif cu_seq_lens_q is not None:  # as in a script's own call of get_image_features
        spans = Spans.of(cu_seq_lens_q.diff().tolist(), query.device)
    else:  # such a call of Pixtral's encoder, which has built a mask
        sdpa = AttentionInterface()["sdpa"]
        return sdpa(module, query, key, value, attention_mask, scaling=scaling, dropout=dropout, is_causal=False)
    dtype = matmul_dtype(query, key, value)
    query, key, value = (states.squeeze(0).transpose(0, 1).to(dtype) for states in (query, key, value))
    return attend(query, key, value, spans, Scoring(scaling, causal=False, dropout=dropout))[None], None


AttentionInterface.register(ENCODER_ATTENTION_NAME, encoder_attention)
