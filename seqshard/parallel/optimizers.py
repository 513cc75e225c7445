"""Whether an optimizer takes one process's steps on the part of the weights that a rank gives it.

No optimizer says so, and any class may be passed. So a second one, with the same settings, is tried on small weights.
"""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import SGD, AdamW, Optimizer

from seqshard.errors import first_line

OUT_OF_STEP = (
    "This optimizer changes weights outside its step, where the other stages would not follow. "
    "Choose another, such as AdamW, or use pp=1."
)
_STEPS = 20
"""Enough for one that estimates its own rate to have changed it."""
_SHAPE = (192, 128)
"""Large enough for 8-bit optimizers to quantise its state."""


def check_on_shards(optimizer: Optimizer, device: torch.device) -> None:
    """ZeRO flattens a weight and cuts it anywhere, also within a row."""
    if difference := _difference(optimizer, device, lambda weights: [one.flatten()[37:-37] for one in weights]):
        raise ValueError(
            f"{type(optimizer).__name__} {difference} on a shard than on the full weight. With FSDP2 or ZeRO, choose "
            "an optimizer that treats each element alone, such as AdamW. Or use DDP."
        )


def check_on_stages(optimizer: Optimizer, device: torch.device) -> None:
    if hasattr(optimizer, "eval"):  # a schedule-free one keeps other weights for evaluation
        raise ValueError(OUT_OF_STEP)
    if difference := _difference(optimizer, device, lambda weights: weights[1:]):
        raise ValueError(
            f"{type(optimizer).__name__} {difference} on a stage's weights than on all of them. At pp > 1, choose an "
            "optimizer that treats each weight alone, such as AdamW. Or use pp=1."
        )


def fit_deepspeed(optimizer: Optimizer, config: dict[str, Any]) -> None:
    """With offloading, accelerate replaces any optimizer by DeepSpeed's CPU Adam, even SGD."""
    if type(optimizer) is not AdamW or any(group["amsgrad"] or group["maximize"] for group in optimizer.param_groups):
        config["zero_force_ds_cpu_optimizer"] = False


def _difference(optimizer: Optimizer, device: torch.device, part: Callable[[list[Tensor]], list[Tensor]]) -> str | None:
    """`part` takes a rank's share of two weights, or of their gradients."""
    if type(optimizer) in (AdamW, SGD):
        return None
    if type(optimizer).__name__.startswith("DeepSpeedCPU"):
        device = torch.device("cpu")
    generator = torch.Generator().manual_seed(0)
    start, trend, *noise = torch.randn(_STEPS + 2, 2, *_SHAPE, generator=generator, device="cpu").to(device)
    # The first weight's gradients are large and keep no direction, so that a statistic over both tells.
    gradients = [[100 * one[0], trend[1] + one[1] / 4] for one in noise]
    weights = list(start / 1000)
    try:
        on_all = _changes(optimizer, weights, gradients)
        on_part = _changes(optimizer, part(weights), list(map(part, gradients)))
    except Exception as error:  # its constructor and its step are the user's code
        return f"cannot be tried on other weights ({first_line(error)}), and may take other steps"
    pairs = (pair for full, own in zip(on_all, on_part, strict=True) for pair in zip(part(full), own, strict=True))
    return None if all((own - full).norm() <= 1e-4 * full.norm() for full, own in pairs) else "takes other steps"


def _changes(original: Optimizer, weights: list[Tensor], gradients: list[list[Tensor]]) -> list[list[Tensor]]:
    """What an optimizer like `original` adds to `weights`, in each of its groups."""
    groups = []
    for group in original.param_groups:
        settings = deepcopy({key: value for key, value in group.items() if key not in ("params", "param_names")})
        if settings.get("lr") is not None:  # a warm-up starts at 0, and a small step would be lost to rounding
            settings["lr"] = max(settings.get("initial_lr", settings["lr"]), 0.01)
        groups.append(settings | {"params": [nn.Parameter(weight.clone()) for weight in weights]})
    known, (_, *accepted) = vars(original) | original.defaults, inspect.signature(type(original)).parameters
    optimizer: Any = type(original)(groups, **{name: known[name] for name in accepted if name in known})
    for name, value in vars(original).items():  # settings under other names, which bitsandbytes keeps in `args`
        if isinstance(value, bool | int | float | str) or name == "args":
            setattr(optimizer, name, value)
    if hasattr(optimizer, "train"):  # a schedule-free one
        optimizer.train()
    with torch.random.fork_rng(devices=[]):
        for step in gradients:
            for group in groups:
                for weight, gradient in zip(group["params"], step, strict=True):
                    weight.grad = gradient.clone()
            optimizer.step()
    return [[end.detach() - start for end, start in zip(group["params"], weights, strict=True)] for group in groups]
