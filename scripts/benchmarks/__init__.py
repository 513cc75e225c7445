"""The cases of `scripts/benchmark.py`, and what they share."""
