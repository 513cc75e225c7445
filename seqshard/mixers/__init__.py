"""The layers that mix tokens, across ranks: training, prefill and decoding of each kind. Knows no model."""
