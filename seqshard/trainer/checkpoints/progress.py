"""The rest of a run's state, as JSON and plain tensors: its schedule, and each rank's random streams."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqshard.errors import CheckpointError


def _accelerators(own: torch.device, mapped: Iterable[torch.device]) -> dict[str, torch.device]:
    """By their keys. A `device_map`'s have their index, and a rank's own has none, as it may resume on another."""
    named = {own.type: own} | {str(device): device for device in mapped if device != own}
    return {name: device for name, device in named.items() if device.type != "cpu"}


def random_state(own: torch.device, mapped: Iterable[torch.device]) -> dict[str, Tensor]:
    _, python, _ = random.getstate()
    _, words, place, _, _ = np.random.get_state()
    state = {
        "python": torch.tensor(python),
        "numpy": torch.tensor([*np.asarray(words).tolist(), place]),
        "cpu": torch.get_rng_state(),
    }
    for name, device in _accelerators(own, mapped).items():
        state[name] = torch.get_device_module(device).get_rng_state(device)
    return {f"random|{name}": value for name, value in state.items()}


def set_random_state(file: Any, own: torch.device, mapped: Iterable[torch.device]) -> None:
    random.setstate((3, tuple(file.get_tensor("random|python").tolist()), None))
    *words, place = file.get_tensor("random|numpy").tolist()
    np.random.set_state(("MT19937", np.array(words, dtype=np.uint32), place, 0, 0.0))
    torch.set_rng_state(file.get_tensor("random|cpu").clone())
    for name, device in _accelerators(own, mapped).items():
        if (key := f"random|{name}") in file.keys():  # noqa: SIM118 (not a dict)
            torch.get_device_module(device).set_rng_state(file.get_tensor(key).clone(), device)


def schedule_state(optimizer: Any, scheduler: Any) -> dict[str, Any]:
    """Of the optimizer's groups only the numbers, which a schedule or a step may have changed."""
    groups = [
        {name: value for name, value in group.items() if type(value) in (int, float)}
        for group in optimizer.param_groups
    ]
    return {"groups": groups, "scheduler": _plain(scheduler.state_dict())}


def set_schedule_state(optimizer: Any, scheduler: Any, state: dict[str, Any]) -> None:
    if len(state["groups"]) != len(optimizer.param_groups):
        raise CheckpointError(
            f"The checkpoint's optimizer had {len(state['groups'])} groups of weights, and this one has "
            f"{len(optimizer.param_groups)}. Resume with the optimizer that the run began with."
        )
    for group, numbers in zip(optimizer.param_groups, state["groups"], strict=True):
        group.update(numbers)
    scheduler.load_state_dict(_merged(scheduler.state_dict(), state["scheduler"]))


def _plain(value: Any) -> Any:
    """None stands for what JSON cannot hold. That is a scheduler's settings, such as a function, not its progress."""
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: _plain(item) for key, item in value.items()}
    return value if isinstance(value, bool | int | float | str) else None


def _merged(fresh: Any, saved: Any) -> Any:
    if isinstance(fresh, dict) and isinstance(saved, dict):
        return {**fresh, **{key: _merged(fresh.get(key), value) for key, value in saved.items()}}
    if isinstance(fresh, list) and isinstance(saved, list) and len(fresh) == len(saved):
        return [_merged(*pair) for pair in zip(fresh, saved, strict=True)]
    return fresh if saved is None else saved
