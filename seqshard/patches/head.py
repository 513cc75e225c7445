"""Run the fused head in place of a model's own, whatever wraps or shards that one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from seqshard.errors import BatchError, UnsupportedModelError
from seqshard.loss.backends.base import LogitTransform
from seqshard.loss.backends.select import select_backend
from seqshard.loss.chunks import Projection, Term
from seqshard.loss.fused import HeadSettings, token_statistics
from seqshard.parallel.devices import on_device
from seqshard.parallel.precision import accumulator_dtype
from seqshard.patches.checks.modules import head_features
from seqshard.patches.device_map import to_module
from seqshard.patches.routers import ROUTER_FLAG
from seqshard.patches.state import patch_of, shadowed

Compute = Callable[[Projection], Tensor]


def head_settings(
    model: PreTrainedModel, device: torch.device, temperature: float = 1.0, with_entropy: bool = False
) -> HeadSettings:
    patch = patch_of(model)
    transform = LogitTransform(patch.family.logit_scale(model), patch.family.logit_softcap(model), temperature)
    return HeadSettings(select_backend(patch.loss_backend, device), transform, with_entropy)


def value_head_of(model: PreTrainedModel) -> nn.Module:
    if not isinstance(head := getattr(model, "value_head", None), nn.Module):
        raise BatchError(
            f"output_values needs a value head, but this {type(model).__name__} has none. "
            "Set model.value_head = nn.Linear(hidden_size, 1) before the model is wrapped."
        )
    return head


def local_values(value_head: nn.Module, hidden: Tensor) -> Tensor:
    """[local tokens], in at least fp32."""
    # A trained head may be kept wider than a frozen model. FSDP2's shards do not show the dtype that it computes in.
    if not isinstance(value_head, FSDPModule):
        weight = [*value_head.parameters()][-1]
        # No device_map names this head, so no hook brings it its input. ZeRO-3's weights are empty between calls.
        hidden = hidden.to(weight.device if weight.numel() else hidden.device, weight.dtype)
    with on_device(hidden.device):
        values = value_head(hidden).squeeze(1)
    return values.to(accumulator_dtype(values.dtype))


def run_in_head(head: nn.Module, hidden: Tensor, compute: Compute) -> Tensor:
    """Call `head`, but with `compute` of its weights as its forward.

    FSDP2 and ZeRO-3 make a weight whole only during its module's call, and hang their backward hooks on
    what that call returns.
    """
    computed = []

    def forward(hidden: Tensor) -> Tensor:
        computed.append(_project(head, compute, hidden))
        return computed[-1]

    with shadowed(head, "forward", forward), on_device(hidden.device):
        returned = head(hidden)
    # FSDP2's `output_dtype` is meant for logits, and would round a loss. Its hooks are on what it was given.
    is_rounded = isinstance(head, FSDPModule) and returned.dtype != computed[-1].dtype
    return computed[-1] if is_rounded else returned


def _project(head: Any, compute: Compute, hidden: Tensor) -> Tensor:
    # By name, so that peft is not imported.
    kind = {f"{cls.__module__}.{cls.__name__}" for cls in type(head).__mro__}
    if "peft.utils.other.ModulesToSaveWrapper" in kind:
        active = [] if head.disable_adapters else head.active_adapters
        saved = [head.modules_to_save[name] for name in active if name in head.modules_to_save]
        return run_in_head(saved[0] if saved else head.original_module, hidden, compute)
    if "peft.tuners.lora.layer.Linear" in kind:
        return _run_in_all(_lora_parts(head, hidden), compute)
    if "peft.utils.other.TrainableTokensWrapper" in kind:
        return run_in_head(head.token_adapter, hidden, compute)
    if "peft.tuners.trainable_tokens.layer.TrainableTokensLayer" in kind:
        return _with_trained_tokens(head, compute, hidden)
    return compute(Projection([Term(hidden, _plain_weight(head))], head.bias))


def _plain_weight(head: Any) -> Tensor:
    if type(head).forward is not nn.Linear.forward or not _is_plain(head.weight):
        raise UnsupportedModelError(
            f"The head ({type(head).__name__}) is not a linear layer with a whole floating-point weight, so the "
            "fused head cannot use it. Leave the head out of quantisation and tensor parallelism, and train it "
            "whole, by modules_to_save, by trainable_token_indices or by plain LoRA."
        )
    return head.weight


def _is_plain(weight: Tensor) -> bool:
    # Quantised weights and DTensors take over their own operations.
    return weight.is_floating_point() and weight.element_size() > 1 and type(weight) in (Tensor, nn.Parameter)


def _with_trained_tokens(head: Any, compute: Compute, hidden: Tensor) -> Tensor:
    """The base layer's weight, with the rows that PEFT trains in the place of its own."""
    if head.disable_adapters and head.merged:
        head.unmerge()
    if head.disable_adapters or head.merged:
        return run_in_head(head.base_layer, hidden, compute)
    _plain_weight(head.base_layer)
    return compute(Projection([Term(hidden, head.get_merged_weights(head.active_adapters))], head.base_layer.bias))


def _lora_parts(head: Any, hidden: Tensor) -> list[tuple[nn.Module, Tensor]]:
    """The linear layers whose outputs add up to the logits, each with its input."""
    if head.disable_adapters and head.merged:
        head.unmerge()
    parts = [(head.base_layer, hidden)]
    for name in [] if head.disable_adapters or head.merged else head.active_adapters:
        if name not in head.lora_A:
            continue
        down, up = head.lora_A[name], head.lora_B[name]
        if name in head.lora_variant or up.bias is not None:
            raise UnsupportedModelError(
                f"The head's adapter {name!r} is not plain LoRA, so the fused head cannot use it. "
                "Leave the head out of target_modules, or turn off DoRA, other variants and lora_bias."
            )
        parts.append((up, down(head.lora_dropout[name](hidden.to(down.weight.dtype))) * head.scaling[name]))
    return parts


def _run_in_all(parts: list[tuple[nn.Module, Tensor]], compute: Compute) -> Tensor:
    """Nest the parts' calls, so that all their weights are whole at once. Only the first has a bias."""

    def with_the_rest(first: Projection) -> Tensor:
        return _run_in_all(parts[1:], lambda rest: compute(Projection([*first.terms, *rest.terms], first.bias)))

    return run_in_head(*parts[0], with_the_rest if parts[1:] else compute)


# The stock model's own way from hidden states to logits, and the fused head's check against it.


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
