"""The `seqshard` command."""

__all__: list[str] = []
