"""Sharding strategies: weights and optimizer state are replicated (DDP), sharded (FSDP2, ZeRO) or split by layer."""

__all__: list[str] = []
