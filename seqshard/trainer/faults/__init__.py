"""How a run ends when something goes wrong: with one message, on all ranks, and with its checkpoints intact."""
