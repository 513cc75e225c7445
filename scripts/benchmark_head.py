"""Time the fused head, forward and backward, beside its peers, and measure the memory that each takes.

Run it with .venv/bin/python after `scripts/setup.sh dev`. It uses a GPU if there is one, else one CPU thread.
"""

import argparse
import multiprocessing
import re
import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from multiprocessing.pool import ThreadPool
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from seqshard.loss import linear_cross_entropy

Head = Callable[[Tensor, Tensor, Tensor], Tensor]
DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
ON_CPU = DEVICE.type == "cpu"
DTYPE = torch.float32 if ON_CPU else torch.bfloat16
MIB = 2**20


def stock(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


def torch_chunked(chunk_rows: int, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_rows)
    return F.linear_cross_entropy(hidden, weight, targets, options=options)


def trl(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """The call that TRL's `add_fused_lm_head` makes, for log-probs alone."""
    from trl.kernels import ChunkedLogProbFunction
    from trl.trainer.utils import _CHUNKED_LOGPROB_CHUNK_SIZE as columns

    return -ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, columns, None, 1.0, ())[0].mean()


def liger(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """With the weight's gradient summed in fp32, as ours is."""
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

    return LigerFusedLinearCrossEntropyLoss(accum_dtype=torch.float32)(weight, hidden, targets)


def on_target_rows(head: Head, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    rows = targets != -100
    return head(hidden, weight, targets) if rows.all() else head(hidden[rows], weight, targets[rows])


def heads() -> dict[str, Head]:
    found: dict[str, Head] = {"seqshard": linear_cross_entropy, "stock": stock}
    if hasattr(F, "linear_cross_entropy"):
        for rows in (128, 256, 512, 1024) if ON_CPU else (2048, 4096):
            found[f"torch, chunks of {rows}"] = partial(on_target_rows, partial(torch_chunked, rows))
    else:
        print(f"torch {torch.__version__} has no F.linear_cross_entropy, so it is not measured.")
    if find_spec("trl"):
        found["TRL"] = partial(on_target_rows, trl)
    else:
        print("TRL is not installed, so it is not measured.")
    if find_spec("liger_kernel") and not ON_CPU:
        found["Liger"] = partial(on_target_rows, liger)
    else:
        print("Liger is not installed or has no GPU, so it is not measured.")
    return found


def make_inputs(rows: int, width: int, vocabulary: int, masked: float) -> tuple[Tensor, Tensor, Tensor]:
    torch.manual_seed(0)
    hidden = torch.randn(rows, width, device=DEVICE, dtype=DTYPE)
    weight = torch.randn(vocabulary, width, device=DEVICE, dtype=DTYPE).mul_(0.05)
    targets = torch.randint(vocabulary, (rows,), device=DEVICE)
    targets[torch.randperm(rows)[: round(masked * rows)]] = -100
    return hidden.requires_grad_(), weight.requires_grad_(), targets


def step(head: Head, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
    loss = head(hidden, weight, targets)
    return loss.detach(), *torch.autograd.grad(loss, (hidden, weight))


def bare_products(hidden: Tensor, weight: Tensor, targets: Tensor) -> Callable[[], object]:
    """The three products on the target rows, unchunked, into memory that is already there."""
    hidden, weight = hidden.detach()[targets != -100], weight.detach()
    logits, hidden_gradient, weight_gradient = hidden @ weight.T, hidden.clone(), weight.clone()
    return lambda: (
        torch.mm(hidden, weight.T, out=logits),
        torch.mm(logits, weight, out=hidden_gradient),
        torch.mm(logits.T, hidden, out=weight_gradient),
    )


def seconds(work: Callable[[], object]) -> float:
    synchronize = (lambda: None) if ON_CPU else torch.accelerator.synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def compare_speed(contenders: dict[str, Head], inputs: tuple[Tensor, Tensor, Tensor], rounds: int) -> None:
    # This also warms each one up.
    expected = step(stock, *inputs)
    for name, head in contenders.items():
        for actual, wanted in zip(step(head, *inputs), expected, strict=True):
            error = ((actual - wanted).float().norm() / wanted.float().norm()).item()
            if not error < (1e-4 if ON_CPU else 2e-2):
                raise SystemExit(f"{name} differs from the stock result by {error:.1e}.")

    work = {name: partial(step, head, *inputs) for name, head in contenders.items()}
    work["three bare products"] = bare_products(*inputs)
    # Taking turns within each round lets a busy machine slow them all alike.
    times = [{name: seconds(run) for name, run in work.items()} for _ in range(rounds)]
    print(f"  {'':24}{'ms':>9}{'time / seqshard':>18}{'range':>14}{'time / products':>18}")
    for name in work:
        ratios = [turn[name] / turn["seqshard"] for turn in times]
        over_products = statistics.median(turn[name] / turn["three bare products"] for turn in times)
        milliseconds = 1e3 * statistics.median(turn[name] for turn in times)
        spread = f"{min(ratios):.2f}-{max(ratios):.2f}"
        print(f"  {name:24}{milliseconds:9.1f}{statistics.median(ratios):18.2f}{spread:>14}{over_products:18.2f}")


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def extra_memory(head: Head, rows: int, width: int, vocabulary: int) -> float:
    """MiB at the peak, beyond the inputs and their gradients. On a CPU this is resident memory, on Linux."""
    torch.set_num_threads(1)
    step(head, *make_inputs(8, 8, 8, 0))  # loads the code
    inputs = make_inputs(rows, width, vocabulary, 0)
    if ON_CPU:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = resident_bytes("VmRSS")
    else:
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
    gradients = step(head, *inputs)[1:]
    peak = resident_bytes("VmHWM") if ON_CPU else torch.accelerator.max_memory_allocated()
    return (peak - before - sum(gradient.nbytes for gradient in gradients)) / MIB


def compare_memory(heads: Mapping[str, Callable[..., Tensor]], sizes: tuple[int, int, int]) -> None:
    print("MiB beyond the gradients")
    for name, head in heads.items():
        # A process keeps the pages that it once touched, so on a CPU each head needs a new one.
        with multiprocessing.get_context("spawn").Pool(1) if ON_CPU else ThreadPool(1) as pool:
            print(f"  {name:24}{pool.apply(extra_memory, (head, *sizes)):9.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--hidden", type=int, default=576)
    parser.add_argument("--vocabulary", type=int, default=49152)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    sizes = (options.rows, options.hidden, options.vocabulary)
    torch.set_num_threads(1)
    contenders = heads()

    print(
        "{} rows, hidden {}, vocabulary {}".format(*sizes),
        f"in {DTYPE} on {DEVICE}, torch {torch.__version__}",
    )
    for masked in (0.0, 0.7):
        print(f"\n{masked:.0%} of the tokens masked; medians of {options.rounds} rounds")
        compare_speed(contenders, make_inputs(*sizes, masked), options.rounds)
    print()
    compare_memory(contenders, sizes)


if __name__ == "__main__":
    main()
