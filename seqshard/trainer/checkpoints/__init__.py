"""Checkpoints that are whole or absent, and that open on any mesh and under any way of sharding."""

__all__: list[str] = []
