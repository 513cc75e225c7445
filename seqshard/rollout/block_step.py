"""Which blocks a decoding step finishes, and which tokens and blocks each of its queries sees."""

from functools import cached_property

import torch
from torch import Tensor

from seqshard.parallel.blocks import Blocking
from seqshard.rollout.rows import Grid, Step


class BlockStep:
    """For the layers of one kind on one device. A mask is True where a key is hidden.

    For each row, `lengths` has the tokens of its prompt's state, and `taken` those that it keeps of the last step.
    """

    def __init__(
        self, step: Step, lengths: list[int], taken: list[int], window: int, blocking: Blocking | None
    ) -> None:
        self.rows, self.width, self.grids, self._device = step.rows, step.width, step.grids, step.places.device
        self._taken, self._masks = taken, dict[Grid, Tensor]()
        # [rows, width]: each token's number within its document.
        offsets = (torch.tensor(lengths) + torch.tensor(step.fed))[:, None] + torch.arange(step.width)
        self.longest = int(offsets.max()) + 1
        self.hidden_tokens = None
        if step.width > 1 or offsets.min() < window - 1:
            back = torch.arange(step.width)[:, None] - torch.arange(1 - window, step.width)
            self.hidden_tokens = ((back < 0) | (back > offsets[..., None].clamp(max=window - 1))).to(self._device)

        self.own_blocks = 0
        """The most that a row has finished since its prompt's state."""
        if blocking is not None:
            self._find_blocks(offsets, torch.tensor(lengths), blocking)

    def _find_blocks(self, offsets: Tensor, lengths: Tensor, blocking: Blocking) -> None:
        self._rate, self._handed = blocking.rate, lengths // blocking.rate
        seen = (offsets + 1) // blocking.rate
        self._own_seen = seen - self._handed[:, None]
        self.own_blocks, self.most_blocks = int(self._own_seen.max()), int(seen.max())
        self.longest_prompt_blocks = int(self._handed.max())

        rows, places = ((offsets + 1) % blocking.rate == 0).nonzero(as_tuple=True)
        # With sharded weights each call of a module is a collective, so a step that finishes no block pools a filler.
        self.slots, numbers, last_tokens = None, torch.zeros(1, dtype=torch.long), torch.tensor([blocking.span - 1])
        if len(rows):
            self.slots = (rows.to(self._device), (self._own_seen[rows, places] - 1).to(self._device))
            numbers = seen[rows, places] - 1
            last_tokens = last_tokens + rows * (blocking.span - 1 + self.width) + places
        self.numbers, self.members = numbers.to(self._device), blocking.members(last_tokens, numbers).to(self._device)

    def before(self, latest: Tensor, reach: int) -> Tensor:
        """[rows, reach + the last step's width, ...] -> the `reach` tokens before this step's."""
        if min(self._taken) == max(self._taken):
            return latest.narrow(1, self._taken[0], reach)
        places = self._taken_on_device[:, None] + torch.arange(reach, device=self._device)
        return latest[torch.arange(self.rows, device=self._device)[:, None], places]

    @cached_property
    def _taken_on_device(self) -> Tensor:
        return torch.tensor(self._taken, device=self._device)

    def prompt_blocks(self, grid: Grid) -> int:
        return grid.lengths[0] // self._rate

    def padding(self, grid: Grid) -> Tensor | None:
        """[prompts, 1, the longest one's blocks]."""
        counts = [length // self._rate for length in grid.lengths]
        if counts[-1] < counts[0] and grid not in self._masks:
            back = torch.arange(counts[0], 0, -1, device=self._device)
            self._masks[grid] = back > torch.tensor(counts, device=self._device)[:, None, None]
        return self._masks.get(grid)

    @cached_property
    def hidden_own_blocks(self) -> Tensor:
        """[rows, width, own blocks]."""
        return torch.arange(self.own_blocks, device=self._device) >= self._own_seen.to(self._device)[..., None]

    @cached_property
    def hidden_candidates(self) -> Tensor:
        """[rows, width, the longest prompt's blocks and then own blocks]."""
        places = torch.arange(-self.longest_prompt_blocks, self.own_blocks, device=self._device)
        handed, own_seen = self._handed.to(self._device), self._own_seen.to(self._device)
        return (places < -handed[:, None, None]) | (places >= own_seen[..., None])
