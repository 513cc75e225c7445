"""Softmax attention: the Ulysses all-to-all, the kernels, and the KV cache."""
