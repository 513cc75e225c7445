"""The tensors of one layer's decode cache. A sample takes over a finished one's slot in place, and so does a prompt."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.mixers.step import Block, Step, Tensors, tokens_kept
from seqshard.parallel.devices import send_ahead

_MIN_SPARE_ENTRIES = 32


class Store:
    """A layer's cache asks it for tensors by name. `DecodeCache` tells it which rows and prompts come and go.

    What a former row or prompt has left in a slot is finite, so it is enough to mask it.
    """

    def __init__(self, token_axes: dict[str, int], device: torch.device) -> None:
        """`token_axes` has that of each tensor that a prompt's samples share."""
        self._axes, self.device = token_axes, device
        self.step: Step
        self.starts: dict[int, Tensors] = {}
        """The unshared state of each prompt that has samples yet to start. It must not be written to."""
        self._stacks: dict[Block, Tensors] = {}
        self._slots: Tensors = {}

    def shared(self, name: str) -> list[Tensor]:
        """For each of the step's grids, that tensor of its prompts: [prompts, ...], padded in front."""
        return [self._stacks[grid.block][name][grid.places] for grid in self.step.grids]

    def own(self, name: str, like: Tensor, *shape: int) -> Tensor:
        """[rows, *shape], to be overwritten. A new row's is its prompt's state, after zeros if that is short."""
        if name not in self._slots:
            self._slots[name] = like.new_zeros(self.step.slots, *shape)
        tensor = self._slots[name]
        for prompt, rows in self.step.new_rows.items():
            start = self.starts[prompt][name].to(tensor.dtype) if prompt in self.starts else like.new_zeros(shape)
            tensor[rows] = _padded(start, 0, shape[0])
        return tensor[: self.step.rows]

    def growing(self, name: str, like: Tensor, *shape: int, axis: int, limit: int | None = None) -> Tensor:
        """[rows, *shape], for what the rows add to with each token. `shape[axis]` may grow, up to any `limit`."""
        old, needed = self._slots.get(name), shape[axis]
        if old is None or old.shape[axis + 1] < needed:
            size = needed + max(needed // 4, _MIN_SPARE_ENTRIES)
            larger = like.new_zeros(self.step.slots, *shape[:axis], min(size, limit or size), *shape[axis + 1 :])
            if old is not None:
                larger.narrow(axis + 1, 0, old.shape[axis + 1]).copy_(old[: len(larger)])
            self._slots[name] = larger
        return self._slots[name][: self.step.rows].narrow(axis + 1, 0, needed)

    def last(self, name: str) -> Tensor:
        """[rows, ...]: all that is stored of the step's rows under a name that the layer has asked for."""
        return self._slots[name][: self.step.rows]

    def receive(self, block: Block, states: dict[int, Tensors]) -> None:
        """The states of prompts that have just been given a place in `block`."""
        stacks = self._stacks.setdefault(block, {})
        states = {prompt: {name: one.to(self.device) for name, one in own.items()} for prompt, own in states.items()}
        for name in self._axes.keys() & next(iter(states.values())).keys():
            parts = {block.prompts.index(prompt): own.pop(name) for prompt, own in states.items()}
            stacks[name] = _stacked(stacks.get(name), parts, len(block.prompts), self._axes[name])
        self.starts |= states

    def keep(self, block: Block, places: list[int]) -> None:
        """Free the block's other places."""
        stacks = self._stacks.pop(block)
        if places:
            index = send_ahead(torch.tensor(places), self.device)
            self._stacks[block] = {name: stack[index] for name, stack in stacks.items()}

    def arrange(self, slots: int, moves: Tensor | None) -> None:
        """Make room for so many rows. Then those in the slots `moves[0]` go to the slots `moves[1]`."""
        for name, tensor in self._slots.items():
            if len(tensor) < slots:
                self._slots[name] = tensor = F.pad(tensor, (0, 0) * (tensor.ndim - 1) + (0, slots - len(tensor)))
            if moves is not None:
                tensor[moves[1]] = tensor[moves[0]]


class Latest:
    """Each row's last `window` - 1 tokens, or zeros before its document's start, as the state `name`."""

    def __init__(self, store: Store, name: str, window: int) -> None:
        self._store, self._name, self._window = store, name, window

    def slide(self, new: Tensor) -> Tensor:
        """[rows × width, ...] -> [rows, window - 1 + width, ...]. The last step's rejected drafts are dropped."""
        step, reach = self._store.step, self._window - 1
        kept = self._store.own(self._name, new, reach + step.drafts, *new.shape[1:])
        if not any(step.rejected):
            earlier = kept[:, step.drafts :]
        else:
            if (key := (Latest, reach)) not in step.plans:
                places = step.drafts - torch.tensor(step.rejected)[:, None] + torch.arange(reach)
                step.plans[key] = send_ahead(places, new.device)
            earlier = rows_at(kept, step.plans[key])
        tokens = torch.cat([earlier, new.unflatten(0, (step.rows, -1))], 1)
        count = min(tokens.shape[1], kept.shape[1])
        kept[:, kept.shape[1] - count :] = tokens[:, tokens.shape[1] - count :]
        return tokens

    def state(self) -> Tensor:
        step, kept = self._store.step, self._store.last(self._name)[0]
        return kept[len(kept) - tokens_kept(step.lengths[0] + step.most + step.width, self._window) :]


def token_by_token(step: Step, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """[rows × width, ...] -> the same, by a `function` that takes one token of each row."""
    if step.width == 1:
        return function(*inputs)
    columns = zip(*(one.unflatten(0, (step.rows, -1)).unbind(1) for one in inputs), strict=True)
    return torch.stack([function(*column) for column in columns], 1).flatten(0, 1)


def rows_at(entries: Tensor, places: Tensor) -> Tensor:
    """[batch, entries, ...] at [batch, any] -> [batch, any, ...]. A place outside gives the nearest entry."""
    batch = torch.arange(len(entries), device=entries.device).view(-1, *[1] * (places.ndim - 1))
    return entries[batch, places.clamp(0, entries.shape[1] - 1)]


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    missing = size - tensor.shape[axis]
    return F.pad(tensor, (0, 0) * (tensor.ndim - axis - 1) + (missing, 0)) if missing else tensor


def _stacked(stack: Tensor | None, parts: dict[int, Tensor], places: int, axis: int) -> Tensor:
    """`stack`, with `parts` in their places. Padding goes in front, so that a window is one slice of them all."""
    if places == 1:
        # A view would keep all the states that came in one message.
        return (parts[0].clone() if parts[0].untyped_storage().nbytes() > 2 * parts[0].nbytes else parts[0])[None]
    size = max(part.shape[axis] for part in (*parts.values(), *([] if stack is None else [stack[0]])))
    if stack is None or len(stack) < places or stack.shape[axis + 1] < size:
        like, old = next(iter(parts.values())), stack
        stack = like.new_zeros(places, *like.shape[:axis], size, *like.shape[axis + 1 :])
        if old is not None:
            stack[: len(old)].narrow(axis + 1, size - old.shape[axis + 1], old.shape[axis + 1]).copy_(old)
    for place, part in parts.items():
        stack[place].narrow(axis, size - part.shape[axis], part.shape[axis]).copy_(part)
    return stack
