"""Whether a layer's experts run as one grouped GEMM on a GPU. transformers and torch fall back to a loop in silence."""

import torch
from packaging.version import Version
from torch import nn

from seqshard.notices import say_once

_GROUPED_GENERATIONS = (9, 10)  # Hopper, and Blackwell for data centres
_CUDA_WITH_GROUPED_FP16 = Version("13.3")


@torch.compiler.disable
def announce_expert_loop(layer: nn.Module, device: torch.device) -> None:
    """Within the layer's call, where FSDP2's weights have the dtype that they compute in."""
    if obstacle := _obstacle(layer, device):
        say_once(f"The experts run one after another, with a host sync, and not as one grouped GEMM: {obstacle}")


def _obstacle(layer: nn.Module, device: torch.device) -> str | None:
    # transformers' `use_experts_implementation` gives a module this attribute.
    experts = next((module for module in layer.modules() if hasattr(module, "is_transposed")), None)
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
