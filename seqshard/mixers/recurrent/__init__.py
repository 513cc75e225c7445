"""Gated DeltaNet: the halo exchange, the convolution, the scan across shards, and the decoding state."""
