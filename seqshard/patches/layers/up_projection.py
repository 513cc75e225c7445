"""The matrix by which latent attention (MLA) expands a latent into each head's key and value.

The absorbed form multiplies queries and outputs by it, and never expands a latent, so it must be a linear map.
"""

from typing import Any

import torch
from torch import Tensor, nn

from seqshard.errors import UnsupportedModelError
from seqshard.patches.checks.authors import is_declared

# By name, so that neither peft nor bitsandbytes is imported. Other quantised layers also round their inputs.
_LINEAR_LAYERS = ("Linear", "Linear4bit", "Int8Linear")


def check_up_projection(layer: Any) -> None:
    for module in layer.modules():
        owner = next(cls for cls in type(module).__mro__ if "forward" in vars(cls))
        if isinstance(module, nn.Linear) and owner.__name__ not in _LINEAR_LAYERS:
            raise _refusal(
                f"is a {owner.__name__}, which may round its input",
                "Leave it out of quantisation, or quantise with a recipe's model.quantization.",
            )
    for name, variant in getattr(layer, "lora_variant", {}).items():
        if type(variant).__name__ != "DoraLinearVariant" or _drops(layer.lora_dropout[name]):
            raise _refusal(
                f"has an adapter, {name!r}, that is neither plain LoRA nor DoRA without dropout",
                'Use one of those, or exclude_modules=["kv_b_proj"].',
            )
    if any(up.bias is not None for up in getattr(layer, "lora_B", {}).values()):
        raise _refusal("has an adapter with a bias", 'Turn lora_bias off, or use exclude_modules=["kv_b_proj"].')


def absorb(layer: Any, latent: Tensor) -> tuple[Tensor, Tensor]:
    """[tokens, rank] -> [tokens, width] and a matrix [outputs, width], whose product is `layer(latent)`.

    LoRA's dropout differs by token, so such an adapter's own few channels go beside the latent.
    """
    adapters = _adapters_with_dropout(layer)
    if any(map(is_declared, (hook for module in layer.modules() for hook in _interceptors(module)))):
        raise _refusal("has a hook or a forward of your own", "Remove it.")
    if not adapters:
        return latent, _matrix(layer, latent)
    latents, matrices = [latent], [_matrix(layer.base_layer, latent)]
    for name in adapters:
        down = layer.lora_A[name]
        low_rank = down(layer.lora_dropout[name](latent.to(down.weight.dtype))) * layer.scaling[name]
        latents.append(low_rank.to(latent.dtype))
        matrices.append(_matrix(layer.lora_B[name], low_rank).to(matrices[0].dtype))
    return torch.cat(latents, 1), torch.cat(matrices, 1)


def _adapters_with_dropout(layer: Any) -> list[str]:
    """All the active ones, if any of them drops inputs now."""
    if not hasattr(layer, "lora_dropout") or layer.disable_adapters or layer.merged:
        return []
    dropouts = {name: layer.lora_dropout[name] for name in layer.active_adapters if name in layer.lora_dropout}
    if not any(dropout.training and _drops(dropout) for dropout in dropouts.values()):
        return []
    if dropouts.keys() & layer.lora_variant.keys():
        raise _refusal("has DoRA beside an adapter with dropout", "Set lora_dropout to 0.")
    return list(dropouts)


def _drops(dropout: nn.Module) -> bool:
    """At a rate of 0, PEFT has an `Identity` in its place."""
    return getattr(dropout, "p", 0) > 0


def _matrix(layer: Any, inputs: Tensor) -> Tensor:
    """A call on the identity gathers a sharded weight, dequantises a packed one, and adds the adapters."""
    if type(layer) is nn.Linear and not _interceptors(layer):
        return layer.weight
    return layer(torch.eye(inputs.shape[1], dtype=inputs.dtype, device=inputs.device)).t()


def _interceptors(module: nn.Module) -> list[Any]:
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    hooks += [*module._backward_pre_hooks.values(), *module._backward_hooks.values()]
    return [*hooks, module.forward] if "forward" in vars(module) else hooks


def _refusal(fault: str, remedy: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"self_attn.kv_b_proj {fault}. Sparse latent attention applies that layer's matrix to the queries and the "
        f"outputs, and not to each key, so it must be a linear map. {remedy}"
    )
