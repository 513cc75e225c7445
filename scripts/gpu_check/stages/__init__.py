"""A module for each stage, with its `run(work)`."""
