"""Whether an optimizer takes one process's steps on the part of the weights that a rank gives it.

No optimizer says so, and any class may be passed. So a second one, with the same settings, is tried on small weights.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
    if difference := _difference(optimizer, device, _shards):
        raise ValueError(
            f"{type(optimizer).__name__} {difference} on a shard than on the full weight. With ZeRO, choose an "
            "optimizer that treats each element alone, such as AdamW. Or use DDP, or FSDP2 in seqshard.Trainer."
        )


def is_elementwise(optimizer: Optimizer, device: torch.device) -> bool:
    return _difference(optimizer, device, _shards) is None


def check_one_at_a_time(optimizer: Optimizer, device: torch.device) -> None:
    if hasattr(optimizer, "eval"):
        difference: str | None = "changes weights outside its step, and so takes other steps"
    else:
        difference = None if _is_per_weight(optimizer) else _difference(optimizer, device, list, one_at_a_time=True)
    if difference:
        raise ValueError(
            f"{type(optimizer).__name__} {difference} on one weight at a time than on all of them, and under FSDP2 no "
            "rank has them all. Choose an optimizer that treats each weight alone, such as AdamW. Or use DDP."
        )


def steps_one_at_a_time(optimizer: Optimizer, device: torch.device) -> bool:
    """Whether it takes the same steps if each call has only some of the weights."""
    try:
        check_one_at_a_time(optimizer, device)
    except ValueError:
        return False
    return True


def check_on_stages(optimizer: Optimizer, device: torch.device) -> None:
    if hasattr(optimizer, "eval"):  # a schedule-free one keeps other weights for evaluation
        raise ValueError(OUT_OF_STEP)
    if not _is_per_weight(optimizer) and (difference := _difference(optimizer, device, lambda weights: weights[1:])):
        raise ValueError(
            f"{type(optimizer).__name__} {difference} on a stage's weights than on all of them. At pp > 1, choose an "
            "optimizer that treats each weight alone, such as AdamW. Or use pp=1."
        )


def fit_deepspeed(optimizer: Optimizer, config: dict[str, Any]) -> None:
    """With offloading, accelerate replaces any optimizer by DeepSpeed's CPU Adam, even SGD."""
    if type(optimizer) is not AdamW or any(group["amsgrad"] or group["maximize"] for group in optimizer.param_groups):
        config["zero_force_ds_cpu_optimizer"] = False


@contextmanager
def standing_in(optimizer: Optimizer, stand_ins: dict[Tensor, Tensor], state: dict[Tensor, Any]) -> Iterator[None]:
    """Within this the optimizer has these in the place of their weights, with the weights' entries in `state`.

    Any other weight seems to have no gradient. All keep their positions, by which some optimizers choose settings.
    """
    groups, absent = optimizer.param_groups, torch.empty(0, device="cpu")
    weights, own_state = [group["params"] for group in groups], optimizer.state
    optimizer.state = defaultdict(dict, {stand_in: state[weight] for weight, stand_in in stand_ins.items()})
    for group in groups:
        group["params"] = [stand_ins.get(weight, absent) for weight in group["params"]]
    try:
        yield
        state.update({weight: optimizer.state[stand_in] for weight, stand_in in stand_ins.items()})
    finally:
        optimizer.state = own_state
        for group, own in zip(groups, weights, strict=True):
            group["params"] = own


def _is_per_weight(optimizer: Optimizer) -> bool:
    """Known without a trial. bitsandbytes keeps settings by position in a global, which would reach the trial too."""
    return hasattr(optimizer, "steps_each_weight_alone") or type(optimizer).__module__.startswith("bitsandbytes.")


def _shards(weights: list[Tensor]) -> list[Tensor]:
    return [one.flatten()[37:-37] for one in weights]


def _difference(
    optimizer: Optimizer,
    device: torch.device,
    part: Callable[[list[Tensor]], list[Tensor]],
    one_at_a_time: bool = False,
) -> str | None:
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
        on_part = _changes(optimizer, part(weights), list(map(part, gradients)), one_at_a_time)
    except Exception as error:  # its constructor and its step are the user's code
        return f"cannot be tried on other weights ({first_line(error)}), and may take other steps"
    pairs = (pair for full, own in zip(on_all, on_part, strict=True) for pair in zip(part(full), own, strict=True))
    return None if all((own - full).norm() <= 1e-4 * full.norm() for full, own in pairs) else "takes other steps"


def _changes(
    original: Optimizer, weights: list[Tensor], gradients: list[list[Tensor]], one_at_a_time: bool = False
) -> list[list[Tensor]]:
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
            if not one_at_a_time:
                optimizer.step()
            for weight in [weight for group in groups for weight in group["params"]] if one_at_a_time else ():
                stand_in = weight.detach()
                stand_in.grad = weight.grad
                with standing_in(optimizer, {weight: stand_in}, optimizer.state):
                    optimizer.step()
    return [[end.detach() - start for end, start in zip(group["params"], weights, strict=True)] for group in groups]
