"""Checkpoints that are complete or absent, and that resume on any mesh and under any sharding strategy."""

__all__: list[str] = []
