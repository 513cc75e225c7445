"""The memory options: activation checkpointing, activation offloading and tiled MLPs."""
