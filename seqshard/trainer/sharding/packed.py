"""Quantised weights under FSDP2 and ZeRO. FSDP2 shards their bytes, and each rank holds the small scales in full."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from seqshard.errors import UnsupportedModelError
from seqshard.parallel.sync import from_first_rank, raise_on_all_ranks
from seqshard.patches.structure import is_packed

# Before it, FSDP2 takes only floats, and packed bits that read as NaN need not survive its copies.
_OLDEST_TORCH = "2.12"


def check_for_fsdp(model: nn.Module, compute_dtype: torch.dtype | None) -> None:
    for name, module in _packed_layers(model).items():
        if torch.__version__ < _OLDEST_TORCH:
            raise UnsupportedModelError(
                f"FSDP2 shards quantised weights from torch {_OLDEST_TORCH} on. Upgrade torch, or train with DDP."
            )
        if type(module).__name__ == "Linear8bitLt":
            raise UnsupportedModelError(
                f"{name} is bitsandbytes' 8-bit layer, which keeps a full copy of its weight that FSDP2 cannot shard. "
                "Load the model in 4 bits, or train it from a recipe with model.quantization: int8."
            )
        if not _is_4bit(module) and getattr(model.get_submodule(name.rpartition(".")[0]), "lora_variant", None):
            raise UnsupportedModelError(
                f"DoRA and other variants of LoRA read the weight of {name}, and would take FSDP2's int8 copy for "
                "its values. Quantise to 4 bits, use plain LoRA, or train with DDP."
            )
        trains_bias = _is_4bit(module) and module.bias is not None and module.bias.requires_grad
        if trains_bias and module.compute_dtype != (dtype := compute_dtype or module.bias.dtype):
            raise UnsupportedModelError(
                f"{name} would swap its trained bias for a copy in {module.compute_dtype}, which FSDP2 never updates. "
                f"Load the model with bnb_4bit_compute_dtype={dtype}, or leave the biases frozen."
            )


def check_for_zero(model: nn.Module, stage: int, compute_dtype: torch.dtype | None) -> None:
    for name, module in _packed_layers(model).items():
        if stage == 3:
            raise UnsupportedModelError(
                f"{name} is quantised, and ZeRO-3 cannot partition packed weights. Shard them with FSDP2."
            )
        if module.weight.is_floating_point() and compute_dtype not in (None, module.weight.dtype):
            raise UnsupportedModelError(
                f"{name} stores its packed bits as {module.weight.dtype}, which DeepSpeed would round to "
                f"{compute_dtype}. Leave bnb_4bit_quant_storage unset, or use FSDP2."
            )


def share_4bit_layers(model: nn.Module, device: torch.device) -> list[str]:
    """Make each 4-bit weight a plain parameter of bytes, as rank 0 has it. Gives their names.

    Only rank 0 keeps values. Mixed precision leaves bytes alone, and a layer's forward joins its gathered weight to
    the `quant_state` that it finds on the module.
    """
    layers = {name: module for name, module in _packed_layers(model).items() if _is_4bit(module)}
    first = from_first_rank({name: module.weight.quant_state is not None for name, module in layers.items()})
    with raise_on_all_ranks(UnsupportedModelError):
        if differing := sorted(first.keys() ^ layers.keys()):
            raise UnsupportedModelError(
                f"{differing[0]} is a 4-bit layer on some ranks only. Give every rank the same quantization_config."
            )
        if not all(first.values()):
            raise UnsupportedModelError(
                "Rank 0's 4-bit layers have not been quantised yet. Load its model with from_pretrained."
            )
    for module in layers.values():
        _share(module, device)
    return [f"{name}.weight" for name in layers]


def _share(module: Any, device: torch.device) -> None:
    from bitsandbytes.functional import QuantState

    packed, description = None, tuple[Any, ...]()
    if dist.get_rank() == 0:
        packed = module.weight.data.reshape(-1).view(torch.uint8).unsqueeze(1)
        state = module.weight.quant_state.as_dict()
        state = {key: value.cpu() if isinstance(value, Tensor) else value for key, value in state.items()}
        description = packed.shape, state, module.compute_dtype, module.compute_type_is_set
    shape, state, module.compute_dtype, module.compute_type_is_set = from_first_rank(description)
    packed = torch.empty(shape, dtype=torch.uint8, device="meta") if packed is None else packed
    module.weight = nn.Parameter(packed, requires_grad=False)
    module.quant_state, module.quant_storage = QuantState.from_dict(state, device), torch.uint8
    # On such a CPU, evaluation would repack the gathered copy, and change the state that the shards still need.
    module.support_avx512bf16_for_cpu = False


def _packed_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if is_packed(module)}


def _is_4bit(module: nn.Module) -> bool:
    return hasattr(module, "quant_storage")
