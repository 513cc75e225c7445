"""The options that trade time for memory."""

from dataclasses import dataclass
from math import ceil


@dataclass(frozen=True)
class MemoryOptions:
    """Its fields are `parallelize`'s keywords."""

    tile_tokens: int | None = None
    offload_activations: bool | float = False
    keep_attention: bool = False

    def __post_init__(self) -> None:
        tokens, share = self.tile_tokens, self.offload_activations
        if tokens is not None and (isinstance(tokens, bool) or not isinstance(tokens, int) or tokens < 1):
            raise ValueError(f"tile_tokens is {tokens!r}. Give a whole number of at least 1, such as 8192, or None.")
        if not isinstance(share, int | float) or not 0 <= share <= 1:
            raise ValueError(f"offload_activations is {share!r}. Give True, False or a share of the layers, 0 to 1.")
        if not isinstance(self.keep_attention, bool):
            raise ValueError(f"keep_attention is {self.keep_attention!r}. Give True or False.")

    @property
    def on_checkpoints(self) -> str:
        """The names of those that are on and work through activation checkpointing."""
        return " and ".join(name for name in ("offload_activations", "keep_attention") if getattr(self, name))

    def offloaded_layers(self, layers: int, *, backward_follows: bool) -> int:
        """How many of the first checkpointed layers. Where backward follows, the last would come back at once."""
        if self.offload_activations is True:
            return layers - backward_follows
        # Rounded first, because 0.28 * 25 is a little over 7.
        return ceil(round(self.offload_activations * layers, 9))
