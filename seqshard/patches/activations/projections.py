"""Which attention modules can be called for some of their heads, and which projections can compute only those."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

from torch import Tensor, nn

from seqshard.patches.activations.tiled_mlp import TiledForward, is_sharding_hook
from seqshard.patches.checks.authors import is_declared, is_from
from seqshard.patches.checks.hooks import unwatched
from seqshard.patches.device_map import forward_attribute
from seqshard.patches.state import shadowed

OF_QUERIES, OF_KEYS = ("q_proj", "q_gate_proj", "gate_proj"), ("k_proj", "v_proj")
# transformers' classes whose forward gives its input to those projections and nowhere else, takes the number of heads
# from their outputs, treats each head alike and alone, calls the attention function once, and ends with `o_proj`.
HEAD_WISE = {
    f"{name}Attention"
    for name in (
        *("Afmoe", "Apertus", "Apertus1p5Text", "Arcee", "AriaText", "Cohere", "Cohere2", "Cohere2Moe"),
        *("Cosmos3EdgeText", "Cwm", "Dots1", "Ernie4_5", "Ernie4_5_Moe", "Exaone4", "ExaoneMoe", "Flint"),
        *("Gemma", "Gemma2", "Gemma3", "Glm", "Glm4", "Glm4Moe", "Glm4vMoeText", "Glm4vText", "GlmOcrText", "GptOss"),
        *("Granite", "GraniteDoclingText", "GraniteMoe", "GraniteMoeSWA", "GraniteMoeShared", "GraniteSWA", "HYV3"),
        *("Helium", "HunYuanDenseV1", "HunYuanMoEV1", "HyperCLOVAX", "Jais2", "Kolibri1", "Llama", "Mellum"),
        *("MiMoV2Flash", "MiniCPM5Moe", "Ministral", "Ministral3", "Mistral", "Mixtral", "MuseGlimmerText"),
        *("NanoChat", "Olmo", "PaddleOCR", "Phimoe", "Qwen2", "Qwen2Moe", "Qwen2VL", "Qwen2_5_VL", "Qwen3", "Qwen3Moe"),
        *("Qwen3Next", "Qwen3VLMoeText", "Qwen3VLText", "Qwen3_5", "Qwen3_5Moe", "SeedOss", "SmolLM3", "SolarOpen"),
        *("Starcoder2", "UnlimitedOcrText", "VaultGemma", "Llama4Text", "Molmo2", "Molmo3", "HunYuanVLDenseV1"),
        *("Qwen2_5Omni", "Qwen3OmniMoeThinkerText", "CohereCompass", "DeepseekOcr2Text"),
    )
}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# Their hooks choose adapters, prune weights or quantise, and need no declaration.
_CHANGING_PACKAGES = ("deepspeed", "peft", "torch.ao", "torch.nn", "transformers", "trl")


def is_head_wise(attention: nn.Module) -> bool:
    """By its class. FSDP2's subclass, or a user's, has the stock forward unless it has written another."""
    forward = type(attention).forward
    return forward.__module__.startswith("transformers.") and forward.__qualname__.partition(".")[0] in HEAD_WISE


def projections_of(attention: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in attention.named_children() if name in OF_QUERIES + OF_KEYS}


def norms_of(attention: nn.Module) -> list[nn.Module]:
    return [child for name, child in attention.named_children() if name not in (*OF_QUERIES, *OF_KEYS, "o_proj")]


def head_counts(attention: Any) -> tuple[int, int] | None:
    """Its query heads and KV heads, if as it now is, a call for some of them gives their part of `o_proj`'s input."""
    if attention.training and getattr(attention, "residual_dropout", 0):
        return None
    if not all(map(_is_sliceable, projections_of(attention).values())):
        return None
    for norm in norms_of(attention):
        # Cohere's has a weight for each head, and a user's code may go by a head's index.
        shapes = [getattr(weight, "ds_shape", weight.shape) for weight in norm.parameters()]
        if any(shape != (attention.head_dim,) for shape in shapes) or _is_changed(norm):
            return None
    kv_heads = attention.k_proj.out_features // attention.head_dim
    return kv_heads * attention.num_key_value_groups, kv_heads


def _is_sliceable(projection: nn.Module) -> bool:
    """Whether it is a plain linear layer, with or without plain LoRA."""
    return all(map(_is_plain, _last_layers(projection))) and not _is_changed(projection)


def project(projection: nn.Module, hidden: Tensor, select: Callable[[Tensor, int], Tensor]) -> Tensor:
    """The output features of a sliceable projection that `select(values, axis)` takes."""
    # A hook that only watches is shown all heads. It may be on this rank alone, so it must not change what ranks do.
    is_watched = any(True for _ in _hooks(projection, with_global=False))
    # PEFT takes a merged adapter that is off out of the full weight, in this call.
    unmerges = getattr(projection, "merged", False) and projection.disable_adapters
    if is_watched or unmerges:
        return select(projection(hidden), hidden.ndim - 1).contiguous()
    with ExitStack() as stack:
        for layer in _last_layers(projection):
            for name, weight in list(layer.named_parameters(recurse=False)):
                stack.enter_context(shadowed(layer, name, select(weight, 0)))
        return projection(hidden)


def _last_layers(projection: Any) -> list[nn.Module]:
    """Those whose outputs add up to the projection's. A variant of LoRA, such as DoRA, does more."""
    forward = type(projection).forward
    is_lora = (forward.__module__, forward.__qualname__) == ("peft.tuners.lora.layer", "Linear.forward")
    if is_lora and not projection.lora_variant:
        return [projection.base_layer, *projection.lora_B.values()]
    return [projection]


def _is_plain(layer: nn.Module) -> bool:
    """A parametrized weight is not among its parameters, and a quantised one is of another package's class."""
    weight = layer._parameters.get("weight")
    return type(layer).forward is nn.Linear.forward and type(weight).__module__.startswith(("torch.", "seqshard."))


def _is_changed(root: nn.Module) -> bool:
    """By a forward or a hook that may change its result. A user must have declared such a hook."""
    for module in root.modules():
        forward = vars(module).get(forward_attribute(module))
        if isinstance(forward, TiledForward):
            forward = forward.replaced
        if forward is not None and getattr(forward, "__func__", None) is not type(module).forward:
            return True
    return any(map(_may_change, _hooks(root, with_global=True)))


def _may_change(hook: Any) -> bool:
    hook = unwatched(hook)
    return is_declared(hook) or is_from(hook, _CHANGING_PACKAGES)


def _hooks(root: nn.Module, *, with_global: bool) -> Iterator[Any]:
    tables = [vars(module)[name] for module in root.modules() for name in _HOOKS]
    if with_global:
        tables += [getattr(nn.modules.module, f"_global{name}") for name in _HOOKS]
    return (hook for hook in chain.from_iterable(map(dict.values, tables)) if not is_sharding_hook(hook))
