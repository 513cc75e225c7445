"""Proximal policy optimisation, with a value head on the policy."""

from typing import Any

import torch
from torch import Tensor, nn

from seqshard.loss.policy import KL_ESTIMATORS
from seqshard.trainer.methods.advantages import generalized_advantages, moments
from seqshard.trainer.methods.online import EXPERIENCE, Experience, OnlineTrainer
from seqshard.trainer.methods.settings import PPOSettings, take_settings
from seqshard.trainer.methods.shared import check_trainer_arguments, document_numbers, target_mask
from seqshard.trainer.methods.value_head import attach_value_head, is_value_head, save_apart
from seqshard.trainer.sharding.base import Batch


class PPOTrainer(OnlineTrainer):
    """Takes `Trainer`'s arguments, `rewards`, and the settings in docs/rl.md. A batch size counts prompts."""

    _method = "ppo"
    _trains_value_head = True

    def __init__(self, model: nn.Module, args: Any = None, **options: Any) -> None:
        self._settings = take_settings(PPOSettings, options)
        check_trainer_arguments(type(self), model, args, options)  # before the model is changed
        attach_value_head(model, self._settings.value_head)
        super().__init__(model, args, **options)
        self.checkpointer.exporter.save_apart = save_apart
        plugin = self.accelerator.state.deepspeed_plugin
        is_given = self.optimizer is not None or (plugin is not None and "optimizer" in plugin.deepspeed_config)
        if is_given and self._settings.value_learning_rate is not None:
            raise ValueError(
                "value_learning_rate cannot change an optimizer that is passed in or named in a DeepSpeed config. "
                "Leave one of them out."
            )

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and (rate := self._settings.value_learning_rate) is not None:
            head = [weight for name, weight in self.sharding.trained().items() if is_value_head(name)]
            for group in optimizer.param_groups:
                group["params"] = [weight for weight in group["params"] if all(weight is not own for own in head)]
            optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
            optimizer.add_param_group({"params": head, "lr": rate, "weight_decay": 0.0})
        return optimizer

    def _experience(self, batches: list[Batch], signals: list[Tensor]) -> list[Experience]:
        experience = [self._estimate(*both) for both in zip(batches, signals, strict=True)]
        own = (one.advantages[target_mask(batch)] for one, batch in zip(experience, batches, strict=True))
        _, mean, variance = moments(torch.cat([torch.zeros(0, dtype=torch.float64), *own]), self.mesh)
        # Whitening leaves a group without advantages only if it leaves all so.
        if not (variance or self._settings.value_coefficient or self._has_other_terms()):
            return []
        for one in experience:
            one.advantages = ((one.advantages - mean) / (variance + 1e-8) ** 0.5).float()
        return experience

    def _estimate(self, batch: Batch, scores: Tensor) -> Experience:
        """A response's score comes with its last token, and each token pays for its distance from the reference."""
        outputs, targets = self._infer(self._policy, batch, output_values=True), target_mask(batch)
        log_probs, values = outputs.log_probs.cpu(), outputs.token_values.cpu()
        # By document, since a tool's output leaves a gap among a response's targets.
        owners = document_numbers(batch)[targets[0]]
        is_last = owners.diff(append=torch.tensor([-1])) != 0
        rewards = scores[owners] * is_last
        if self._reference is not None:
            gaps = (self._infer(self._reference, batch).log_probs.cpu() - log_probs)[targets]
            distances = KL_ESTIMATORS[self._online.kl_estimator or "k1"](gaps)
            rewards -= self._online.kl_coefficient * distances
            self._means.add(kl=distances)
        advantages = torch.zeros(targets.shape, dtype=torch.float64)
        advantages[targets] = generalized_advantages(
            rewards, values[targets].double(), is_last, self._settings.gamma, self._settings.gae_lambda
        )
        old_log_probs = log_probs if self._online.steps_per_rollout > 1 else None
        return Experience(advantages, old_log_probs, old_values=values, returns=(advantages + values).float())

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs = self._policy_outputs(model, {**inputs, "output_values": True}, num_items_in_batch)
        targets = target_mask(inputs)
        values = outputs.token_values[targets]
        errors, count = values, 1  # none, in the empty batch that has no experience
        if (experience := inputs.get(EXPERIENCE)) is not None:
            old, returns = (part.to(values.device)[targets] for part in (experience.old_values, experience.returns))
            errors = (values - returns).square() / 2
            if (clip := self._settings.value_clip) is not None:
                errors = errors.maximum((values.clamp(old - clip, old + clip) - returns).square() / 2)
            count = max(self._mini_batch.targets, 1)
        self._means.add(value_loss=errors)
        # The values are this replica's, and the replicas are averaged.
        share = self.mesh.dp_size / count
        loss = outputs.loss + self._settings.value_coefficient * share * errors.sum()
        return (loss, outputs) if return_outputs else loss
