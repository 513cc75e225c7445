"""Training loops on `transformers.Trainer`."""

__all__: list[str] = []
