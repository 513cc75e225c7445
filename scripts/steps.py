"""Training steps that the multi-rank benchmarks check and time."""

import copy
import statistics
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import seqshard

Batch = dict[str, Tensor]


def step(model: nn.Module, batch: Batch) -> tuple[float, float]:
    """The loss, and the seconds that this rank took."""
    model.zero_grad()
    dist.barrier()
    start = time.perf_counter()
    loss = model(**batch, use_cache=False).loss
    loss.backward()
    return loss.item(), time.perf_counter() - start


def checked_step(stock: nn.Module, ours: nn.Module, batch: Batch, tolerance: float, loss_tolerance: float) -> float:
    """Exits unless the two agree, and gives the error of the worst gradient. It also warms both up."""
    expected, actual = (step(model, batch)[0] for model in (stock, ours))
    pairs = (pair for pair in zip(stock.parameters(), ours.parameters(), strict=True) if pair[0].requires_grad)
    errors = [(mine.grad - theirs.grad).float().norm() / theirs.grad.float().norm() for theirs, mine in pairs]
    worst = torch.stack(errors).max().item()
    if not (abs(actual - expected) <= loss_tolerance and worst <= tolerance):
        raise SystemExit(f"The loss is {actual}, not {expected}, or a gradient is off by {worst:.1e}.")
    return worst


def take_turns(models: Sequence[nn.Module], batch: Batch, rounds: int) -> Tensor:
    """[models, rounds, ranks] of seconds. Taking turns within each round lets a busy machine slow them all alike."""
    device = batch["input_ids"].device
    seconds = torch.tensor([[step(model, batch)[1] for model in models] for _ in range(rounds)], device=device)
    everyone = [torch.empty_like(seconds) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, seconds)
    return torch.stack(everyone).permute(2, 1, 0).cpu()


def three_ways(
    stock: nn.Module,
    batch: Batch,
    meshes: Sequence[seqshard.Mesh],
    memory: Callable[[nn.Module, Batch], int],
    limits: tuple[float, float],
    rounds: int,
) -> tuple[Tensor, Tensor, float]:
    """Of the stock model, an unsharded copy and a sharded one: the seconds, the most bytes, and the worst gradient."""
    whole, ours = (seqshard.parallelize(copy.deepcopy(stock), mesh) for mesh in meshes)
    held = torch.tensor([memory(model, batch) for model in (stock, whole, ours)], device=meshes[0].device)
    dist.all_reduce(held, dist.ReduceOp.MAX)

    # The sharded step pays for averaging its gradients; the others have nothing to average.
    ours = DistributedDataParallel(ours, gradient_as_bucket_view=True)
    worst = max(checked_step(stock, model, batch, *limits) for model in (whole, ours))
    return take_turns((stock, whole, ours), batch, rounds), held, worst


def speed_up(whole: Tensor, sharded: Tensor) -> str:
    """Both are [rounds, ranks]. Each rank ran the whole step by itself; a sharded one ends with its slowest rank."""
    ratios = (whole.mean(1) / sharded.amax(1)).tolist()
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
