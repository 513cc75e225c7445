"""What a layer remembers of a prompt."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seqshard.parallel.blocks import Blocking

ATTENTION, DELTA_NET, COMPRESSED = "attention", "gated_delta_net", "compressed_attention"

AXES = {
    "keys": ("head", "token", "key_dim"),
    "values": ("head", "token", "value_dim"),
    "convolution": ("token", "channel"),
    "recurrent": ("head", "key_dim", "value_dim"),
    "window": ("token", "key_dim"),
    "pending": ("pending_token", "series", "channel"),
    "blocks": ("block", "channel"),
}


@dataclass(frozen=True, eq=False)
class LayerState:
    """Never written to, so any number of samples may start from it."""

    kind: str
    window: int | None
    """How many tokens the attention or the convolution reads, the newest included. None means all."""
    tensors: dict[str, Tensor]
    """Laid out as `AXES` says. A token axis ends with the latest token, and has only those that are still read."""
    blocking: Blocking | None = None
    """Of a layer that compresses its keys."""

    def lengths(self, tokens: int) -> dict[str, int]:
        """Of the axes that depend on how many `tokens` the state covers."""
        lengths = {"token": tokens_kept(tokens, self.window)}
        if self.blocking is not None:
            lengths |= {"pending_token": tokens_kept(tokens, self.blocking.span), "block": tokens // self.blocking.rate}
        return lengths

    def to(self, device: torch.device | str | None) -> "LayerState":
        """None leaves it where it is."""
        return replace(self, tensors={name: tensor.to(device=device) for name, tensor in self.tensors.items()})


State = list[LayerState]
"""One prompt's, in the order in which the layers run. Empty if no token came before."""


def tokens_kept(tokens: int, window: int | None) -> int:
    """Of a sequence's `tokens`, how many the next one reads."""
    return tokens if window is None else min(tokens, window - 1)
