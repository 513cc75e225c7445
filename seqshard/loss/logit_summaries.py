"""What TRL wants to know of each target's logits besides its log-probability, taken while a chunk's logits exist."""

import torch
from torch import Tensor

from seqshard.loss.backends.base import LogitTransform, RowStatistics
from seqshard.loss.fused import TokenScores
from seqshard.loss.labels import IGNORE_INDEX
from seqshard.loss.targets import Targets

_STRIP_ELEMENTS = 2**22


class LogitSummaries(TokenScores):
    """For one forward. It keeps a value for each row, and no sums."""

    targets: Targets
    """Set when the batch is cut."""

    def __init__(self, device: torch.device, transform: LogitTransform, with_squares: bool) -> None:
        super().__init__(device)
        self._transform, self._with_squares, self._strips = transform, with_squares, list[Tensor]()

    def add(self, logits: Tensor, targets: Tensor, statistics: RowStatistics, counts: Tensor | None = None) -> None:
        height, cap = max(_STRIP_ELEMENTS // logits.shape[1], 1), self._transform.cap
        for strip, ids in zip(logits.split(height), targets.split(height), strict=True):
            scores = strip.float() * self._transform.factor
            if cap is not None:
                scores.div_(cap).tanh_().mul_(cap)
            squares = (2 * scores.log_softmax(1)).logsumexp(1) if self._with_squares else scores.new_zeros(len(ids))
            self._strips.append(torch.stack([scores.mean(1), strip.argmax(1) == ids, squares], 1))

    def gather(self) -> Tensor:
        """[batch, length, 3]: the mean logit, whether the target has the largest, and log Σ p². 0 without a target."""
        ids = self.targets.ids
        per_row = ids.new_zeros(len(ids), 3, dtype=torch.float32)
        if self._strips:
            rows = (ids != IGNORE_INDEX).nonzero_static(size=self.targets.row_count)[:, 0]
            per_row[rows] = torch.cat(self._strips).to(ids.device)
        return self.targets.gather(per_row)
