"""Training on the model's own responses. A step samples, scores, estimates advantages, and updates the model.

The first three happen in `get_batch_samples`, which Trainer calls before each optimizer step. With `updates` or
`mini_batches` above 1, the data loader repeats each step's prompts, and the later steps train on the same rollout.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from seqshard.data.document import Document
from seqshard.data.in_memory import Examples
from seqshard.data.packing import Row, collate_rows
from seqshard.loss import PolicyObjective
from seqshard.loss.policy import default_aggregation
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.arguments import ROUTED_EXPERTS
from seqshard.patches.dropout import Disabled, Dropout, active_rate
from seqshard.patches.prefixes import shares_prefixes
from seqshard.patches.replay import check_replay
from seqshard.patches.routers import wants_aux_loss
from seqshard.patches.state import shadowed
from seqshard.patches.structure import transformers_model
from seqshard.patches.vision.sharded_encoder import ALL_ENCODERS
from seqshard.rollout import Engine, Sample
from seqshard.trainer.dataloader import empty_batch, repeated_steps
from seqshard.trainer.methods.advantages import is_tied
from seqshard.trainer.methods.batching import Batching
from seqshard.trainer.methods.frozen import FrozenModel, TrainedModel, reference_for
from seqshard.trainer.methods.mini_batches import MiniBatch, Scored, plan_mini_batches
from seqshard.trainer.methods.prompt_order import Prompts, PromptSteps, earlier_copies, places_in_step
from seqshard.trainer.methods.responses import Response, collated, sampler_log_probs
from seqshard.trainer.methods.rewards import Rewards, as_list
from seqshard.trainer.methods.samplers import empty_prompts, sampler_kind
from seqshard.trainer.methods.settings import OnlineSettings, take_settings
from seqshard.trainer.methods.shared import (
    ExampleSource,
    RecordCollator,
    RowExamples,
    check_trainer_arguments,
    own_arguments,
    set_default_learning_rate,
    without_sft_logs,
)
from seqshard.trainer.methods.weight_sync import push_weights
from seqshard.trainer.metrics import Mean, Phases
from seqshard.trainer.sharding.base import Batch
from seqshard.trainer.trainer import Trainer

EXPERIENCE, _FORWARDS = "seqshard_experience", "seqshard_forwards"


@dataclass
class Experience:
    """What is known of one forward's responses. The tensors are on the host, [1, tokens], aligned with `log_probs`."""

    advantages: Tensor
    old_log_probs: Tensor | None = None
    reference_log_probs: Tensor | None = None
    sampler_log_probs: Tensor | None = None
    old_values: Tensor | None = None
    returns: Tensor | None = None


class OnlineTrainer(Trainer):
    """A batch is of prompts. Their responses are trained on in the forwards that `Batching` cuts.

    A method adds `_experience` and `compute_loss`, and may add `_select` and `_signals`.
    """

    _reads_records = True
    _is_supervised = False
    _in_groups = _splits_layers = False
    _is_rewarded = True
    _method: ClassVar[str]
    _settings: Any

    def __init__(
        self,
        model: nn.Module,
        args: Any = None,
        *,
        rewards: Any = (),
        engine: Engine | None = None,
        tools: Any = None,
        environment_factory: Any = None,
        rollout_func: Any = None,
        reference_model: nn.Module | None = None,
        disable_dropout: Disabled = True,
        _examples: ExampleSource | None = None,
        **options: Any,
    ) -> None:
        if isinstance(text := options.get("stop_strings"), str):  # only an override writes a list as text
            options["stop_strings"] = [text]
        self._online = settings = take_settings(OnlineSettings, options)
        self._aggregation = settings.aggregation or default_aggregation(settings.ratio)
        if not (rewards := as_list(rewards)) and self._is_rewarded and environment_factory is None:
            raise ValueError("rewards is empty. Pass a function, its import path, or (reward model, tokenizer).")
        sampler = sampler_kind(self, settings, tools, environment_factory, rollout_func)
        for mistake in settings.mistakes(len(rewards), self._in_groups):
            raise ValueError(mistake)
        if reference_model is not None and not settings.kl_coefficient:
            raise ValueError("reference_model serves only the KL penalty. Set kl_coefficient, or leave it out.")
        if not isinstance(engine, Engine | None):
            raise ValueError(f"engine is a {type(engine).__name__}. Pass seqshard.rollout.VLLMEngine(url), or None.")
        for mistake in settings.engine_mistakes("engine", engine is not None, rollout_func is not None):
            raise ValueError(mistake)
        check_trainer_arguments(type(self), model, args, options)
        self._examples = _examples or Examples(options["processing_class"], "prompts")
        self._is_reordered = isinstance(self._examples, RowExamples)
        options["data_collator"] = RecordCollator(self._examples.row, _prompt_batch)
        super().__init__(model, own_arguments(args), **options)
        set_default_learning_rate(self, self._method)
        if self._is_rewarded and self.args.metric_for_best_model in ("loss", "eval_loss"):
            raise ValueError('An evaluation of responses has no loss. Set metric_for_best_model="reward".')
        if (prompts := self.get_total_train_batch_size(self.args)) < settings.mini_batches:
            raise ValueError(
                f"mini_batches is {settings.mini_batches}, but a rollout has only {prompts} prompts: dp × batch size × "
                "accumulation steps. Lower it, or raise one of those."
            )
        if settings.replay_routing:
            check_replay(transformers_model(self.model))
        self._engine, self._phases = engine, Phases()
        self._sampler = sampler(self.model, self._examples, settings, self.processing_class, engine)
        if not (rewards := [*rewards, *self._sampler.rewards]) and self._is_rewarded:
            raise ValueError("rewards is empty, and the environment has no get_reward method. Give one of the two.")
        if options.get("train_dataset") is None:
            self.train_dataset = empty_prompts(environment_factory, prompts, self.args.max_steps)
        self._rewards = Rewards(rewards, settings, self, self._sampler)
        self._reference = reference_for(self, reference_model) if settings.kl_coefficient else None
        self._policy = TrainedModel(self.model)
        self._dropout, self._means = Dropout(self.model, disable_dropout), self._rewards.means
        self._forget_rollouts()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._dropout = self._dropout.renewed(self.model, self._method)
        self._forget_rollouts()
        try:
            return super().train(*args, **kwargs)
        finally:
            self._forget_rollouts()

    def generate(self, prompts: Sequence[Sequence[int]], **options: Any) -> list[list[Sample]]:
        """For `rollout_func`: as `seqshard.rollout.generate`, with the run's settings and one sample by default."""
        return self._sampler.generate(prompts, options)

    @property
    def num_generations(self) -> int:
        """TRL's name for `num_samples`, which a `rollout_func` may read."""
        return self._online.num_samples

    @property
    def num_generations_eval(self) -> int:
        return self._online.sampling(trains=False)["num_samples"]

    def _forget_rollouts(self) -> None:
        self._rollout: list[MiniBatch] = []
        self._started: dict[int, Callable[[], list[Response]]] = {}
        """The rollouts that an engine is sampling ahead, by their first step."""
        self._steps: PromptSteps | None = None
        self._engine_version: int | None = None

    def get_train_dataloader(self) -> Any:
        self._prompt_loader, held_out = super().get_train_dataloader(), self.eval_dataset
        several = list(held_out.values()) if isinstance(held_out, dict) else [held_out]
        self._rewards.check_data(self.train_dataset, [one for one in several if one is not None])
        return repeated_steps(
            self._prompt_loader, self.args.gradient_accumulation_steps, self._online.steps_per_rollout
        )

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], int]:
        """Trainer counts on `num_batches` entries, and syncs the gradients in the last. That one has all forwards."""
        self._meter.start()
        if self._steps is None or self._steps.source is not epoch_iterator:
            self._steps = PromptSteps(epoch_iterator, self.args.gradient_accumulation_steps)
        if not (drawn := self._steps.take()):
            return [], 0
        if not self._rollout or self.state.global_step % self._online.steps_per_rollout == 0:
            self._rollout = []  # its pixels may be large
            with self.sharding.evaluating():
                self._rollout = self._collect(drawn, self._steps)
        mini_batch, tokens_before = self._mini_batch, self._meter.tokens
        # Without any backward the gradients would be None, and the optimizer would leave out decay and momentum.
        forwards = mini_batch.forwards or [empty_batch()]
        with self._as_in_training():
            forwards, targets = super().get_batch_samples(iter(forwards), len(forwards), device)
        if (skipped := tokens_before + mini_batch.tokens - self._meter.tokens) and mini_batch.with_media:
            self._patch.fed_encoders = ALL_ENCODERS  # a group that is left out would have given them zero gradients
        self._record_skipped(skipped, mini_batch.targets - targets)
        items = mini_batch.sequences if self._aggregation.startswith("seq-mean") else mini_batch.targets
        return [{_FORWARDS: []}] * (num_batches - 1) + [{_FORWARDS: forwards}], items

    @property
    def _mini_batch(self) -> MiniBatch:
        return self._rollout[self.state.global_step % self._online.mini_batches]

    @contextmanager
    def _as_in_training(self) -> Iterator[None]:
        """What a forward shares depends on its dropout, so whatever cuts or counts its batch must see the same."""
        self.model.train()
        with self._dropout.off():
            yield

    def _batching(self, is_training: bool) -> Batching:
        settings, size = self._online, self._train_batch_size if is_training else self.args.per_device_eval_batch_size
        samples = settings.sampling(is_training)["num_samples"]
        return Batching(samples, size, settings.samples_per_forward, settings.tokens_per_forward)

    def _collect(self, drawn: Prompts, steps: PromptSteps) -> list[MiniBatch]:
        responses = self._roll_out(drawn, steps)
        with self._phases("reward"):
            rewards = self._score(responses, is_training=True)
        places = places_in_step(drawn, self.mesh, self._is_reordered)
        scored = self._select(Scored(responses, rewards, places))
        with self._phases("experience"):
            return self._mini_batches(scored)

    def _roll_out(self, drawn: Prompts, steps: PromptSteps) -> list[Response]:
        """This step's responses. An engine then goes on to those of the next `overlap_steps` rollouts of the epoch."""
        step, period = self.state.global_step, self._online.steps_per_rollout
        if step not in self._started:
            self._update_engine()
        with self._phases("sampling"):
            responses = (self._started.pop(step, None) or self._start(drawn, step + 1, Counter()))()
        for later in range(step - step % period + period, self.state.max_steps, period)[: self._online.overlap_steps]:
            if later not in self._started and (prompts := steps.peek(later - step)):
                self._update_engine()
                self._started[later] = self._start(prompts, later + 1, Counter(), ahead=True)
        return responses

    def _update_engine(self) -> None:
        if self._engine is not None and self._engine_version != self.state.global_step:
            with self._phases("weight_sync"):
                push_weights(self, self._engine, self.state.global_step, is_first=self._engine_version is None)
            self._engine_version = self.state.global_step

    def _start(
        self, drawn: Prompts, step: int, seen: Counter[str], ahead: bool = False
    ) -> Callable[[], list[Response]]:
        """As `Sampler.start`. An evaluation is step 0. `seen` counts the prompts that this step has answered."""
        prompts = [prompt for batch in drawn for prompt in batch]
        self._rewards.check_prompts(prompts, is_training=step > 0)
        # Under one seed, equal prompts would get equal responses.
        copies = earlier_copies(drawn, seen, self.mesh, self._is_reordered and step > 0)
        seeds = [self.args.seed + 2**32 * step + 2**64 * count for count in copies]
        return self._sampler.start(prompts, seeds, trains=step > 0, ahead=ahead)

    def _score(self, responses: list[Response], is_training: bool) -> Tensor:
        """[prompts, samples]: each response's reward, which is 0 if the method has none."""
        batching = self._batching(is_training)
        self._means.add(
            response_length=torch.tensor([len(response.tokens) for response in responses]),
            stopped=torch.tensor([response.stopped for response in responses]),
        )
        self._sampler.log(responses, self._means)
        rewards, by_name = self._rewards(responses, batching, is_training)
        groups = rewards.view(-1, batching.group_size)
        if not by_name:
            return groups
        self._means.add(
            reward=rewards,
            **({f"reward_{name}": values for name, values in by_name.items()} if len(by_name) > 1 else {}),
            **({"equal_rewards": is_tied(groups)} if groups.shape[1] > 1 else {}),
        )
        return groups

    def _select(self, scored: Scored) -> Scored:
        """The groups to train on. Every rank must make this call."""
        return scored

    def _mini_batches(self, scored: Scored) -> list[MiniBatch]:
        settings, responses, batching = self._online, scored.responses, self._batching(is_training=True)
        signals, is_needed = self._signals(scored.rewards)
        self._rewards.record(responses, signals if self._in_groups else None)
        with self._as_in_training():
            shares, has_dropout = shares_prefixes(transformers_model(self.model)), active_rate(self.model) is not None
        mini_batches = plan_mini_batches(scored, is_needed, settings, batching, shares, self.mesh)
        parts = [(mini_batch, some) for mini_batch in mini_batches for some in mini_batch.parts]
        batches = [collated([responses[at] for at in some], self._examples) for _, some in parts]
        experience = self._experience(batches, [signals.flatten()[some] for _, some in parts])

        is_weighted = any(from_all_ranks(any(one.log_probs is not None for one in responses)))
        first, skipped = mini_batches[self.state.global_step % len(mini_batches)], set(range(len(responses)))
        for (mini_batch, some), batch, one in zip(parts, batches, experience, strict=bool(experience)):
            # The first step is on-policy, and without dropout its own forwards compute them. They are not the
            # sampler's: in bf16 its rounding alone would leave a narrow clip range.
            if one.old_log_probs is None and (mini_batch is not first or (has_dropout and settings.updates > 1)):
                one.old_log_probs = self._infer(self._policy, batch).log_probs.cpu()
            if is_weighted:
                one.sampler_log_probs = sampler_log_probs([responses[at] for at in some])
            mini_batch.forwards.append({**batch, EXPERIENCE: one})
            skipped -= set(some)
        if skipped and self.mesh.sp_rank == 0:
            documents = [responses[at].document for at in sorted(skipped)]
            self.checkpointer.exporter.configs.note_batch(collate_rows([documents]), max(map(len, documents)))
        return mini_batches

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
        if targets:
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
            **settings.model_dump(include={"max_ratio", "max_importance_weight"}),
            sampler_log_probs=experience.sampler_log_probs,
            kl_estimator=settings.kl_estimator or "k3",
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
        phases = self._phases.read(self._meter, rest="update")
        return without_sft_logs(super()._read_meters()) | self._means.read() | phases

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

    def evaluation_loop(self, *args: Any, metric_key_prefix: str = "eval", **kwargs: Any) -> Any:
        with self._rewards.evaluating(metric_key_prefix):
            return super().evaluation_loop(*args, **kwargs, metric_key_prefix=metric_key_prefix)  # type: ignore[misc]

    def _evaluate_batches(self, dataloader: Any) -> dict[str, Mean]:
        """Always with the same seed."""
        steps, seen = PromptSteps(iter(dataloader), 1), Counter[str]()
        if not self.is_in_train:  # a script may have changed the weights
            self._engine_version = None
        with self._means.apart(), shadowed(self, "_phases", Phases()):
            self._update_engine()
            while drawn := steps.take():
                self._score(self._start(drawn, 0, seen)(), is_training=False)
                self._count_prediction_step()
            metrics = self._means.take()
        if not metrics:
            raise ValueError("The evaluation data has no prompt. Give it some.")
        return metrics

    def _can_save_now(self) -> bool:
        """A checkpoint holds no responses, so it waits for their last update."""
        return self.state.global_step % self._online.steps_per_rollout == 0 or self.control.should_training_stop

    def _method_settings(self) -> dict[str, Any]:
        own = self._settings.model_dump(mode="json")
        # Evaluation steers nothing, unless its results are compared.
        free = {
            *("overlap_steps", "tool_timeout", "decode_batch_size", "gather_weights"),
            *(() if self.args.metric_for_best_model else ("eval_temperature", "eval_samples")),
        }
        return own | self._online.model_dump(mode="json", exclude=free) | {"aggregation": self._aggregation}

    def _order_settings(self) -> dict[str, Any]:
        return {"the number of updates on each batch of responses": self._online.steps_per_rollout}


def _prompt_batch(rows: Sequence[Row]) -> dict[str, list[Document]]:
    return {"prompts": [prompt for (prompt,) in rows]}
