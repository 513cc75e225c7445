"""Group relative policy optimisation, with RLOO's baseline and DAPO's dynamic sampling."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from seqshard.errors import DataError
from seqshard.parallel.sync import from_all_ranks, raise_on_all_ranks
from seqshard.trainer.dataloader import RandomSamples
from seqshard.trainer.methods.advantages import group_advantages, is_tied
from seqshard.trainer.methods.mini_batches import Scored
from seqshard.trainer.methods.online import Experience, OnlineTrainer
from seqshard.trainer.methods.responses import Response
from seqshard.trainer.methods.settings import GRPOSettings, take_settings
from seqshard.trainer.methods.shared import document_numbers
from seqshard.trainer.sharding.base import Batch

_MOST_TRIES = 4


class GRPOTrainer(OnlineTrainer):
    """Takes `Trainer`'s arguments, `rewards`, and the settings in docs/rl.md. A batch size counts prompts."""

    _method = "grpo"
    _in_groups = True

    def __init__(self, model: nn.Module, args: Any = None, **options: Any) -> None:
        self._settings = take_settings(GRPOSettings, options)
        is_stream = isinstance(options.get("train_dataset"), IterableDataset)
        for mistake in self._settings.mistakes(bool(options.get("kl_coefficient")), is_stream):
            raise ValueError(mistake)
        super().__init__(model, args, **options)

    def get_train_dataloader(self) -> Any:
        loader = super().get_train_dataloader()
        self._spares = RandomSamples(self._prompt_loader) if self._settings.dynamic_sampling else None
        return loader

    def _select(self, scored: Scored) -> Scored:
        """DAPO's dynamic sampling: other prompts take the places of those whose rewards all tie, or none does.

        They are drawn at random, and not from later steps, so that epochs, schedules and resuming stay as they are.
        """
        if self._spares is None:
            return scored
        step, size, rounds = self.state.global_step + 1, self._online.num_samples, 1
        kept: dict[int, tuple[list[Response], Tensor]] = {}
        tried, total = scored, self._over_replicas(len(scored.places))
        while True:
            for group in (~is_tied(tried.rewards)).nonzero()[:, 0].tolist():
                kept.setdefault(tried.places[group], (tried.responses[group * size :][:size], tried.rewards[group]))
            open_places = [place for place in scored.places if place not in kept]
            if not (missing := self._over_replicas(len(open_places))) or rounds == self._settings.max_sampling_rounds:
                break
            # A round takes as long as its longest response, so the last few places get several tries at once.
            tries = range(min(total // missing, _MOST_TRIES))
            keys = [(step, rounds, place, attempt) for place in open_places for attempt in tries]
            tried, rounds = self._try(self._spares, keys), rounds + 1
        self._means.add(sampling_rounds=torch.tensor(rounds), missing_groups=torch.tensor(missing / total))
        groups = [kept[place] for place in sorted(kept)]
        rewards = torch.cat([scored.rewards[:0], *(rewards[None] for _, rewards in groups)])
        return Scored([one for responses, _ in groups for one in responses], rewards, sorted(kept))

    def _try(self, spares: RandomSamples, keys: list[tuple[int, int, int, int]]) -> Scored:
        with raise_on_all_ranks(DataError):
            prompts = spares.batch(keys).get("prompts", [])
        self._update_engine()
        with self._phases("sampling"):
            # Above any seed of a step's own prompts, and the same on whichever replica.
            seeds = [self.args.seed + sum(part << 32 * at for at, part in enumerate(key, 3)) for key in keys]
            responses = self._sampler.start(prompts, seeds, trains=True)()
        # The logs are of the step's own prompts, as a choice among the others would bias them.
        with self._phases("reward"), self._means.apart():
            return Scored(responses, self._score(responses, is_training=True), [place for _, _, place, _ in keys])

    def _over_replicas(self, count: int) -> int:
        return sum(from_all_ranks(count)[:: self.mesh.sp_size])

    def _signals(self, rewards: Tensor) -> tuple[Tensor, Tensor]:
        settings = self._settings
        advantages = group_advantages(rewards, settings.scale, self.mesh, settings.advantages == "rloo").float()
        return advantages, advantages.any(1) | (self._reference is not None or self._has_other_terms())

    def _experience(self, batches: list[Batch], signals: list[Tensor]) -> list[Experience]:
        experience = []
        for batch, advantages in zip(batches, signals, strict=True):
            experience.append(Experience(advantages[document_numbers(batch)][None]))
            if self._reference is not None:
                experience[-1].reference_log_probs = self._infer(self._reference, batch).log_probs.cpu()
        return experience

    def _method_settings(self) -> dict[str, Any]:
        return super()._method_settings() | {"scale_rewards": self._settings.scale}

    def compute_loss(
        self, model: nn.Module, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        outputs = self._policy_outputs(model, inputs, num_items_in_batch, self._settings.weighted_kl)
        return (outputs.loss, outputs) if return_outputs else outputs.loss
