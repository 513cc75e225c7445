"""The fused head's step over a chunk's rows of logits, in torch, Triton or Liger."""
