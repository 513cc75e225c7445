"""Group relative policy optimisation."""

from typing import Any

from torch import Tensor, nn

from seqshard.patches.dropout import active_rate
from seqshard.trainer.methods.advantages import group_advantages
from seqshard.trainer.methods.online import Experience, OnlineTrainer
from seqshard.trainer.methods.settings import GRPOSettings, take_settings
from seqshard.trainer.methods.shared import document_numbers
from seqshard.trainer.sharding.base import Batch


class GRPOTrainer(OnlineTrainer):
    """Takes `Trainer`'s arguments, `rewards`, and the settings in docs/rl.md. A batch size counts prompts."""

    _method = "grpo"
    _in_groups = True

    def __init__(self, model: nn.Module, args: Any = None, **options: Any) -> None:
        self._settings = take_settings(GRPOSettings, options)
        if self._settings.weighted_kl and not options.get("kl_coefficient"):
            raise ValueError("weighted_kl changes the KL penalty, which is off. Set kl_coefficient, or leave it out.")
        super().__init__(model, args, **options)

    def _signals(self, rewards: Tensor) -> tuple[Tensor, Tensor]:
        advantages = group_advantages(rewards, self._settings.scale_rewards, self.mesh).float()
        return advantages, advantages.any(1) | (self._reference is not None or self._has_other_terms())

    def _experience(self, batches: list[Batch], signals: list[Tensor]) -> list[Experience]:
        # Without dropout, the first update computes the old log-probs anyway.
        with self._as_in_training():
            needs_old = self._online.updates > 1 and active_rate(self.model) is not None
        experience = []
        for batch, advantages in zip(batches, signals, strict=True):
            experience.append(Experience(advantages[document_numbers(batch)][None]))
            # Not the sampler's: in bf16 its rounding alone would leave a narrow clip range.
            if needs_old:
                experience[-1].old_log_probs = self._infer(self._policy, batch).log_probs.cpu()
            if self._reference is not None:
                experience[-1].reference_log_probs = self._infer(self._reference, batch).log_probs.cpu()
        return experience

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs = self._policy_outputs(model, inputs, num_items_in_batch, self._settings.weighted_kl)
        return (outputs.loss, outputs) if return_outputs else outputs.loss
