"""The mesh, the layout of a batch, and the collectives between ranks. Knows no model."""

__all__: list[str] = []
