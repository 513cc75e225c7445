"""DeepSeek-V4's attention over a window and over compressed blocks that an indexer chooses."""
