"""Gated DeltaNet: the halo exchange, the convolution, the scan across shards and forks, and the decoding state."""
