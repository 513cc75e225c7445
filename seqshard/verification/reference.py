"""The reference: the stock model in one process, on each document alone. It uses nothing of `parallelize`."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqshard.verification.cases import right_padded
from seqshard.verification.documents import NO_LABEL, PER_TOKEN, Inputs


class Step(NamedTuple):
    loss: float
    gradients: dict[str, Tensor]


def stock_step(model: Any, documents: list[Inputs], with_aux_loss: bool) -> Step:
    """The stock model's own loss, so that any term that it adds is in it."""
    model.zero_grad()
    counts = [int((document["labels"][0, 1:] != NO_LABEL).sum()) for document in documents]
    longest, total = max(document["input_ids"].shape[1] for document in documents), 0.0
    options = {"use_cache": False} | ({"output_router_logits": False} if with_aux_loss else {})
    for document, count in zip(documents, counts, strict=True):
        if count:
            inputs = _lengthened(document, longest) if _follows_length(model) else document
            if model.config.model_type == "molmo2":  # it does not train without them
                inputs = {"mm_token_type_ids": torch.zeros_like(inputs["input_ids"])} | inputs
            if inputs.keys() - PER_TOKEN:  # without it, Qwen-Omni gives media the positions of text
                inputs = inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
            share = model(**inputs, **options).loss * (count / sum(counts))
            share.backward()
            total += share.item()
    if with_aux_loss:
        total += _add_aux_loss(model, documents)
    return Step(total, gradients_of(model))


def gradients_of(model: nn.Module) -> dict[str, Tensor]:
    return {name: weight.grad.contiguous() for name, weight in model.named_parameters() if weight.grad is not None}


def _add_aux_loss(model: nn.Module, documents: list[Inputs]) -> float:
    """The load-balancing loss covers all documents together, so they share a batch, each in a row of its own."""
    output = model(**right_padded(documents), use_cache=False, output_router_logits=True)
    aux_loss = getattr(output, "aux_loss", None)
    if not isinstance(aux_loss, Tensor) or not aux_loss.requires_grad:
        return 0.0
    (coefficient,) = torch.autograd.grad(output.loss, aux_loss, retain_graph=True, materialize_grads=True)
    (share := coefficient * aux_loss).backward()
    return share.item()


def _follows_length(model: nn.Module) -> bool:
    kinds = (str(getattr(module, "rope_type", "")) for module in model.modules())
    return any("dynamic" in kind or "longrope" in kind for kind in kinds)


def _lengthened(document: Inputs, length: int) -> Inputs:
    """Such frequencies follow the batch's longest document. Tokens without labels at the end change nothing else."""
    extra = (0, length - document["input_ids"].shape[1])
    fills = dict.fromkeys(PER_TOKEN, 0) | {"labels": NO_LABEL}
    return {name: F.pad(one, extra, value=fills[name]) if name in fills else one for name, one in document.items()}
