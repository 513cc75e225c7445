"""Training from preferences and rewards, on the loop of `seqshard.Trainer`."""

__all__: list[str] = []
