"""LoRA on both the embeddings and the head, with PEFT's `ensure_weight_tying`.

PEFT makes the head's matrices parameters of their own, in the storage of the embeddings'. A move to another device or
dtype undoes that. They would then train apart, and the saved adapter, which is tied again as it loads, would give
other logits.
"""

from typing import Any

import torch
from torch import nn

from seqshard.errors import UnsupportedModelError
from seqshard.notices import say_once


def tied_adapters(model: Any) -> list[str]:
    configs = getattr(model, "peft_config", {})
    return [name for name, config in configs.items() if getattr(config, "target_modules_to_tie", None)]


def check_unsharded(model: Any) -> None:
    """For a model whose weights are about to be sharded."""
    if names := tied_adapters(model):
        raise _refusal(names[0])


def tie_again(model: Any) -> None:
    for name in tied_adapters(model) if torch.is_grad_enabled() else ():
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        halves = name in getattr(head, "lora_A", ()), name in getattr(embeddings, "lora_embedding_A", ())
        if not any(halves):  # it has been merged and unloaded, or this stage has neither end
            continue
        if not all(halves):
            raise _refusal(name)
        _tie(name, head.lora_A[name].weight, embeddings.lora_embedding_B[name])
        _tie(name, head.lora_B[name].weight, embeddings.lora_embedding_A[name])


def _tie(name: str, weight: nn.Parameter, source: nn.Parameter) -> None:
    view = source.detach().t()
    if not weight.requires_grad or (type(weight) is nn.Parameter and weight.is_set_to(view)):
        return
    # ZeRO lays each weight out anew, in a buffer of its own.
    is_as_made = weight.ndim == 2 and weight.stride() == view.stride() and weight.device == view.device
    if type(weight) is not nn.Parameter or not is_as_made:
        raise _refusal(name)
    if torch.equal(weight, view):
        weight.data = view
    else:
        say_once(f"The head's and the embeddings' LoRA {name!r} have been trained apart already, and so stay untied.")


def _refusal(name: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"ensure_weight_tying puts the head's and the embeddings' LoRA {name!r} in one storage, which FSDP2, ZeRO and "
        "pp > 1 cannot keep. Train with DDP, or tie the two by modules_to_save or trainable_token_indices."
    )
