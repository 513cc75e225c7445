"""Sort a forward's arguments into tokens, document markers and what is asked for. None is ignored."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from inspect import Parameter, Signature, signature
from typing import Any

import torch
from torch import Tensor, nn

from seqshard.errors import BatchError
from seqshard.loss.labels import IGNORE_INDEX

MARKERS = ("attention_mask", "position_ids", "cu_seq_lens_q", "seq_idx", "cu_seqlens")
PER_TOKEN_INPUTS = ("input_ids", "inputs_embeds", "token_type_ids")
LABELS = ("labels", "shift_labels")
ROUTED_EXPERTS = "routed_experts"
CACHES = ("cache", "past_key_values")
# Collators made for flash-attn, and verl, add these. They repeat what cu_seq_lens_q or cu_seqlens says.
_COPIES = {"cu_seq_lens_k": "cu_seq_lens_q", "cu_seqlens_cpu": "cu_seqlens"}
_ECHOES = (*_COPIES, "max_length_q", "max_length_k")

DECODER_ARGUMENTS = frozenset(
    (*MARKERS, *PER_TOKEN_INPUTS, *_ECHOES, "output_hidden_states", "return_dict", "use_cache")
)
_OUTPUT_FLAGS = ("output_log_probs", "output_entropy", "output_predictions", "output_values")
_LOSS_ARGUMENTS = ("objective", "temperature", "num_items_in_batch", "accumulation_steps")
MODEL_ARGUMENTS = DECODER_ARGUMENTS | {*LABELS, *_OUTPUT_FLAGS, *_LOSS_ARGUMENTS, "logits_to_keep"}

_HARMLESS_VALUES = {
    "ignore_index": IGNORE_INDEX,
    "is_causal": True,
    "output_attentions": False,
    "output_router_logits": False,
}


@dataclass(frozen=True)
class Request:
    """The outputs that a forward asks for."""

    loss: bool
    log_probs: bool
    entropy: bool
    predictions: bool
    values: bool

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "Request":
        return cls(
            loss=any(name in arguments for name in (*LABELS, "objective")),
            log_probs=bool(arguments.get("output_log_probs")),
            entropy=bool(arguments.get("output_entropy")),
            predictions=bool(arguments.get("output_predictions")),
            values=bool(arguments.get("output_values")),
        )

    @property
    def per_token(self) -> bool:
        return self.log_probs or self.entropy

    @property
    def fused(self) -> bool:
        return self.loss or self.per_token or self.predictions


def named_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments by the stock forward's names for them, less those that are None."""
    positional = _signature(type(module).forward).bind_partial(module, *args).arguments
    return without_none(dict(**dict(list(positional.items())[1:]), **kwargs))


def without_none(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def as_asked(output: Any, module: Any, arguments: dict[str, Any]) -> Any:
    """`output`, or its tuple if `return_dict` is off."""
    return output if arguments.get("return_dict", module.config.return_dict) else output.to_tuple()


def takes(module: nn.Module, name: str) -> bool:
    """Whether the stock forward names this argument. It swallows any other in its **kwargs."""
    parameter = _signature(type(module).forward).parameters.get(name)
    return parameter is not None and parameter.kind is not Parameter.VAR_KEYWORD


@cache
def _signature(forward: Callable[..., Any]) -> Signature:
    return signature(forward)


def check_arguments(arguments: dict[str, Any], known: frozenset[str]) -> None:
    for name, value in arguments.items():
        if name in known or (isinstance(value, int) and _HARMLESS_VALUES.get(name) == value):
            continue
        if name in CACHES:
            raise BatchError(
                f"{name} cannot be used with labels, per-token outputs, packed rows or training, because no rank "
                "holds the full sequence's keys. Leave it out, or decode under torch.no_grad() or with generate()."
            )
        raise BatchError(
            f"A parallelized model cannot honour the argument {name}. Leave it out; docs/api.md lists the "
            "arguments that it takes."
        )

    request = Request.of(arguments)
    if "objective" in arguments and not any(name in arguments for name in LABELS):
        raise BatchError("An objective covers the targets of labels. Pass labels, with -100 outside the responses.")
    if request.values and not request.fused:
        raise BatchError("output_values does not go with logits. Pass an objective, or output_log_probs=True.")
    kept = arguments.get("logits_to_keep", 0)
    if request.fused and (isinstance(kept, Tensor) or kept != 0):
        raise BatchError(
            "logits_to_keep has no effect when a loss or per-token output is asked for, as no logits are built. "
            "Leave it out, and set the labels that should not count to -100."
        )
    if not request.fused and torch.as_tensor(arguments.get("temperature", 1)).ne(1).any():
        raise BatchError("temperature does not apply to logits. Pass output_log_probs=True, or leave it out.")
    if not request.loss and "accumulation_steps" in arguments:
        raise BatchError("accumulation_steps scales only a loss. Pass labels, or leave it out.")


def check_copies(arguments: dict[str, Any]) -> None:
    for copy, original in _COPIES.items():
        if copy in arguments and not _equal(arguments[copy], arguments.get(original, ())):
            raise BatchError(f"{copy} differs from {original}. Pass the same offsets as both.")


def _equal(first: Any, second: Any) -> bool:
    return torch.as_tensor(first).tolist() == torch.as_tensor(second).tolist()
