"""Training on the model's own responses. A step samples, scores, estimates advantages, and updates the model.

The first three happen in `get_batch_samples`, which Trainer calls before each optimizer step. With `updates` above 1,
the data loader repeats each step's prompts, and the later steps train on the same experience.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from seqshard.data.document import Document
from seqshard.data.in_memory import Examples
from seqshard.data.packing import Row
from seqshard.errors import DataError
from seqshard.loss import PolicyObjective
from seqshard.loss.policy import default_aggregation
from seqshard.parallel.sync import BatchSync, raise_on_all_ranks
from seqshard.patches.batch import CountedBatch
from seqshard.patches.dropout import Disabled, Dropout
from seqshard.trainer.dataloader import empty_batch, repeated_steps
from seqshard.trainer.methods.frozen import FrozenModel, TrainedModel, reference_for
from seqshard.trainer.methods.responses import Response, Sampler
from seqshard.trainer.methods.rewards import Rewards, as_list
from seqshard.trainer.methods.settings import OnlineSettings, take_settings
from seqshard.trainer.methods.shared import (
    ExampleSource,
    Means,
    RecordCollator,
    check_trainer_arguments,
    document_count,
    own_arguments,
    set_default_learning_rate,
    without_sft_logs,
)
from seqshard.trainer.sharding.base import Batch
from seqshard.trainer.trainer import Trainer

EXPERIENCE, _FORWARDS = "seqshard_experience", "seqshard_forwards"


@dataclass
class Experience:
    """What is known of one forward's responses. The tensors are on the host, [1, tokens], aligned with `log_probs`."""

    advantages: Tensor
    old_log_probs: Tensor | None = None
    reference_log_probs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None


class OnlineTrainer(Trainer):
    """A batch is of prompts. Their responses are trained on in forwards of `samples_per_forward`.

    A method adds `_experience` and `compute_loss`.
    """

    _reads_records = True
    _in_groups = _splits_layers = False
    _method: ClassVar[str]
    _settings: Any

    def __init__(
        self,
        model: nn.Module,
        args: Any = None,
        *,
        rewards: Any,
        reference_model: nn.Module | None = None,
        disable_dropout: Disabled = True,
        _examples: ExampleSource | None = None,
        **options: Any,
    ) -> None:
        self._online = settings = take_settings(OnlineSettings, options)
        self._aggregation = settings.aggregation or default_aggregation(settings.ratio)
        if not (rewards := as_list(rewards)):
            raise ValueError("rewards is empty. Pass a function, its import path, or (reward model, tokenizer).")
        for mistake in settings.mistakes(len(rewards), self._in_groups):
            raise ValueError(mistake)
        if reference_model is not None and not settings.kl_coefficient:
            raise ValueError("reference_model serves only the KL penalty. Set kl_coefficient, or leave it out.")
        check_trainer_arguments(type(self), model, args, options)
        self._examples = _examples or Examples(options["processing_class"], "prompts")
        options["data_collator"] = RecordCollator(self._examples.row, _prompt_batch)
        super().__init__(model, own_arguments(args), **options)
        set_default_learning_rate(self, self._method)
        if self.args.metric_for_best_model in ("loss", "eval_loss"):
            raise ValueError('An evaluation of responses has no loss. Set metric_for_best_model="reward".')
        self._sampler = Sampler(self.model, self._examples, settings, self.processing_class)
        self._rewards = Rewards(rewards, settings.reward_weights, self)
        self._reference = reference_for(self, reference_model) if settings.kl_coefficient else None
        self._policy = TrainedModel(self.model)
        self._dropout, self._means = Dropout(self.model, disable_dropout), Means(self.mesh)
        self._forwards: list[Batch] | None = None
        """The latest responses, with their experience."""

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._dropout, self._forwards = self._dropout.renewed(self.model, self._method), None
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader, held_out = super().get_train_dataloader(), self.eval_dataset
        several = list(held_out.values()) if isinstance(held_out, dict) else [held_out]
        self._rewards.check_data(self.train_dataset, [one for one in several if one is not None])
        return repeated_steps(loader, self.args.gradient_accumulation_steps, self._online.updates)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], int]:
        """Trainer counts on `num_batches` entries, so each holds the forwards of one batch of prompts."""
        self._meter.start()
        if not (drawn := _draw_prompts(epoch_iterator, num_batches)):
            return [], 0
        if self._forwards is None or self.state.global_step % self._online.updates == 0:
            self._forwards = None  # their pixels may be large
            drawn += [[]] * (num_batches - len(drawn))
            self._forwards = self._collect(drawn)
        forwards, items = super().get_batch_samples(iter(self._forwards), len(self._forwards), device)
        size = len(forwards) // num_batches
        return [{_FORWARDS: forwards[start : start + size]} for start in range(0, len(forwards), size)], items

    def _collect(self, drawn: list[list[Document]]) -> list[Batch]:
        with self.sharding.evaluating():
            forwards = self._sample(drawn, self._train_batch_size, self.state.global_step + 1, Counter())
            rewards = self._score(forwards, is_training=True)
            with raise_on_all_ranks(DataError):
                batches = [self._collated(responses) for responses in forwards]
            experience = self._experience(batches, list(rewards.split([len(some) for some in forwards])))
        return [{**batch, EXPERIENCE: one} for batch, one in zip(batches, experience, strict=True)]

    def _sample(
        self, drawn: list[list[Document]], batch_size: int, step: int, seen: Counter[str]
    ) -> list[list[Response]]:
        """The responses to these batches of prompts, in as many forwards on every replica. An evaluation is step 0."""
        samples = self._online.num_samples
        self._rewards.check_prompts([prompt for batch in drawn for prompt in batch], is_training=step > 0)
        responses = iter(self._sampler(drawn, self.args.seed + 2**32 * step, seen))
        size = self._online.samples_per_forward or batch_size * samples
        forwards = []
        for batch in drawn:
            own = list(islice(responses, len(batch) * samples))
            forwards += [own[start : start + size] for start in range(0, batch_size * samples, size)]
        return forwards

    def _score(self, forwards: list[list[Response]], is_training: bool) -> Tensor:
        """Each response's reward."""
        rewards, by_name = self._rewards(forwards, is_training)
        every = [response for some in forwards for response in some]
        groups = rewards.view(-1, self._online.num_samples)
        self._means.add(
            reward=rewards,
            **({f"reward_{name}": values for name, values in by_name.items()} if len(by_name) > 1 else {}),
            **({"equal_rewards": (groups == groups[:, :1]).all(1)} if groups.shape[1] > 1 else {}),
            response_length=torch.tensor([len(response.tokens) for response in every]),
            stopped=torch.tensor([response.stopped for response in every]),
        )
        return rewards

    def _collated(self, responses: list[Response]) -> Batch:
        if not responses:
            return empty_batch()
        return self._examples.collate([[response.prompt.continued(response.tokens) for response in responses]])

    def _experience(self, batches: list[Batch], rewards: list[Tensor]) -> list[Experience]:
        """The advantages of each forward of a step, from its responses' rewards. Every rank must make this call."""
        raise NotImplementedError

    def _infer(self, model: FrozenModel | TrainedModel, batch: Batch, **wanted: bool) -> Any:
        options = {"output_log_probs": True, "temperature": self._online.temperature, **wanted}
        return model(self._inference_inputs(batch) | options)

    def _count_items(self, batch: Any, sync: BatchSync) -> CountedBatch:
        counted = super()._count_items(batch, sync)
        if self._aggregation.startswith("seq-mean"):
            sync.targets = document_count(batch) if self.mesh.sp_rank == 0 else 0
        return counted

    def training_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        *earlier, last = inputs.get(_FORWARDS, [inputs])
        step, accelerator, losses = super().training_step, self.accelerator, []
        # As between batches: DeepSpeed steps on this flag, and DDP need not sum the gradients yet.
        ends_step, accelerator.sync_gradients = accelerator.sync_gradients, False
        with self._dropout.off():
            for forward in earlier:
                with nullcontext() if self.sharding.is_sharded else accelerator.no_sync(model):
                    losses.append(step(model, forward, *args, **kwargs))
            accelerator.sync_gradients = ends_step
            return sum(losses, step(model, last, *args, **kwargs))

    def _policy_outputs(
        self, model: nn.Module, inputs: Batch, items: Tensor | int | None, weighted_kl: bool = False
    ) -> Any:
        """`out.loss` is the clipped objective, with the load-balancing loss of a mixture of experts."""
        settings, inputs = self._online, dict(inputs)
        experience = inputs.pop(EXPERIENCE, None) or Experience(torch.zeros(1, 0))
        objective = PolicyObjective(
            experience.advantages,
            experience.old_log_probs,
            experience.reference_log_probs,
            **settings.model_dump(include={"clip_low", "clip_high", "entropy_coefficient", "ratio"}),
            aggregation=self._aggregation,
            kl_coefficient=0 if experience.reference_log_probs is None else settings.kl_coefficient,
            length_norm=settings.max_new_tokens if self._aggregation.endswith("-norm") else None,
            weighted_kl=weighted_kl and experience.reference_log_probs is not None,
            log_entropy=True,
        )
        outputs = model(
            **inputs,
            objective=objective,
            temperature=settings.temperature,
            num_items_in_batch=None if self._aggregation == "token-sum" else items,
            accumulation_steps=self._forwards_with_tokens,
            return_dict=True,
        )
        if self._router_log is not None:
            self._router_log.add(outputs, self._forwards_with_tokens)
        for name in sorted(outputs.metrics.keys() - {"targets"}):
            self._means.add_sum(name, outputs.metrics[name], outputs.metrics["targets"])
        return outputs

    def floating_point_ops(self, inputs: Batch) -> int:
        return sum(map(super().floating_point_ops, inputs[_FORWARDS]))

    def _read_meters(self) -> dict[str, float]:
        return without_sft_logs(super()._read_meters()) | self._means.read()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loader = super().get_eval_dataloader(eval_dataset)
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        dataset = self.eval_dataset[dataset] if isinstance(dataset, str) else dataset
        self._rewards.check_data(self.train_dataset, [dataset])
        return loader

    def _evaluate_batches(self, dataloader: Any) -> dict[str, float]:
        """Sampled as in training, always with the same seed."""
        source, seen = iter(dataloader), Counter[str]()
        with self._means.apart():
            while drawn := _draw_prompts(source, 1):
                self._score(self._sample(drawn, self.args.per_device_eval_batch_size, 0, seen), is_training=False)
                self._count_prediction_step()
            metrics = self._means.read()
        if not metrics:
            raise ValueError("The evaluation data has no prompt. Give it some.")
        return metrics

    def _can_save_now(self) -> bool:
        """A checkpoint holds no responses, so it waits for their last update."""
        return self.state.global_step % self._online.updates == 0 or self.control.should_training_stop

    def _method_settings(self) -> dict[str, Any]:
        own = self._settings.model_dump(mode="json")
        return own | self._online.model_dump(mode="json") | {"aggregation": self._aggregation}

    def _order_settings(self) -> dict[str, Any]:
        return {"the number of updates on each batch of responses": self._online.updates}


def _prompt_batch(rows: Sequence[Row]) -> dict[str, list[Document]]:
    return {"prompts": [prompt for (prompt,) in rows]}


def _draw_prompts(source: Iterator[Any], batch_count: int) -> list[list[Document]]:
    with raise_on_all_ranks(DataError):
        return [batch.get("prompts", []) for batch in islice(source, batch_count)]
