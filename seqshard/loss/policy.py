"""The clipped policy gradient of PPO, GRPO and GSPO, with a KL penalty and an entropy bonus."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass
from numbers import Real

import torch
from torch import Tensor

from seqshard.errors import BatchError
from seqshard.loss.objectives import Objective

RATIOS = ("token", "sequence")
MISMATCH_METRICS = ("sampler_mismatch", "importance_weight", "truncated_weights")
# verl's bounds. Beyond them a token has no gradient, so one outlier can neither overflow nor outweigh all others.
_MAX_LOG_RATIO, _MAX_SEQUENCE_LOG_RATIO, _MAX_K3 = 20.0, 10.0, 10.0


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO)


def _k3(gap: Tensor) -> Tensor:
    gap = _bounded(gap)
    return (gap.expm1() - gap).clamp(max=_MAX_K3)


KL_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    # Each is a function of the reference's log-prob less the policy's.
    "k1": lambda gap: -gap,
    "k2": lambda gap: gap.square() / 2,
    "k3": _k3,
}


def importance_weights(log_probs: Tensor, sampled: Tensor, cap: float | None) -> tuple[Tensor, dict[str, Tensor]]:
    """Each token's, and `MISMATCH_METRICS`. They are 1 without a `cap`, and where the sampler's log-prob is NaN."""
    gaps = _bounded(log_probs - sampled).nan_to_num(0)
    weights = torch.ones_like(gaps) if cap is None else gaps.exp().clamp(max=cap)
    is_truncated = gaps > math.log(cap or math.inf)
    return weights, dict(zip(MISMATCH_METRICS, (gaps.abs(), weights, is_truncated), strict=True))


def default_aggregation(ratio: str) -> str:
    """GSPO weighs every sequence alike, whatever its length."""
    return "seq-mean-token-mean" if ratio == "sequence" else "token-mean"


class PolicyObjective(Objective):
    """Each target's `-min(ratio · A, clip(ratio) · A) + kl_coefficient · KL - entropy_coefficient · entropy`.

    The tensors are aligned with the log-probs. Without `old_log_probs` the ratio is 1, and has its gradient.
    With `sampler_log_probs`, the first term is multiplied by the truncated importance weight of the old log-probs.
    """

    function: "PolicyLoss"

    def __init__(
        self,
        advantages: Tensor,
        old_log_probs: Tensor | None = None,
        reference_log_probs: Tensor | None = None,
        *,
        sampler_log_probs: Tensor | None = None,
        max_importance_weight: float | None = 2.0,
        clip_low: float = 0.2,
        clip_high: float = 0.2,
        max_ratio: float | None = None,
        ratio: str = "token",
        kl_coefficient: float = 0.0,
        kl_estimator: str = "k3",
        weighted_kl: bool = False,
        entropy_coefficient: float = 0.0,
        log_entropy: bool = False,
        aggregation: str | None = None,
        length_norm: float | None = None,
    ) -> None:
        ceiling = math.inf if max_ratio is None else max_ratio
        optional = {"old_log_probs": old_log_probs, "reference_log_probs": reference_log_probs}
        optional |= {"sampler_log_probs": sampler_log_probs}
        with_entropy = log_entropy or entropy_coefficient != 0
        metrics = ["clipped", *["kl"] * (reference_log_probs is not None), *["entropy"] * bool(with_entropy)]
        terms = kl_coefficient, entropy_coefficient, kl_estimator, weighted_kl
        super().__init__(
            PolicyLoss(clip_low, clip_high, ceiling, *terms, max_importance_weight),
            {"advantages": advantages} | {name: values for name, values in optional.items() if values is not None},
            with_entropy=with_entropy,
            aggregation=default_aggregation(ratio) if aggregation is None else aggregation,
            length_norm=length_norm,
            metrics=metrics if sampler_log_probs is None else [*metrics, *MISMATCH_METRICS],
        )
        self.ratio = ratio
        # On policy both kinds of ratio are 1 with the same gradient, so no token need wait for its sequence.
        self.has_sequence_ratio = ratio == "sequence" and old_log_probs is not None

    def settings(self) -> tuple[object, ...]:
        own = (value if isinstance(value, str | None) else float(value) for value in astuple(self.function))
        return *super().settings(), self.ratio, *own

    def check(self) -> None:
        super().check()
        self.function.check()
        if self.ratio not in RATIOS:
            raise BatchError(f"There is no ratio {self.ratio!r}. Choose one of {', '.join(RATIOS)}.")
        if self.function.kl_coefficient and "reference_log_probs" not in self.tensors:
            raise BatchError("kl_coefficient has no effect without reference_log_probs. Pass them, or set it to 0.")


@dataclass(frozen=True)
class PolicyLoss:
    clip_low: float
    clip_high: float
    max_ratio: float
    kl_coefficient: float
    entropy_coefficient: float
    kl_estimator: str
    weighted_kl: bool
    max_importance_weight: float | None

    def check(self) -> None:
        for name in ("clip_low", "clip_high"):
            if not isinstance(value := getattr(self, name), Real) or not float(value) >= 0:
                raise BatchError(f"{name} is {value!r}. Pass a number of at least 0, or math.inf for no clip.")
        for name in ("kl_coefficient", "entropy_coefficient"):
            if not isinstance(value := getattr(self, name), Real) or not math.isfinite(value):
                raise BatchError(f"{name} is {value!r}. Pass a finite number.")
        if not isinstance(self.max_ratio, Real) or not self.max_ratio >= 1 + self.clip_high:
            raise BatchError(f"max_ratio is {self.max_ratio!r}. Pass a number of at least 1 + clip_high, or None.")
        if (cap := self.max_importance_weight) is not None and not (isinstance(cap, Real) and cap >= 1):
            raise BatchError(f"max_importance_weight is {cap!r}. Pass a number of at least 1, or None for no weights.")
        if self.kl_estimator not in KL_ESTIMATORS:
            raise BatchError(f"There is no KL estimator {self.kl_estimator!r}. Choose {', '.join(KL_ESTIMATORS)}.")

    def __call__(
        self,
        log_probs: Tensor,
        entropy: Tensor | None,
        advantages: Tensor,
        old_log_probs: Tensor | None = None,
        reference_log_probs: Tensor | None = None,
        sampler_log_probs: Tensor | None = None,
        sequence_log_ratio: Tensor | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        old_log_probs = log_probs.detach() if old_log_probs is None else old_log_probs
        token_log_ratio = _bounded(log_probs - old_log_probs)
        log_ratio = token_log_ratio
        if sequence_log_ratio is not None:
            # GSPO-token: the sequence's value and the token's gradient. With one advantage a sequence, that is GSPO.
            log_ratio = (sequence_log_ratio + (log_probs - log_probs.detach())).clamp(max=_MAX_SEQUENCE_LOG_RATIO)

        free = log_ratio.detach()
        floor = math.log1p(-self.clip_low) if self.clip_low < 1 else -math.inf
        bounded = torch.where(
            advantages < 0, free.clamp(floor, math.log(self.max_ratio)), free.clamp(max=math.log1p(self.clip_high))
        )
        is_bounded = (free < bounded) | (free > bounded)
        losses = -advantages * torch.where(is_bounded, bounded, log_ratio).exp()
        metrics = {"clipped": is_bounded & (advantages != 0)}

        if sampler_log_probs is not None:
            weights, mismatch = importance_weights(old_log_probs, sampler_log_probs, self.max_importance_weight)
            losses, metrics = losses * weights, metrics | mismatch
        if reference_log_probs is not None:
            kl = KL_ESTIMATORS[self.kl_estimator](reference_log_probs - log_probs)
            metrics["kl"] = kl * token_log_ratio.exp() if self.weighted_kl else kl
            if self.kl_coefficient:
                losses = losses + self.kl_coefficient * metrics["kl"]
        if entropy is not None:
            metrics["entropy"] = entropy
            if self.entropy_coefficient:
                losses = losses - self.entropy_coefficient * entropy
        return losses, metrics
