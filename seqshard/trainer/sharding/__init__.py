"""Where a Trainer's weights and optimizer state live: whole on each rank, in FSDP2's shards, or in ZeRO's."""

__all__: list[str] = []
