"""From a forward's arguments to this rank's checked shard."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from seqshard.errors import BatchError
from seqshard.loss.labels import IGNORE_INDEX, compute_rolled_labels
from seqshard.parallel.documents import Documents, find_documents
from seqshard.parallel.layout import Layout
from seqshard.parallel.roll_call import RollCall
from seqshard.patches.arguments import LABELS, MARKERS, PER_TOKEN_INPUTS, Request, takes
from seqshard.patches.state import patch_of


@dataclass(frozen=True, eq=False)
class Shard:
    layout: Layout
    inputs: dict[str, Tensor]
    """The decoder's per-token arguments, each [1, local tokens, ...]."""
    targets: Tensor | None
    """[local tokens], when the fused head is to run."""


def cut_shard(decoder: nn.Module, arguments: dict[str, Any], roll: RollCall) -> Shard:
    """Whatever could fail on this rank alone fails here, within `roll`, which also gets the shard's counts."""
    patch = patch_of(decoder)
    tokens = _tokens(arguments)
    for name in ("token_type_ids", *LABELS):
        if name in arguments:
            _check_ids(name, arguments[name], tokens)
    documents = find_documents((len(tokens), tokens.shape[1]), *(arguments.get(name) for name in MARKERS))
    _check_positions(documents, patch.position_limit)
    layout = Layout.cut(documents, patch.mesh, tokens.device)

    whole = {name: arguments[name] for name in PER_TOKEN_INPUTS if name in arguments}
    if "token_type_ids" in whole and not takes(decoder, "token_type_ids") and whole.pop("token_type_ids").any():
        raise BatchError(f"{type(decoder).__name__} has no token types. Leave token_type_ids out.")
    inputs = patch.family.shard_inputs(whole, layout)
    for name in ("input_ids", "token_type_ids"):
        if name in inputs:
            inputs[name] = inputs[name].long()
            _check_vocabulary(name, inputs[name], decoder)

    targets = None
    if Request.of(arguments).fused:
        targets = compute_rolled_labels(
            arguments.get("input_ids"),
            arguments.get("labels"),
            patch.loss_backend,
            layout=layout,
            shift_labels=arguments.get("shift_labels"),
        )
        counted = targets[targets != IGNORE_INDEX]
        _check_vocabulary("labels", counted, decoder)
        roll.targets += len(counted)
    roll.tokens += layout.real_counts[patch.mesh.sp_rank]
    roll.checksum = _checksum(documents, arguments, roll.checksum)
    return Shard(layout, inputs, targets)


def has_packed_rows(arguments: dict[str, Any]) -> bool:
    """For a call that wants a cache, whose mask may also cover the cached tokens, or be ready-made."""
    rows, length = _tokens(arguments).shape[:2]
    markers = {name: arguments.get(name) for name in MARKERS}
    if (mask := markers["attention_mask"]) is not None:
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            return False
        markers["attention_mask"] = mask[:, mask.shape[1] - length :]
    return find_documents((rows, length), **markers).packed


def _tokens(arguments: dict[str, Any]) -> Tensor:
    if ("input_ids" in arguments) == ("inputs_embeds" in arguments):
        raise BatchError("Pass exactly one of input_ids and inputs_embeds.")
    name, axes = ("input_ids", 2) if "input_ids" in arguments else ("inputs_embeds", 3)
    tokens = arguments[name]
    if not isinstance(tokens, Tensor) or tokens.ndim != axes:
        raise BatchError(f"{name} must be a tensor of {axes} axes, the first two being batch and length.")
    if name == "input_ids":
        _check_ids(name, tokens, tokens)
    return tokens


def _check_ids(name: str, ids: Any, tokens: Tensor) -> None:
    if not isinstance(ids, Tensor) or ids.shape != tokens.shape[:2]:
        found = f"has shape {list(ids.shape)}" if isinstance(ids, Tensor) else "is not a tensor"
        raise BatchError(f"{name} {found}, but the batch is {list(tokens.shape[:2])}. Pass one for each token.")
    # `torch.tensor([[]])` is a float tensor, and a fine empty batch.
    if ids.is_floating_point() and ids.numel():
        raise BatchError(f"{name} is {ids.dtype}. Pass token ids as integers.")


def _check_vocabulary(name: str, ids: Tensor, decoder: Any) -> None:
    size = decoder.config.vocab_size
    outside = ids[(ids < 0) | (ids >= size)]
    if len(outside):
        raise BatchError(
            f"{name} holds {int(outside[0])}, which is outside the model's vocabulary of {size}. Check that the "
            "tokenizer is the model's, or call resize_token_embeddings."
        )


def _check_positions(documents: Documents, limit: int | None) -> None:
    if limit is not None and (documents.positions >= limit).any():
        raise BatchError(
            f"A document reaches position {int(documents.positions.max())}, but the model has learned only "
            f"{limit} positions. Shorten the document."
        )


def _checksum(documents: Documents, arguments: dict[str, Any], checksum: int) -> int:
    ids = [arguments[name].cpu().flatten()[documents.slots] for name in ("input_ids", *LABELS) if name in arguments]
    for values in (
        torch.tensor(documents.shape),
        documents.slots,
        documents.starts,
        documents.positions,
        *ids,
    ):
        checksum = zlib.crc32(values.numpy().data, checksum)
    return checksum
