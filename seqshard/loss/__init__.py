"""Labels, the fused head, its objectives, and the normalisation of its loss."""

from seqshard.loss.functional import linear_cross_entropy, linear_log_probs, linear_objective
from seqshard.loss.labels import compute_rolled_labels
from seqshard.loss.objectives import Objective
from seqshard.loss.policy import PolicyObjective

__all__ = [
    "Objective",
    "PolicyObjective",
    "compute_rolled_labels",
    "linear_cross_entropy",
    "linear_log_probs",
    "linear_objective",
]
