"""How well a model predicts its targets, noted by the fused head while each chunk's logits exist."""

import torch
from torch import Tensor

from seqshard.loss.rows import RowStatistics


class TokenScores:
    """This rank's sums over the targets that it has seen."""

    def __init__(self, device: torch.device, with_entropy: bool = False) -> None:
        self.with_entropy = with_entropy
        self.sums = torch.zeros(4, dtype=torch.float64, device=device)
        """Negative log-probabilities, targets that had the largest logit, entropies, and the count of targets."""

    def add(self, logits: Tensor, targets: Tensor, statistics: RowStatistics) -> None:
        """Scales, caps and temperatures keep the order of `logits`, so these need not have had them."""
        sums = torch.zeros_like(self.sums, device=logits.device)
        sums[0] -= statistics.log_probs.sum(dtype=torch.float64)
        sums[1] += (logits.argmax(1) == targets).sum()
        if statistics.entropy is not None:
            sums[2] += statistics.entropy.sum(dtype=torch.float64)
        sums[3] += len(targets)
        self.sums += sums.to(self.sums.device)
