"""A model as TRL calls it, on the rows of all replicas. Each replica computes its own, and every rank gets them all."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.utils import ModelOutput

from seqshard.errors import BatchError
from seqshard.loss.logit_summaries import LogitSummaries
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import BatchSync, from_all_ranks
from seqshard.patches.arguments import without_none
from seqshard.patches.batch import CountedBatch, checksum_of, count_batch
from seqshard.patches.head import head_settings
from seqshard.patches.routers import ROUTER_FLAG
from seqshard.patches.state import patch_of, shadowed
from seqshard.patches.structure import is_classifier, transformers_model
from seqshard.trainer.methods.frozen import FrozenModel

_PER_TOKEN = ("input_ids", "attention_mask", "labels")
# TRL's RewardTrainer leaves its margins among the model's arguments.
_NOT_FOR_THE_MODEL = ("fused_lm_head", "use_cache", "margin")
NO_MEDIA = "Use seqshard's own trainers for images (docs/rl.md), or leave the images out."


@dataclass
class TRLOutput(ModelOutput):
    """By the names of TRL's fused head, whose tensors are [batch, length - 1]. A classifier gives only `logits`."""

    logits: Tensor | None = None
    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    aux_loss: Tensor | None = None


@dataclass
class ModelCalls:
    mesh: Mesh
    accelerator: Any
    record: Callable[[dict[str, Any], CountedBatch, int], None]
    """Is given this replica's part of a batch that is trained on, and the tokens of all replicas."""
    has_pairs: bool
    """Whether the chosen rows come first and the rejected ones after. A pair stays together, to share its prompt."""
    temperature: float
    wants_summaries: bool
    wants_squares: bool
    is_reference: bool = False
    """Whether the trained model is standing in for the reference."""

    @contextmanager
    def serving(self, model: nn.Module, frozen: FrozenModel | None = None) -> Iterator[None]:
        """Outside the model's hooks, which so see this replica's rows alone, and within DDP's wrapper."""
        with shadowed(model, "_call_impl", partial(self._call, model, frozen)):
            yield

    def _call(self, model: nn.Module, frozen: FrozenModel | None, /, *args: Any, **kwargs: Any) -> Any:
        if frozen is None:
            return self._forward(model, False, args, kwargs)
        # TRL calls a reward model in inference mode, where FSDP2 cannot gather weights.
        with torch.inference_mode(False), torch.no_grad(), self.accelerator.autocast():
            frozen.place()
            return self._forward(model, True, args, kwargs)

    def _forward(self, model: nn.Module, is_frozen: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inner, forward = transformers_model(model), partial(type(model)._call_impl, model)
        if args or not (kwargs.get("fused_lm_head") or is_classifier(inner)):  # a rollout, or a subclass's own call
            return forward(*args, **kwargs)
        options = {name: value for name, value in without_none(kwargs).items() if name not in _NOT_FOR_THE_MODEL}
        full = {name: options.pop(name) for name in _PER_TOKEN if name in options}
        with_aux_loss = options.pop(ROUTER_FLAG, False)
        self._check(full, options)
        count = len(full["input_ids"])
        rows = self._own_rows(count).to(full["input_ids"].device)
        own = {name: values[rows] for name, values in full.items()}
        with BatchSync(self.mesh, all_replicas=True) as sync:
            counted = count_batch(inner, own, sync)  # held, so that the forward finds its parse
        if torch.is_grad_enabled():
            self.record(own, counted, sync.counts.total)
        if is_classifier(inner):
            return TRLOutput(logits=self._of_all_rows(forward(**own, return_dict=True).logits, rows, count))

        # A forward without gradients in training is KTO's KL term, or GRPO's old log-probs.
        is_logged = not (is_frozen or self.is_reference) and (torch.is_grad_enabled() or not model.training)
        options = {"output_log_probs": True, "output_entropy": is_logged, "temperature": self.temperature}
        options |= {ROUTER_FLAG: with_aux_loss, "return_dict": True}
        summaries = None
        if is_logged and self.wants_summaries:
            transform = head_settings(inner, self.mesh.device, self.temperature).transform
            summaries = LogitSummaries(self.mesh.device, transform, self.wants_squares)
        with patch_of(inner).scoring(summaries) if summaries else nullcontext():
            output = forward(**own, **options)

        def of_all_rows(values: Tensor) -> Tensor:
            return self._of_all_rows(values[:, :-1], rows, count)

        fields = {"log_probs": of_all_rows(output.log_probs), "aux_loss": output.aux_loss}
        if is_logged:
            fields["entropy"] = of_all_rows(output.entropy)
        if summaries:
            means, hits, squares = of_all_rows(summaries.gather()).unbind(2)
            fields |= {"mean_logits": means, "is_top1": hits.bool(), "log_sum_sq_probs": squares}
        return TRLOutput(**fields)

    def _check(self, batch: dict[str, Tensor], others: dict[str, Any]) -> None:
        marks = [part for values in batch.values() for part in (torch.tensor(values.shape), values.cpu())]
        if len(set(from_all_ranks((checksum_of(marks, 0), *others)))) > 1:
            raise BatchError(
                "The ranks have different batches, but with TRL's trainers each reads the samples of all replicas. "
                "Give every rank the same dataset, and seed any randomness in it and in the collator alike."
            )
        if others:
            raise BatchError(
                f"The batch has {', '.join(others)}, but with TRL's trainers seqshard splits only padded rows of text "
                f"over the replicas. Have the collator give input_ids and attention_mask. {NO_MEDIA}"
            )

    def _own_rows(self, count: int) -> Tensor:
        samples = torch.arange(count).view(2 if self.has_pairs and count % 2 == 0 else 1, -1)
        return samples.tensor_split(self.mesh.dp_size, 1)[self.mesh.dp_rank].flatten()

    def _of_all_rows(self, own: Tensor, rows: Tensor, count: int) -> Tensor:
        """[this replica's rows, ...] -> [all rows, ...]."""
        if self.mesh.dp_size == 1:
            return own
        placed = own.new_zeros(count, *own.shape[1:]).index_copy(0, rows, own)
        dist.all_reduce(full := placed.detach().clone(), group=self.mesh.device_mesh.get_group("dp"))
        # Every rank has the full loss, so the replicas' gradients must add up, and DDP will average them.
        return full + self.mesh.dp_size * (placed - placed.detach()) if placed.requires_grad else full
