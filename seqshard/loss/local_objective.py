"""An objective on one rank's tokens, as the fused head evaluates it."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.loss.aggregation import Sequences
from seqshard.loss.backends.base import RowGradients, RowStatistics
from seqshard.loss.chunks import Projection
from seqshard.loss.fused import HeadSettings, summed_loss, token_statistics
from seqshard.loss.labels import IGNORE_INDEX
from seqshard.loss.objectives import Objective, dft_losses
from seqshard.loss.policy import PolicyLoss
from seqshard.parallel.devices import send_ahead


class LocalObjective:
    """Gives this rank's summed loss, in three matmuls where it can.

    If the objective's function fails, the head still runs to its end, with `error` set: other ranks are waiting.
    """

    def __init__(
        self,
        objective: Objective,
        tensors: Mapping[str, Tensor],
        sequences: Sequences,
        local: Tensor | slice,
        targets: Tensor,
        sp_group: dist.ProcessGroup | None = None,
    ) -> None:
        """`tensors` and `sequences` cover a replica's tokens. This rank has the `local` ones, with these `targets`."""
        self.objective, self._targets, self._sp_group = objective, targets, sp_group
        self._tensors = {name: send_ahead(values[local], targets.device) for name, values in tensors.items()}
        self._documents = send_ahead(sequences.documents[local], targets.device)
        self._lengths = send_ahead(sequences.lengths, targets.device)
        self._weights, self._scale = None, 1.0
        if objective.aggregation == "seq-mean-token-mean":
            weights, self._scale = sequences.token_mean_weights()
            self._weights = send_ahead(weights[local], targets.device)
        self._metrics = targets.new_zeros(len(objective.metrics), len(targets), dtype=torch.float64)
        self._is_trusted = isinstance(objective.function, PolicyLoss) or objective.function is dft_losses
        self._is_closed = False
        self.error: Exception | None = None

    def fused_sum(self, targets: Tensor, settings: HeadSettings, projection: Projection) -> Tensor:
        """`targets` are those of the projection's rows."""
        if not self.objective.has_sequence_ratio:
            return summed_loss(projection, targets, settings, self._token_losses) / self._scale
        log_probs, entropy = token_statistics(projection, targets, settings)
        rows = slice(None) if settings.repeats is None else settings.repeats.rows
        return self.sum_of(log_probs[rows], None if entropy is None else entropy[rows])

    def sum_of(self, log_probs: Tensor, entropy: Tensor | None) -> Tensor:
        """From [local tokens] that the head has given already, at the price of a fourth matmul."""
        rows = (self._targets != IGNORE_INDEX).nonzero()[:, 0]
        log_probs = log_probs[rows]
        entropy = entropy[rows] if entropy is not None and self.objective.with_entropy else None
        if self.objective.has_sequence_ratio:
            self._tensors["sequence_log_ratio"] = self._sequence_log_ratios(log_probs.detach(), rows)
        if not len(rows):
            return log_probs.sum()
        losses, gradients = self._token_losses(RowStatistics(log_probs, entropy, None), rows, log_probs.requires_grad)
        for values, gradient in zip((log_probs, entropy), gradients or (None, None), strict=True):
            if values is not None and gradient is not None:
                losses = losses + gradient * (values - values.detach())
        return losses.sum() / self._scale

    def close(self) -> Tensor:
        """[metrics]: this rank's sums. A second backward evaluates the function again, and then errors are raised."""
        self._is_closed = True
        return self._metrics.sum(1)

    def _sequence_log_ratios(self, log_probs: Tensor, rows: Tensor) -> Tensor:
        """[local tokens]: each one's mean over its sequence, which may span ranks."""
        log_ratios = (log_probs - self._tensors["old_log_probs"][rows]).double()
        sums = log_ratios.new_zeros(len(self._lengths)).index_add_(0, self._documents[rows], log_ratios)
        if self._sp_group is not None and len(sums):
            dist.all_reduce(sums, group=self._sp_group)
        return (sums / self._lengths.clamp(min=1)).to(log_probs.dtype)[self._documents]

    def _token_losses(
        self, statistics: RowStatistics, rows: Tensor, with_gradients: bool
    ) -> tuple[Tensor, RowGradients | None]:
        if self.error is None:
            try:
                with torch.autocast(rows.device.type, enabled=False):
                    return self._differentiate(statistics, rows, with_gradients)
            except Exception as error:
                if self._is_closed:
                    raise
                self.error = error
        zeros = torch.zeros_like(statistics.log_probs)
        return zeros, RowGradients(zeros, None) if with_gradients else None

    def _differentiate(
        self, statistics: RowStatistics, rows: Tensor, with_gradients: bool
    ) -> tuple[Tensor, RowGradients | None]:
        leaves = [part.detach().requires_grad_(with_gradients) for part in statistics[:2] if part is not None]
        with torch.set_grad_enabled(with_gradients):
            losses, metrics = self._call(leaves, rows)
            if not self._is_trusted:
                self._check_token_wise(leaves, rows, losses.detach())
                self._is_trusted = True
        for totals, name in zip(self._metrics, self.objective.metrics, strict=True):
            totals[rows] = metrics[name].detach().to(totals.dtype)
        weights = torch.ones_like(losses) if self._weights is None else self._weights[rows].to(losses.dtype)
        weighted = (losses.detach() * weights).to(statistics.log_probs.dtype)
        if not with_gradients:
            return weighted, None
        if not losses.requires_grad:
            raise BatchError(
                "The objective's losses have no gradient, so nothing would be learned. Compute them from log_probs "
                "or entropy, without detaching those."
            )
        # An entropy that is only logged gets None, which spares the head its gradient.
        of_log_probs, of_entropy, *_ = *torch.autograd.grad(losses, leaves, weights, allow_unused=True), None
        return weighted, RowGradients(torch.zeros_like(weighted) if of_log_probs is None else of_log_probs, of_entropy)

    def _call(self, leaves: list[Tensor], rows: Tensor) -> tuple[Tensor, Mapping[str, Tensor]]:
        # Copies, as the function may change its arguments in place, and the head has yet to read them.
        log_probs, entropy, *_ = *(leaf.clone() for leaf in leaves), None
        tensors = {name: values[rows] for name, values in self._tensors.items()}
        result = self.objective.function(log_probs, entropy, **tensors)
        losses, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(metrics, Mapping) or set(metrics) != set(self.objective.metrics):
            raise BatchError(
                f"The objective's function must return its losses and a dict of the metrics that were declared "
                f"({list(self.objective.metrics)}), as a rank without targets never calls it. Name them in metrics=."
            )
        for name, values in (("losses", losses), *metrics.items()):
            if not isinstance(values, Tensor) or values.shape != rows.shape:
                found = f"with shape {list(values.shape)}" if isinstance(values, Tensor) else "as no tensor"
                raise BatchError(
                    f"The objective's function returned its {name} {found}, for {len(rows)} targets. Return one value "
                    "for each target, and leave the sum or mean to the aggregation."
                )
        assert isinstance(losses, Tensor)
        return losses, metrics

    def _check_token_wise(self, leaves: list[Tensor], rows: Tensor, losses: Tensor) -> None:
        """Half of the first chunk, evaluated apart from the rest, must give the same losses."""
        half = slice(len(rows) // 2, None)
        apart, _ = self._call([leaf.detach()[half] for leaf in leaves], rows[half])
        if apart.requires_grad:
            raise BatchError(
                "The objective's function uses a tensor that requires a gradient, but only log-probs and entropy get "
                "one. Detach it, or build your loss from the log-probs."
            )
        if not torch.allclose(apart, losses[half], rtol=1e-4, atol=1e-6, equal_nan=True):
            raise BatchError(
                "The objective's function gave a target another loss when it saw fewer targets, so its result would "
                "depend on the mesh. Compute means, sums and random draws beforehand, and pass them in tensors."
            )
