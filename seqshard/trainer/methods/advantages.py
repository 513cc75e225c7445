"""From rewards to advantages. All of it is on the host, in fp64."""

import torch
import torch.distributed as dist
from torch import Tensor

from seqshard.parallel.mesh import Mesh


def moments(values: Tensor, mesh: Mesh) -> tuple[int, float, float]:
    """The count, mean and unbiased variance of all replicas' values. Every rank must make this call."""

    def over_replicas(*numbers: float) -> list[float]:
        dist.all_reduce(sums := torch.tensor(numbers, dtype=torch.float64, device=mesh.device))
        return (sums / mesh.sp_size).tolist()

    count, total = over_replicas(len(values), values.sum().item())
    mean = total / max(count, 1)
    (squares,) = over_replicas((values - mean).square().sum().item())
    return round(count), mean, squares / max(count - 1, 1)


def is_tied(groups: Tensor) -> Tensor:
    """[prompts, samples] -> [prompts]."""
    return (groups == groups[:, :1]).all(1)


def group_advantages(groups: Tensor, scale: str, mesh: Mesh, leaves_one_out: bool = False) -> Tensor:
    """[prompts, samples]: how much better each reward is than the others of its prompt. 0 where all are equal.

    The baseline is the group's mean, or as in RLOO that of the other responses.
    """
    # From the first one, so that equal rewards give exactly 0, however their mean would round.
    gaps = groups - groups[:, :1]
    gaps = gaps - gaps.mean(1, keepdim=True)
    others = groups.shape[1] - 1
    advantages = gaps * (others + 1) / others if leaves_one_out else gaps
    if scale == "group":
        return advantages / ((gaps.square().sum(1, keepdim=True) / others).sqrt() + 1e-4)
    return advantages / (moments(groups.flatten(), mesh)[2] ** 0.5 + 1e-4) if scale == "batch" else advantages


def generalized_advantages(rewards: Tensor, values: Tensor, is_last: Tensor, gamma: float, decay: float) -> Tensor:
    """GAE over the targets of several responses in a row. Nothing follows a response's last target."""
    goes_on = (~is_last).double()
    advantages, carried = rewards + gamma * goes_on * values.roll(-1) - values, gamma * decay * goes_on
    # a[t] += carried[t] * a[t + 1], in a logarithmic number of passes. The very last `carried` is 0, so what
    # `roll` brings round never counts.
    reach = 1
    while reach < len(advantages):
        advantages, carried = advantages + carried * advantages.roll(-reach), carried * carried.roll(-reach)
        reach *= 2
    return advantages
