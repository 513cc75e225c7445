"""Training on the model's own responses. A step samples, scores, estimates advantages, and updates the model.

The first three happen in `get_batch_samples`, which Trainer calls before each optimizer step. With `updates` above 1,
the data loader repeats each step's prompts, and the later steps train on the same experience.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import compress, islice
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from seqshard.data.document import Document
from seqshard.data.in_memory import Examples
from seqshard.data.packing import Row, collate_rows
from seqshard.errors import DataError
from seqshard.loss import PolicyObjective
from seqshard.loss.policy import default_aggregation
from seqshard.parallel.sync import from_all_ranks, raise_on_all_ranks
from seqshard.patches.arguments import ROUTED_EXPERTS
from seqshard.patches.dropout import Disabled, Dropout
from seqshard.patches.prefixes import shares_prefixes
from seqshard.patches.replay import check_replay
from seqshard.patches.routers import wants_aux_loss
from seqshard.patches.structure import transformers_model
from seqshard.trainer.dataloader import empty_batch, repeated_steps
from seqshard.trainer.methods.batching import Batching, in_forwards
from seqshard.trainer.methods.frozen import FrozenModel, TrainedModel, reference_for
from seqshard.trainer.methods.responses import Response, Sampler, collated
from seqshard.trainer.methods.rewards import Rewards, as_list
from seqshard.trainer.methods.settings import OnlineSettings, take_settings
from seqshard.trainer.methods.shared import (
    ExampleSource,
    Means,
    RecordCollator,
    check_trainer_arguments,
    own_arguments,
    set_default_learning_rate,
    without_sft_logs,
)
from seqshard.trainer.metrics import Mean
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


@dataclass
class _Rollout:
    """The responses of one step, on which `updates` steps are taken."""

    forwards: list[Batch]
    """With their experience. Every replica has equally many. A group that adds nothing to the gradient is in none."""
    sequences: int
    """This and the next two count the responses of all replicas, also those that are in no forward."""
    targets: int
    tokens: int


class OnlineTrainer(Trainer):
    """A batch is of prompts. Their responses are trained on in the forwards that `Batching` cuts.

    A method adds `_experience` and `compute_loss`, and may add `_signals`.
    """

    _reads_records = True
    _is_supervised = False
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
        if settings.replay_routing:
            check_replay(transformers_model(self.model))
        self._sampler = Sampler(self.model, self._examples, settings, self.processing_class)
        self._rewards = Rewards(rewards, settings.reward_weights, self)
        self._reference = reference_for(self, reference_model) if settings.kl_coefficient else None
        self._policy = TrainedModel(self.model)
        self._dropout, self._means = Dropout(self.model, disable_dropout), Means(self.mesh)
        self._rollout: _Rollout | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._dropout, self._rollout = self._dropout.renewed(self.model, self._method), None
        return super().train(*args, **kwargs)

    def get_train_dataloader(self) -> Any:
        loader, held_out = super().get_train_dataloader(), self.eval_dataset
        several = list(held_out.values()) if isinstance(held_out, dict) else [held_out]
        self._rewards.check_data(self.train_dataset, [one for one in several if one is not None])
        return repeated_steps(loader, self.args.gradient_accumulation_steps, self._online.updates)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], int]:
        """Trainer counts on `num_batches` entries, and syncs the gradients in the last. That one has all forwards."""
        self._meter.start()
        if not (drawn := _draw_prompts(epoch_iterator, num_batches)):
            return [], 0
        if self._rollout is None or self.state.global_step % self._online.updates == 0:
            self._rollout = None  # its pixels may be large
            self._rollout = self._collect(drawn + [[]] * (num_batches - len(drawn)))
        rollout, tokens_before = self._rollout, self._meter.tokens
        # Without any backward the gradients would be None, and the optimizer would leave out decay and momentum.
        forwards = rollout.forwards or [empty_batch()]
        with self._as_in_training():
            forwards, targets = super().get_batch_samples(iter(forwards), len(forwards), device)
        if skipped_targets := rollout.targets - targets:
            self._record_skipped(tokens_before + rollout.tokens - self._meter.tokens, skipped_targets)
        items = rollout.sequences if self._aggregation.startswith("seq-mean") else rollout.targets
        return [{_FORWARDS: []}] * (num_batches - 1) + [{_FORWARDS: forwards}], items

    @contextmanager
    def _as_in_training(self) -> Iterator[None]:
        """What a forward shares depends on its dropout, so whatever cuts or counts its batch must see the same."""
        self.model.train()
        with self._dropout.off():
            yield

    def _batching(self, batch_size: int) -> Batching:
        settings = self._online
        return Batching(settings.num_samples, batch_size, settings.samples_per_forward, settings.tokens_per_forward)

    def _collect(self, drawn: list[list[Document]]) -> _Rollout:
        batching = self._batching(self._train_batch_size)
        with self.sharding.evaluating():
            responses = self._sample(drawn, self.state.global_step + 1, Counter())
            signals, is_needed = self._signals(self._score(responses, batching, is_training=True))
            needed = list(compress(responses, is_needed.repeat_interleave(batching.group_size).tolist()))
            with self._as_in_training():
                sizes = batching.sizes(needed, shares_prefixes(transformers_model(self.model)))
            documents = [one.document for one in responses]
            own = len(sizes), len(documents), sum(one.target_count for one in documents), sum(map(len, documents))
            forward_counts, *counts = zip(*from_all_ranks(own)[:: self.mesh.sp_size], strict=True)
            parts = in_forwards(needed, sizes, max(forward_counts))
            batches = [collated(some, self._examples) for some in parts]
            experience = self._experience(batches, list(signals[is_needed].flatten().split(list(map(len, parts)))))
        forwards = [{**batch, EXPERIENCE: one} for batch, one in zip(batches, experience, strict=bool(experience))]
        trained = set(needed if forwards else ())
        skipped = [one.document for one in responses if one not in trained]
        if skipped and self.mesh.sp_rank == 0:
            self.checkpointer.exporter.configs.note_batch(collate_rows([skipped]), max(map(len, skipped)))
        return _Rollout(forwards, *map(sum, counts))

    def _sample(self, drawn: list[list[Document]], step: int, seen: Counter[str]) -> list[Response]:
        """The responses to these batches of prompts, group after group. An evaluation is step 0."""
        self._rewards.check_prompts([prompt for batch in drawn for prompt in batch], is_training=step > 0)
        return self._sampler(drawn, self.args.seed + 2**32 * step, seen, trains=step > 0)

    def _score(self, responses: list[Response], batching: Batching, is_training: bool) -> Tensor:
        """[prompts, samples]: each response's reward."""
        rewards, by_name = self._rewards(responses, batching, is_training)
        groups = rewards.view(-1, self._online.num_samples)
        self._means.add(
            reward=rewards,
            **({f"reward_{name}": values for name, values in by_name.items()} if len(by_name) > 1 else {}),
            **({"equal_rewards": (groups == groups[:, :1]).all(1)} if groups.shape[1] > 1 else {}),
            response_length=torch.tensor([len(response.tokens) for response in responses]),
            stopped=torch.tensor([response.stopped for response in responses]),
        )
        return groups

    def _signals(self, rewards: Tensor) -> tuple[Tensor, Tensor]:
        """What `_experience` is to get of each response, and whether each group may add to the gradient."""
        return rewards, torch.ones(len(rewards), dtype=torch.bool)

    def _experience(self, batches: list[Batch], signals: list[Tensor]) -> list[Experience]:
        """Each forward's, or none if no replica's would add to the gradient. Every rank must make this call."""
        raise NotImplementedError

    def _has_other_terms(self) -> bool:
        """Whether an entropy bonus, load balancing or a script's own loss may need a group without advantage."""
        method: Any = next(cls for cls in type(self).__mro__ if OnlineTrainer in cls.__bases__)
        is_own_loss = getattr(self.compute_loss, "__func__", None) is not method.compute_loss
        if self._online.entropy_coefficient or is_own_loss or self._bias_update is not None:
            return True
        # A recipe asks for the load-balancing loss in each batch, and a script in the model's config.
        batch = self._examples.collate([[Document(np.zeros(1, np.int32), np.zeros(1, bool))]])
        model = transformers_model(self.model)
        return wants_aux_loss(self._patch.family.backbone(model), batch) and bool(
            self._patch.family.balance_coefficient(model)
        )

    def _record_skipped(self, tokens: int, targets: int) -> None:
        """Those of all replicas that are in no forward. They are real tokens, and without advantage never clipped."""
        self._meter.tokens += tokens
        if self.args.include_num_input_tokens_seen != "no":
            self.state.num_input_tokens_seen += tokens
        self._means.add_sum("clipped", torch.zeros((), device=self.mesh.device), targets)

    def _infer(self, model: FrozenModel | TrainedModel, batch: Batch, **wanted: bool) -> Any:
        options: dict[str, Any] = {"output_log_probs": True, "temperature": self._online.temperature, **wanted}
        if model is not self._policy:  # a reference has routers of its own
            options[ROUTED_EXPERTS] = None
        return model(self._inference_inputs(batch) | options)

    def training_step(self, model: nn.Module, inputs: Batch, *args: Any, **kwargs: Any) -> Tensor:
        if not (forwards := inputs.get(_FORWARDS, [inputs])):
            return torch.zeros((), device=self.args.device)
        *earlier, last = forwards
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
        # The first update is on-policy, so its log-probs are the later ones' old log-probs.
        if is_first := settings.updates > 1 and experience.old_log_probs is None:
            inputs["output_log_probs"] = True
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
        if is_first:
            experience.old_log_probs = outputs.log_probs.detach().cpu()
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

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        if self._reference is not None:
            self._reference.settle()  # evaluation does not run it, but shards the model
        return super().evaluate(*args, **kwargs)

    def _evaluate_batches(self, dataloader: Any) -> dict[str, Mean]:
        """Sampled as in training, always with the same seed."""
        source, seen, batching = iter(dataloader), Counter[str](), self._batching(self.args.per_device_eval_batch_size)
        with self._means.apart():
            while drawn := _draw_prompts(source, 1):
                self._score(self._sample(drawn, 0, seen), batching, is_training=False)
                self._count_prediction_step()
            metrics = self._means.take()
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
