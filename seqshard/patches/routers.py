"""A mixture of experts in a forward: record its routers' choices, and add the load-balancing loss."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from packaging.version import Version
from torch import Tensor, nn
from transformers import PreTrainedModel

from seqshard.errors import BatchError, UnsupportedModelError
from seqshard.loss.router_aux import RouterStats
from seqshard.notices import say_once
from seqshard.parallel.layout import Layout
from seqshard.parallel.sync import BatchSync
from seqshard.patches.device_map import CHECKPOINT
from seqshard.patches.families.base import Family
from seqshard.patches.state import patch_of, shadowed
from seqshard.patches.structure import layers_of

ROUTER_STATS_ARGUMENT = "seqshard_router_stats"
CHOICES_ARGUMENT = "seqshard_choices"
"""A layer's keyword for the `Choices` that record or replay its routing."""
ROUTER_FLAG = "output_router_logits"
_GROUPED_GENERATIONS = (9, 10)  # Hopper, and Blackwell for data centres
_CUDA_WITH_GROUPED_FP16 = Version("13.3")


class _RouterCall(NamedTuple):
    logits: Tensor
    chosen: Tensor
    had_gradients: bool


def routed_layers(decoder: nn.Module, family: Family) -> list[nn.Module]:
    """The decoder layers that hold a router. They are the last modules on the way to it that get keyword arguments."""
    layers = [layer for layer in layers_of(decoder) if any(map(family.is_router, layer.modules()))]
    watched = {module for layer in layers for module in layer.modules()}
    for name, module in decoder.named_modules():
        if family.is_router(module) and module not in watched:
            raise UnsupportedModelError(
                f"{name} ({type(module).__name__}) is a router outside any GradientCheckpointingLayer, where "
                "seqshard cannot count its choices. Derive the decoder layer from that class."
            )
    return layers


def layer_forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The stock layer, with its router's results handed to the forward's `RouterStats`."""
    if (device := patch_of(layer).mesh.device).type == "cuda":
        _announce_expert_loop(layer, device)
    router_stats: RouterStats | None = kwargs.pop(ROUTER_STATS_ARGUMENT, None)
    choices = kwargs.pop(CHOICES_ARGUMENT, None)
    stock = partial(type(layer).forward, layer, **kwargs)
    if choices is not None:
        stock = partial(choices.run, layer, stock)
    if router_stats is None:
        return stock(*args)

    # The choices must be recorded within what is checkpointed. Older transformers checkpoints all of this call, newer
    # a function within it.
    checkpoint, recorded = getattr(layer, CHECKPOINT, None), []
    # Looked up on each call, because PEFT may have put a copy of the router beside it.
    routers = list(filter(patch_of(layer).family.is_router, layer.modules()))

    def checkpoint_with_router_stats(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
        assert checkpoint is not None
        recorded.append(True)
        return checkpoint(partial(_run_and_record, layer, routers, router_stats, function), *inputs)

    with shadowed(layer, CHECKPOINT, checkpoint_with_router_stats), _router_calls(layer, routers) as calls:
        output = stock(*args)
    return output if recorded else _record(layer, router_stats, output, calls)


def _run_and_record(
    layer: nn.Module, routers: list[nn.Module], router_stats: RouterStats, function: Callable[..., Tensor], *inputs: Any
) -> Tensor:
    with _router_calls(layer, routers) as calls:
        output = function(*inputs)
    return _record(layer, router_stats, output, calls)


@contextmanager
def _router_calls(layer: nn.Module, routers: list[nn.Module]) -> Iterator[list[_RouterCall]]:
    calls: list[_RouterCall] = []

    def note(router: nn.Module, inputs: Any, result: Any) -> None:
        result = patch_of(layer).family.routing(layer, result)
        if not isinstance(result, tuple) or len(result) < 3 or result[2].is_floating_point():
            raise UnsupportedModelError(
                f"{type(router).__name__} does not return its logits, the chosen experts' weights and those experts, "
                "so seqshard cannot count its choices. Upgrade transformers, or train it without seqshard."
            )
        calls.append(_RouterCall(result[0], result[2], torch.is_grad_enabled()))

    with ExitStack() as stack:
        for router in routers:
            stack.enter_context(router.register_forward_hook(note))
        yield calls


def _record(layer: nn.Module, router_stats: RouterStats, output: Any, calls: list[_RouterCall]) -> Any:
    if len(calls) != 1:
        raise UnsupportedModelError(
            f"{type(layer).__name__} called its router {len(calls)} times, not once, so seqshard cannot count its "
            "choices. Load the model without kernels or quantisation that replace the entire block of experts."
        )
    (call,) = calls
    if router_stats.with_aux_loss and torch.is_grad_enabled() and not call.had_gradients:
        raise UnsupportedModelError(
            f"The router of a {type(layer).__name__} ran without gradients, so the load-balancing loss would not "
            "train it. Checkpoint entire layers, or set use_reentrant=False."
        )
    if isinstance(output, tuple):  # the state, and something for the next layer
        return router_stats.record(layer, output[0], call.logits, call.chosen), *output[1:]
    return router_stats.record(layer, output, call.logits, call.chosen)


def start_router_stats(
    sync: BatchSync,
    *,
    with_load: bool,
    keeps_logits: bool = False,
    with_aux_loss: bool = True,
    loads: dict[nn.Module, Tensor] | None = None,
) -> RouterStats | None:
    """For a forward whose ranks have met in `sync`, unless nothing is wanted of its routers."""
    with_aux_loss = with_aux_loss and sync.with_aux_loss
    if not with_load and not with_aux_loss and loads is None:
        return None
    return RouterStats(sync, keeps_logits=keeps_logits and with_aux_loss, with_aux_loss=with_aux_loss, loads=loads)


def gather_router_logits(local: list[Tensor], layout: Layout) -> tuple[Tensor, ...]:
    """For each layer, [local tokens, experts] -> [batch × length, experts], as the stock model gives them."""
    return layout.gather(torch.stack([logits.to(local[-1].device) for logits in local], 1)).flatten(0, 1).unbind(1)


def wants_aux_loss(module: Any, arguments: dict[str, Any]) -> bool:
    """The argument, or else the config's setting, as in the stock model."""
    if not patch_of(module).has_routers:
        return False
    default = getattr(module.config.get_text_config(), ROUTER_FLAG, False) or getattr(module.config, ROUTER_FLAG, False)
    return bool(arguments.get(ROUTER_FLAG, default))


def accumulation_steps(arguments: dict[str, Any], *, loss_is_sum: bool = False) -> int | None:
    steps = arguments.get("accumulation_steps")
    if steps is None:
        return None
    if isinstance(steps, bool) or not isinstance(steps, int) or steps < 1:
        raise BatchError(f"accumulation_steps must be a whole number of at least 1, not {steps!r}.")
    if "num_items_in_batch" not in arguments and not loss_is_sum:
        raise BatchError(
            "accumulation_steps divides only the load-balancing loss, so without num_items_in_batch the two losses "
            "would be out of proportion. Pass both, or neither."
        )
    return steps


def add_aux_loss(loss: Tensor, aux_loss: Tensor | None, model: PreTrainedModel, fraction: float) -> Tensor:
    """`loss` plus the load-balancing loss, if there is one. `fraction` is this forward's weight in its step's mean."""
    if aux_loss is None:
        return loss
    return loss + patch_of(model).family.balance_coefficient(model) * fraction * aux_loss.to(loss.device)


@torch.compiler.disable
def _announce_expert_loop(layer: nn.Module, device: torch.device) -> None:
    """transformers and torch fall back from a grouped GEMM to a loop in silence.

    It looks once, within the layer's first call, where FSDP2's weights have the dtype that they compute in.
    """
    if layer in (seen := patch_of(layer).checked.setdefault("experts", set())):
        return
    seen.add(layer)
    if obstacle := _obstacle(layer, device):
        say_once(f"The experts run one after another, with a host sync, and not as one grouped GEMM: {obstacle}")


def _obstacle(layer: nn.Module, device: torch.device) -> str | None:
    # transformers' `use_experts_implementation` gives a module this attribute.
    experts = next((module for module in layer.modules() if hasattr(module, "is_transposed")), None)
    if experts is None and any(map(patch_of(layer).family.module_forward, layer.modules())):
        return None  # the family has brought a forward for them
    if experts is None:
        return f"transformers has only a Python loop for those of a {type(layer).__name__}."
    implementation = getattr(experts.config, "_experts_implementation", None) or "eager"
    if implementation not in ("eager", "grouped_mm", "auto"):
        return None
    if torch.version.hip or torch.cuda.get_device_capability(device)[0] not in _GROUPED_GENERATIONS:
        return "torch has that kernel only for sm_90 and sm_100 GPUs, such as the H100 and the B200."
    if implementation == "eager":
        return 'the model has experts_implementation="eager". Call model.set_experts_implementation("grouped_mm").'
    dtype = next(experts.parameters()).dtype
    has_fp16 = Version(torch.version.cuda or "0") >= _CUDA_WITH_GROUPED_FP16
    if dtype == torch.bfloat16 or (dtype == torch.float16 and has_fp16):
        return None
    return (
        f"that kernel needs bf16 weights, and autocast leaves these in {dtype}. Load the model in bf16 (in a recipe, "
        "model.dtype: bfloat16), or train in bf16 under FSDP2 or ZeRO."
    )
