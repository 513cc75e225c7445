"""A response's reward: the weighted sum of what the run's reward functions and reward models give it.

A reward model is a classifier with one label.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqshard.data.document import Document
from seqshard.data.packing import collate_rows
from seqshard.errors import BatchError, RewardError
from seqshard.parallel.sync import BatchSync, from_all_ranks, raise_on_all_ranks
from seqshard.patches.batch import CountedBatch, count_batch, vision_of
from seqshard.patches.prefixes import shares_prefixes
from seqshard.patches.routers import ROUTER_FLAG
from seqshard.patches.state import patch_of
from seqshard.patches.structure import is_classifier, transformers_model
from seqshard.trainer.dataloader import empty_batch
from seqshard.trainer.methods.batching import Batching, in_forwards
from seqshard.trainer.methods.columns import Columns, columns_of
from seqshard.trainer.methods.completions import CompletionLog
from seqshard.trainer.methods.frozen import FrozenModel
from seqshard.trainer.methods.responses import Response, Sampler
from seqshard.trainer.methods.reward_functions import RewardFunction, Scores, reward_function
from seqshard.trainer.methods.reward_inputs import RewardInputs
from seqshard.trainer.methods.reward_metrics import RewardMeans, Verdict, source_of
from seqshard.trainer.methods.settings import OnlineSettings
from seqshard.trainer.trainer import Trainer


class Rewards:
    """Each reward is a function, its import path, or a reward model and its tokenizer."""

    def __init__(self, rewards: Any, settings: OnlineSettings, trainer: Trainer, sampler: Sampler) -> None:
        self._scorers: dict[str, RewardFunction | RewardModel] = {}
        for reward in rewards:
            scorer = RewardModel(reward, trainer) if _is_model(reward) else reward_function(reward, sampler.is_async)
            name = scorer.name if scorer.name not in self._scorers else f"{scorer.name}_{len(self._scorers) + 1}"
            self._scorers[name] = scorer
        self._trainer, self._mesh, given = trainer, trainer.mesh, settings.reward_weights or []
        self._weights = torch.ones(len(rewards), dtype=torch.float64)  # an environment's own rewards come last
        self._weights[: len(given)] = torch.tensor(given, dtype=torch.float64)
        self._functions = [scorer for scorer in self._scorers.values() if isinstance(scorer, RewardFunction)]
        self._training: Any = None
        self._columns: dict[bool, Columns | None] = {}
        """Of the training data under True, and of the held-out data. None until a stream's first prompts have come."""
        self._extras = sampler.extras
        """The columns that `Response.extras` will add. None if it may add any."""
        self.means = RewardMeans(trainer.mesh)
        """Also for the trainer's own, so that both are read, and kept apart, together."""
        self._completions = CompletionLog(trainer, settings.log_prompts, settings.log_characters)
        self._verdicts: WeakKeyDictionary[Response, Verdict] = WeakKeyDictionary()
        """On an SP group's first rank. Not every response that is scored is trained on."""

    def check_data(self, training: Any, held_out: Sequence[Any]) -> None:
        """Refuses a function whose arguments match no column. All ranks read the same records, and so agree.

        The training data is read only if it is new. The last of `held_out` is the one that may be evaluated next.
        """
        sought = [name for function in self._functions for name in function.required]

        def read(dataset: Any) -> Columns | None:
            return columns_of(dataset, sought) if self._functions else Columns(True)

        if training is not None and training is not self._training:
            self._adopt(read(training), is_training=True)
            self._training = training
        for dataset in held_out:
            self._adopt(read(dataset), is_training=False)

    def check_prompts(self, prompts: list[Document], is_training: bool) -> None:
        """Where the data could not be read ahead, its first prompts stand for it. Every rank must make this call."""
        if self._columns[is_training] is None:
            # Their values may be large, or not for pickling.
            own = [{name: None if value is None else True for name, value in one.fields.items()} for one in prompts]
            everyone = from_all_ranks(own if self._mesh.sp_rank == 0 else [])
            self._adopt(Columns.of((fields for some in everyone for fields in some), False), is_training)

    def _adopt(self, columns: Columns | None, is_training: bool) -> None:
        is_alone = is_training or True not in self._columns
        training = None if is_alone else self._columns[True]
        if columns is not None and (is_alone or training is not None):
            for function in self._functions:
                function.check(columns, training, self._extras)
        self._columns[is_training] = columns

    def __call__(
        self, responses: list[Response], batching: Batching, is_training: bool
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Each response's reward, and each scorer's values where it gave any. Every rank must make this call."""
        if not self._scorers:  # their text is still logged
            if self._mesh.sp_rank == 0:
                self._note(responses, [None] * len(responses), [[]] * len(responses), {}, is_training)
            return torch.zeros(len(responses), dtype=torch.float64), {}
        values, scores = dict[str, Tensor](), dict[str, Scores]()
        for name, scorer in self._scorers.items():
            if isinstance(scorer, RewardFunction):
                values[name], scores[name] = self._run(scorer, responses, is_training)
            else:
                values[name] = scorer(responses, batching)
        table = torch.stack(list(values.values()), 1)
        with raise_on_all_ranks(RewardError):
            for row in table.isnan().all(1).nonzero()[:1, 0].tolist():
                response = responses[row]
                raise RewardError(f"Every reward function gave None for {response}. Have one of them give a number.")
        rewards = table.nan_to_num(0) @ self._weights
        if responses and self._mesh.sp_rank == 0:
            self._note(responses, rewards.tolist(), table.tolist(), scores, is_training)
        return rewards, {name: column[~column.isnan()] for name, column in values.items()}

    def _run(self, function: RewardFunction, responses: list[Response], is_training: bool) -> tuple[Tensor, Scores]:
        """An SP group's other ranks get only the values."""
        values, scores = torch.zeros(len(responses), dtype=torch.float64, device=self._mesh.device), Scores()
        columns = self._columns[is_training]
        assert columns is not None
        with raise_on_all_ranks(RewardError):
            if responses and self._mesh.sp_rank == 0:
                if self._extras is None:
                    known = [name for data in self._columns.values() if data is not None for name in data.values]
                    function.check_extras(responses, known)
                scores = function(responses, columns.values, self._trainer.state)
                values.copy_(torch.tensor(scores.values, dtype=torch.float64))
        if responses and self._mesh.sp_size > 1:
            dist.broadcast(values, group=self._mesh.sp_group, group_src=0)
        return values.cpu(), scores

    def _note(
        self,
        responses: list[Response],
        rewards: Sequence[float | None],
        table: list[list[float]],
        scores: dict[str, Scores],
        is_training: bool,
    ) -> None:
        verdicts = [
            Verdict(
                source_of(response),
                rewards[at],
                dict(zip(self._scorers, table[at], strict=True)),
                {name: own.details[at] for name, own in scores.items() if own.details[at]},
                {column: values[at] for own in scores.values() for column, values in own.columns.items()},
            )
            for at, response in enumerate(responses)
        ]
        self.means.add_verdicts(verdicts, [pair for own in scores.values() for pair in own.metrics])
        if is_training:
            self._verdicts.update(zip(responses, verdicts, strict=True))
        else:
            self._completions.add(responses, verdicts, None)

    def record(self, responses: list[Response], advantages: Tensor | None) -> None:
        """Logs the responses that a step trains on, which have been scored. Every rank must make this call."""
        with self._completions.collecting("train", self._trainer.state.global_step + 1):
            if self._mesh.sp_rank == 0:
                verdicts = [self._verdicts[response] for response in responses]
                self._completions.add(
                    responses, verdicts, None if advantages is None else advantages.flatten().tolist()
                )

    def evaluating(self, split: str) -> AbstractContextManager[None]:
        """Around the evaluation of one dataset, on every rank. `split` starts the names of its metrics."""
        return self._completions.collecting(split, self._trainer.state.global_step)


def as_list(rewards: Any) -> list[Any]:
    return list(rewards) if isinstance(rewards, list | tuple) and not _is_model(rewards) else [rewards]


def _is_model(reward: Any) -> bool:
    return isinstance(reward, tuple) and len(reward) == 2 and isinstance(reward[0], nn.Module)


class RewardModel:
    """Reads each prompt and response through its own tokenizer and chat template, sharded as the policy is."""

    name = "model"

    def __init__(self, reward: tuple[nn.Module, Any], trainer: Trainer) -> None:
        model, tokenizer = reward
        check_one_score(model)
        self._model, self._device = FrozenModel(model, trainer), trainer.mesh.device
        inner = transformers_model(self._model.model)
        placeholders = vision.placeholders if (vision := vision_of(inner)) else []
        self._document = RewardInputs(getattr(tokenizer, "tokenizer", tokenizer), placeholders)

    def __call__(self, responses: list[Response], batching: Batching) -> Tensor:
        """Its forwards are cut by its own tokens, which need not be the policy's."""
        with raise_on_all_ranks(RewardError):
            documents = list(map(self._document, responses))
        sizes = batching.sizes(documents, shares_prefixes(transformers_model(self._model.model)))
        forwards = in_forwards(documents, sizes, max(from_all_ranks(len(sizes))))
        batches = [collate_rows([some]) if some else empty_batch() for some in forwards]
        counted, scores = self._check(batches), [torch.zeros(0, dtype=torch.float64)]
        for batch in batches:
            inputs = {name: values.to(self._device) for name, values in classifier_inputs(batch).items()}
            scores.append(self._model(inputs).logits[:, 0].to("cpu", torch.float64))
        del counted  # held until here, so that the forwards need not parse their batches again
        with raise_on_all_ranks(RewardError):
            if not torch.cat(scores).isfinite().all():
                raise RewardError("A reward model gave a score that is not finite. Check its weights and their dtype.")
        return torch.cat(scores)

    def _check(self, batches: list[dict[str, Tensor]]) -> list[CountedBatch]:
        """On all ranks at once. A classifier's forward would raise only within one SP group."""
        inner = transformers_model(self._model.model)
        patch = patch_of(inner)
        try:
            with BatchSync(patch.mesh, all_replicas=True) as sync:
                return [count_batch(inner, classifier_inputs(one), sync) for one in batches]
        except BatchError as error:
            raise RewardError(f"A reward model cannot read a prompt with its response. {error}") from None


def check_one_score(model: nn.Module) -> None:
    inner = transformers_model(model)
    if not is_classifier(inner) or inner.config.num_labels != 1:
        raise ValueError(
            f"This {type(inner).__name__} does not give one score for a sequence, as a reward model must. Load it with "
            "AutoModelForSequenceClassification and num_labels=1."
        )


def classifier_inputs(batch: dict[str, Any]) -> dict[str, Any]:
    return {name: values for name, values in batch.items() if name not in ("labels", ROUTER_FLAG)}
