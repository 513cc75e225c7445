"""What is special about each model family. Start at `base`."""
