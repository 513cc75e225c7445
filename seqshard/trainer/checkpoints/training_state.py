"""A checkpoint's training state: weights, optimizer state, the schedule and each rank's random streams.

The schedule is JSON. The rest is in one safetensors file for each rank, as ranges of flattened tensors.
A tensor's key is `name|field|place`. The field is "weight" or a key of the optimizer's state. The place is the
range's first element, or "whole" for state that has another shape than its weight, or "number".

torch.distributed.checkpoint would do for FSDP2, but it cannot describe ZeRO's slices, and it unpickles its index.
"""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor

from seqshard.errors import CheckpointError
from seqshard.trainer.optimizers.owners import MasterWeights, OwnedSteps, UnshardedSteps
from seqshard.trainer.sharding.base import Slot, Span

WEIGHT = "weight"
METHOD = "method|"
"""Begins the keys of what a training method keeps, in the first rank's file."""
BUFFER = "buffer|"
"""Begins the keys of the buffers that training changes, in the file of their stage's first rank."""


class MethodState(Protocol):
    """Tensors that all ranks hold alike, and that a resumed run needs to take the same steps."""

    def state_dict(self) -> dict[str, Tensor]: ...

    def load_state_dict(self, state: dict[str, Tensor]) -> None: ...


def state_file(folder: Path, rank: int) -> Path:
    return folder / f"state-{rank:05d}.safetensors"


@dataclass(frozen=True, eq=False)
class Part(Slot):
    """A slot as a checkpoint sees it. A weight and its state may be on different ranks, and then are two parts."""

    key: Tensor | None = None
    """In the optimizer's `state`. None if the state is in another part."""
    has_weight: bool = True
    """If not, `tensor` gives only the shape, dtype and device."""


def parts_of(slots: Iterable[Slot]) -> Iterator[Part]:
    for slot in slots:
        optimizer, weight, spans = slot.optimizer, slot.tensor, slot.spans
        if isinstance(optimizer, MasterWeights):
            if (master := optimizer.masters.get(weight)) is not None:
                yield Part(optimizer, master, spans, optimizer.has_owners or slot.is_saved_here, weight)
        elif not isinstance(optimizer, UnshardedSteps):
            yield Part(optimizer, weight, spans, slot.is_saved_here, weight)
        elif not optimizer.has_owner(weight):
            yield Part(optimizer, _local(weight), spans, slot.is_saved_here, weight)
        else:
            yield Part(optimizer, weight, spans, slot.is_saved_here)
            if optimizer.owns(weight):
                like = _local(weight).new_empty(()).expand(weight.shape)
                yield Part(optimizer, like, [Span(spans[0].name, 0, 0, like.numel())], key=weight, has_weight=False)


def optimizer_kind(optimizer: Any) -> str:
    """Classes of one name, such as torch's and bitsandbytes' AdamW, keep other state."""
    bits = getattr(getattr(optimizer, "args", None), "optim_bits", None)
    return f"{type(optimizer).__name__} of {type(optimizer).__module__.partition('.')[0]}" + f" in {bits} bits" * bool(
        bits
    )


def pieces_of(slots: Iterable[Slot], with_state: bool) -> dict[str, Tensor]:
    pieces: dict[str, Tensor] = {}
    for slot in parts_of(slots):
        if not slot.is_saved_here:
            continue
        state = slot.optimizer.state.get(slot.key, {}) if with_state and slot.key is not None else {}
        for field, value in {WEIGHT: slot.tensor if slot.has_weight else None, **state}.items():
            if value is not None:
                pieces |= dict(_piece(slot, span, field, value) for span in slot.spans)
    return pieces


def weights_among(pieces: dict[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Each range of a weight, with that weight's name."""
    for key, piece in pieces.items():
        name, field, _ = key.split("|")
        if field == WEIGHT:
            yield name, piece


def header_fault(keys: Collection[str], weights: Collection[str]) -> str | None:
    """What shows that no rank wrote a file with these keys for these trained weights."""
    for key in keys:
        piece = re.fullmatch(r"(.+)\|\w+\|(\d+|whole|number)", key)
        if not (piece[1] in weights if piece else re.fullmatch(r"(random|method)\|[a-z]+(:\d+)?|buffer\|[^|]+", key)):
            return f"it names {key!r}"
    return next(
        (f"it lacks {key!r}" for key in ("random|python", "random|numpy", "random|cpu") if key not in keys), None
    )


def _piece(slot: Slot, span: Span, field: str, value: Any) -> tuple[str, Tensor]:
    key = f"{span.name}|{field}|"
    if isinstance(value, int | float):
        return key + "number", torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else None)
    if type(value) in (Tensor, DTensor) or value is slot.tensor:
        if value.shape == slot.tensor.shape and field != "step":
            # Empty ranges share their start with another rank's, and still tell that the field exists.
            return key + str(span.start), _flat(value)[span.offset : span.offset + span.length]
        if not isinstance(value, DTensor):
            return key + "whole", value.detach()
    raise CheckpointError(
        f"{type(_inner(slot)).__name__} keeps its {field!r} as a {type(value).__name__}, which a checkpoint cannot "
        "hold. Choose another optimizer, or set save_only_model=True."
    )


def _inner(slot: Slot) -> Any:
    return slot.optimizer.inner if isinstance(slot.optimizer, OwnedSteps) else slot.optimizer


def _local(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _flat(tensor: Tensor) -> Tensor:
    return _local(tensor).view(-1)


def _new_state(slot: Slot, saved: torch.dtype) -> Tensor:
    if make := getattr(_inner(slot), "get_state_buffer", None):  # bitsandbytes', which may be paged
        buffer: Tensor = make(slot.tensor, saved)
        return buffer
    return torch.zeros_like(slot.tensor, dtype=None if saved.is_floating_point else saved)


class PieceReader:
    """Reads only the ranges that this rank holds now, from the files of whichever ranks held them then."""

    def __init__(self, files: list[Any]) -> None:
        self._places: dict[str, dict[str, list[tuple[str, Any]]]] = defaultdict(lambda: defaultdict(list))
        self._buffers: dict[str, Any] = {}
        for file in files:
            for key in file.keys():  # noqa: SIM118 (not a dict)
                if key.count("|") == 2:
                    name, field, place = key.split("|")
                    self._places[name][field].append((place, file))
                elif key.startswith(BUFFER):
                    self._buffers[key.removeprefix(BUFFER)] = file

    @classmethod
    @contextmanager
    def open(cls, folder: Path, ranks: int) -> Iterator["PieceReader"]:
        with ExitStack() as stack:
            yield cls([stack.enter_context(safe_open(state_file(folder, rank), "pt")) for rank in range(ranks)])

    @torch.no_grad()
    def fill(self, slot: Part, with_state: bool) -> None:
        state: dict[str, Any] = {}
        with_state = with_state and slot.key is not None
        for span in slot.spans:
            if slot.has_weight:
                self._copy(span, WEIGHT, slot.tensor)
            for field, [(place, file), *_] in self._places[span.name].items() if with_state else ():
                key = f"{span.name}|{field}|{place}"
                if field == WEIGHT:
                    continue
                if not place.isdigit():
                    value = _unsharded_value(slot, place, file.get_tensor(key))
                    # ZeRO counts once for a run of weights, and an idle encoder's count may lag behind the others'.
                    state[field] = max(value, state.get(field, value)) if field == "step" else value
                    continue
                if field not in state:
                    state[field] = _new_state(slot, file.get_slice(key)[:0].dtype)
                self._copy(span, field, state[field])
        if state and slot.key is not None:
            slot.optimizer.state[slot.key] = state

    def fill_buffers(self, buffers: dict[str, Tensor]) -> None:
        for name, buffer in buffers.items():
            if name not in self._buffers:
                raise CheckpointError(f"The checkpoint's run did not update {name}. Resume without bias_update_rate.")
            buffer.copy_(self._buffers[name].get_tensor(BUFFER + name))

    def _copy(self, span: Span, field: str, target: Tensor) -> None:
        flat, copied = _flat(target)[span.offset : span.offset + span.length], 0
        for place, file in self._places[span.name][field]:
            piece, first = file.get_slice(f"{span.name}|{field}|{place}"), int(place)
            start, end = max(first, span.start), min(first + piece.get_shape()[0], span.start + span.length)
            if start < end:
                flat[start - span.start : end - span.start] = piece[start - first : end - first]
                copied += end - start
        if copied != span.length:
            raise CheckpointError(f"The checkpoint lacks part of the {field} of {span.name}. Resume from another.")


def _unsharded_value(slot: Slot, place: str, value: Tensor) -> Any:
    if place == "number":
        return value.item()
    # torch counts steps on the host, except in fused and capturable optimizers.
    stays = value.ndim == 0 and not any(slot.optimizer.defaults.get(name) for name in ("fused", "capturable"))
    return value.to("cpu" if stays else slot.tensor.device, copy=True)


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


def read_method_state(folder: Path) -> dict[str, Tensor]:
    with safe_open(state_file(folder, 0), "pt") as file:
        keys = file.keys()
        return {key.removeprefix(METHOD): file.get_tensor(key).clone() for key in keys if key.startswith(METHOD)}


def schedule_state(optimizer: Any, scheduler: Any, defaults: Collection[str]) -> dict[str, Any]:
    """Of the optimizer's groups only what a schedule or a step may have changed: numbers, and a schedule-free mode."""
    groups = [
        {name: value for name, value in group.items() if type(value) in (int, float) or name == "train_mode"}
        for group in optimizer.param_groups
    ]
    lost = {"lacks_state": True} if any(_has_tensors(group, defaults) for group in optimizer.param_groups) else {}
    return {"groups": groups, "scheduler": _plain(scheduler.state_dict()), **lost}


def _has_tensors(group: dict[str, Any], defaults: Collection[str]) -> bool:
    """Beside its weights and settings: a step count, say, or a dict of state by weight."""
    added = [value for name, value in group.items() if name not in defaults and not name.endswith("lr")]
    return any(isinstance(one, Tensor) for value in added for one in (value if isinstance(value, dict) else [value]))


def set_schedule_state(optimizer: Any, scheduler: Any, state: dict[str, Any]) -> None:
    if state.get("lacks_state"):
        raise CheckpointError(
            "The checkpoint's optimizer kept some state in its groups, which a checkpoint does not hold. Load "
            "the checkpoint as a model, and start a new run."
        )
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
