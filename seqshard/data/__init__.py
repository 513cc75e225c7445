"""From files to documents to packed batches."""

__all__: list[str] = []
