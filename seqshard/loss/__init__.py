"""Labels, the fused head, and the normalisation of its loss."""

from seqshard.loss.functional import linear_cross_entropy, linear_log_probs
from seqshard.loss.labels import compute_rolled_labels

__all__ = ["compute_rolled_labels", "linear_cross_entropy", "linear_log_probs"]
