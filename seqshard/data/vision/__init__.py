"""Images and video in samples."""
