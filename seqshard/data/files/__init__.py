"""From a path or a dataset name to records."""
