"""The methods of a parallelized model, which choose between the fused, the whole and the stock forward."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from seqshard.patches.arguments import (
    CACHES,
    DECODER_ARGUMENTS,
    MODEL_ARGUMENTS,
    Request,
    as_asked,
    named_arguments,
    takes,
)
from seqshard.patches.attention import LAYOUT_ARGUMENT, AttentionConfig
from seqshard.patches.batch import has_packed_rows
from seqshard.patches.fused_forward import fused_forward
from seqshard.patches.memory import WORK_ARGUMENT
from seqshard.patches.placement import select_devices
from seqshard.patches.positions import whole_batch_frequencies
from seqshard.patches.sharded_call import whole_output
from seqshard.patches.stage_pass import call_through_stages
from seqshard.patches.state import PATCH_ATTRIBUTE, is_patched, patch_of
from seqshard.patches.stock_head import stock_head_output
from seqshard.patches.tower import SHARE_ARGUMENT, embed_with_features
from seqshard.patches.vision import VisionFamily


def model_forward(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    patch = patch_of(model)
    if WORK_ARGUMENT in kwargs:
        with patch.turn:
            return kwargs[WORK_ARGUMENT]()
    if patch.runs_stock or _is_decoding(model, arguments := named_arguments(model, args, kwargs)):
        return _stock_call(model, "forward", *args, **kwargs)
    if patch.is_between_passes:
        return call_through_stages(model, model_forward, arguments)
    with patch.turn:
        output = fused_forward(model, arguments) if Request.of(arguments).fused else _with_logits(model, arguments)
    return as_asked(output, model, arguments)


def _with_logits(model: PreTrainedModel, arguments: dict[str, Any]) -> Any:
    backbone = patch_of(model).family.backbone(model)
    whole, balance_loss = whole_output(model, backbone, backbone, arguments, MODEL_ARGUMENTS)
    options = {name: arguments[name] for name in ("logits_to_keep",) if name in arguments}
    output = stock_head_output(model, whole.last_hidden_state, hidden_states=whole.hidden_states, **options)
    if balance_loss is not None:
        output = _with_fields(output, aux_loss=balance_loss, router_logits=whole.get("router_logits"))
    return output


def inner_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The backbone's and the decoder's. Some trainers call those directly, which is sharded and given back whole."""
    if LAYOUT_ARGUMENT in kwargs:
        return _shard_forward(module, **kwargs)
    if patch_of(module).runs_stock or _is_decoding(module, arguments := named_arguments(module, args, kwargs)):
        return _stock_call(module, "forward", *args, **kwargs)
    with patch_of(module).turn:
        whole, _ = whole_output(module, module, partial(_shard_forward, module), arguments, DECODER_ARGUMENTS)
    return as_asked(whole, module, arguments)


def _shard_forward(module: nn.Module, /, **inputs: Any) -> Any:
    family = patch_of(module).family
    if isinstance(family, VisionFamily) and takes(module, "pixel_values"):
        # A rollout's decoding steps and the later stages have no share: they pass the tower by on every rank.
        if (share := inputs.pop(SHARE_ARGUMENT, None)) is not None:
            inputs = embed_with_features(module, family, share, inputs)
        return family.decoder(module)(**inputs)
    with whole_batch_frequencies(module, inputs[LAYOUT_ARGUMENT].documents.largest_position):
        return type(module).forward(module, **inputs)


def generate(model: PreTrainedModel, /, *args: Any, **kwargs: Any) -> Any:
    return _stock_call(model, "generate", *args, **kwargs)


def _stock_call(module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    if not patch_of(module).runs_stock:
        _adopt_copies(module)
        select_devices(module)
    with patch_of(module).as_stock():
        return getattr(type(module), method)(module, *args, **kwargs)


def _adopt_copies(root: nn.Module) -> None:
    """PEFT's `modules_to_save` copies a layer with its patch, and that copy would not know of a stock call."""
    for module in root.modules():
        if is_patched(module):
            vars(module)[PATCH_ATTRIBUTE] = patch_of(root)
        if isinstance(config := vars(module).get("config"), AttentionConfig):
            config.patch = patch_of(root)


def _is_decoding(module: nn.Module, arguments: dict[str, Any]) -> bool:
    """A hand-written decoding loop needs a whole cache, so each rank runs it as the stock model."""
    wants_cache = arguments.get("use_cache") or any(name in arguments for name in CACHES)
    trains = module.training and torch.is_grad_enabled()
    if not wants_cache or trains or Request.of(arguments).fused:
        return False
    return not has_packed_rows(module, arguments)


def _with_fields(output: Any, **values: Any) -> Any:
    """A stock output class may lack some of these, and then the stock model does not give them either."""
    return replace(output, **{name: value for name, value in values.items() if hasattr(output, name)})
