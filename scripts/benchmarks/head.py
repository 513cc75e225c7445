"""The mean cross-entropy from hidden states, forward and backward."""

import math
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks import ranks
from benchmarks.agreement import OURS, Unavailable, admit, require_gpu
from benchmarks.heads import LIMITS, Head, make_inputs, measure, step, steps_of, trl_statistics
from benchmarks.report import Report
from seqshard.loss import linear_cross_entropy
from seqshard.loss.backends.select import check_liger


def stock(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


def torch_chunked(chunk_rows: int, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    if not hasattr(F, "linear_cross_entropy"):
        raise Unavailable(f"torch {torch.__version__} has no F.linear_cross_entropy.")
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_rows)
    return F.linear_cross_entropy(hidden, weight, targets, options=options)


def trl(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -trl_statistics(hidden, weight, targets)[0].mean()


def liger(chunks: int | None, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """By default a chunk is as large as the hidden states. It sums the weight's gradient in bf16, and ours in fp32."""
    require_gpu()
    from liger_kernel.ops import LigerFusedLinearCrossEntropyFunction as function

    budget = 1 if chunks is None else math.ceil(len(weight) / hidden.shape[1] / chunks)
    plain = (None, None, -100, 0.0, 0.0, "mean", None, False, None, False, False, False, None, None)
    return function.apply(hidden, weight, targets, *plain, budget)[0]


def liger_hopper(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    require_gpu()
    from liger_kernel.ops.cutedsl.ops.fused_linear_cross_entropy_sm90 import liger_fused_linear_cross_entropy_sm90

    return liger_fused_linear_cross_entropy_sm90(hidden, weight, targets)


def with_liger_backend(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    try:
        check_liger(hidden.device)
    except ValueError as error:  # which would otherwise count as a fault of seqshard's
        raise Unavailable(str(error)) from None
    return linear_cross_entropy(hidden, weight, targets, backend="liger")


def on_target_rows(head: Head, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    rows = (targets != -100).nonzero()[:, 0]
    return head(hidden[rows], weight, targets[rows])


def choose_heads(against: list[str], masked: bool) -> dict[str, Head]:
    ours: dict[str, Head] = {OURS: linear_cross_entropy} | ({"stock": stock} if "stock" in against else {})
    peers: dict[str, Head] = {}
    if "torch" in against:
        sizes = (2048, 4096) if ranks.ON_GPU else (128, 256, 512, 1024)
        peers |= {f"torch, chunks of {rows}": partial(torch_chunked, rows) for rows in sizes}
    if "trl" in against:
        peers["TRL"] = trl
    if "liger" in against:
        peers["Liger"] = partial(liger, None)
    if "liger" in against and ranks.ON_GPU:
        peers |= {"Liger, two chunks": partial(liger, 2), "Liger, one chunk": partial(liger, 1)}
        peers["Liger, Hopper kernel"] = liger_hopper
        ours[f"{OURS}, Liger backend"] = with_liger_backend
    return ours | {name: partial(on_target_rows, head) if masked else head for name, head in peers.items()}


def run(settings: SimpleNamespace, report: Report) -> None:
    if any(settings.masked):
        report.note("With masked tokens, torch, TRL and Liger are given only the target rows.")
    for masked in settings.masked:
        heads, inputs = choose_heads(settings.against, masked > 0), make_inputs(settings, masked)
        heads = {name: head for name, head in heads.items() if name not in report.record["unmeasured"]}
        errors = admit(report, steps_of(heads, inputs), step(stock, inputs), LIMITS)
        rows = measure(heads, errors, inputs, settings.rounds)
        report.comparison(f"{masked:.0%} masked", rows)
        if ranks.ON_GPU and not masked:
            report.target("the time in ms (the target is an H200's)", rows[OURS]["ms"], "at most", 17.3)
