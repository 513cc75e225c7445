"""The stock model's own way from hidden states to logits, and the fused head's check against it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from seqshard.errors import UnsupportedModelError
from seqshard.loss.fused import token_statistics
from seqshard.parallel.devices import on_device
from seqshard.patches.head import head_settings, run_in_head
from seqshard.patches.inspection import head_features
from seqshard.patches.placement import to_module
from seqshard.patches.routing import ROUTER_FLAG
from seqshard.patches.state import patch_of, shadowed

# Large rows make large logits, and only those show a soft cap.
_PROBE_SCALES = (1.0, 1.0, 16.0, 16.0, 256.0, 256.0)


def stock_head_output(model: PreTrainedModel, hidden: Tensor, **arguments: Any) -> Any:
    """The stock forward's output for these final hidden states, without running the decoder."""
    hidden = to_module(hidden, model.get_output_embeddings())
    if isinstance(kept := arguments.get("logits_to_keep"), Tensor):
        arguments["logits_to_keep"] = kept.to(hidden.device)
    output = _DecoderOutput(last_hidden_state=hidden, hidden_states=arguments.pop("hidden_states", None))
    stand_in = _DecoderStandIn(model.base_model, patch_of(model).family.decoder(model), output)
    if patch_of(model).has_routers:
        arguments[ROUTER_FLAG] = False
    with shadowed(model, model.base_model_prefix, stand_in), on_device(hidden.device):
        return type(model).forward(model, inputs_embeds=hidden, return_dict=True, **arguments)


class _DecoderOutput:
    """Serves for any decoder's output class: the fields that it was not given are None."""

    def __init__(self, **fields: Any) -> None:
        self._fields = fields

    def __getattr__(self, name: str) -> Any:
        return self._fields.get(name)

    def __getitem__(self, index: int) -> Any:
        return list(self._fields.values())[index]


class _DecoderStandIn:
    def __init__(self, base_model: nn.Module, decoder: nn.Module, output: _DecoderOutput) -> None:
        self._base_model, self._decoder, self._output = base_model, decoder, output

    def __call__(self, *args: Any, **kwargs: Any) -> _DecoderOutput:
        return self._output

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._base_model, name)
        return self if attribute is self._decoder else attribute


@torch.no_grad()
def check_head(model: PreTrainedModel, device: torch.device) -> None:
    """Refuse a model that does more between its decoder and its logits than its family says."""
    head = model.get_output_embeddings()
    width, _ = head_features(model)
    dtype = next((weight.dtype for weight in head.parameters() if weight.is_floating_point()), model.dtype)
    generator = torch.Generator().manual_seed(0)
    rows = torch.stack([scale * torch.randn(width, generator=generator, device="cpu") for scale in _PROBE_SCALES])
    rows = rows.to(device, dtype)
    settings = head_settings(model, device)

    # Autocast would cache the weight's cast from here, with no gradient, for the step that follows.
    with _without_dropout(head), torch.autocast(device.type, enabled=False):
        logits = stock_head_output(model, rows[None]).logits[0]
        targets = logits.argmin(1)
        targets[::2] = logits[::2].argmax(1)
        try:
            fused = run_in_head(head, rows, lambda parts: token_statistics(parts, targets, settings)[0])
        except (IndexError, RuntimeError) as error:
            if not head._forward_hooks:
                raise
            raise _unknown_transform(model) from error  # a hook was given log-probs in place of logits
    expected = logits.float().log_softmax(1).gather(1, targets[:, None])[:, 0]
    # 1e-3 leaves room for TF32.
    precision = max(4 * torch.finfo(logits.dtype).eps, 1e-3)
    tolerance = precision * (1 + logits.float().nan_to_num(0, 0, 0).abs().amax(1))
    if fused.shape != expected.shape or ((fused - expected).abs() > tolerance).any():
        raise _unknown_transform(model)


def _unknown_transform(model: PreTrainedModel) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"{type(model).__name__} transforms its logits, in its forward or in a hook on its head, in a way that "
        "the fused head does not know. Remove the hook, or state the transform in the family: docs/families.md."
    )


@contextmanager
def _without_dropout(head: nn.Module) -> Iterator[None]:
    active = [module for module in head.modules() if isinstance(module, nn.Dropout) and module.training]
    for module in active:
        module.eval()
    try:
        yield
    finally:
        for module in active:
            module.train()
