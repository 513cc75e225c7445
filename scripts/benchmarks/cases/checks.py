"""What the checks of the model, its hooks and its weights take of a step.

Two steps differ by far more than that from noise alone, so the checks are timed within the step.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model

from benchmarks.harness import llama, ranks
from benchmarks.harness.contender import Batch, Contender
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.timing import Spread, seconds
from seqshard.parallel import drift
from seqshard.patches import head
from seqshard.patches.checks.guard import ModelGuard
from seqshard.patches.checks.hooks import HookWatch

# A guard also picks the weights that are compared. None of these runs within another.
CHECKS = (
    *((ModelGuard, name) for name in ("__init__", "check_fused_head")),
    *((HookWatch, name) for name in ("_start", "_stop", "_settle", "follow")),
    (drift.WeightSample, "write"),
    (drift, "first_drift"),
    (head, "check_loss"),
)


@contextmanager
def clocked() -> Iterator[list[float]]:
    """Gives the seconds of each call of a check."""
    calls: list[float] = []

    def timed(check: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = check(*args, **kwargs)
            calls.append(time.perf_counter() - start)
            return result

        return call

    with ExitStack() as stack:
        for owner, name in CHECKS:
            stack.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        yield calls


def share_of_step(ours: Contender, batch: Batch) -> float:
    with clocked() as calls:
        step = seconds(partial(ours.step, batch))
    return 100 * sum(calls) / (step - sum(calls))


def run(settings: SimpleNamespace, report: Report) -> None:
    stock, batch = llama.make_model(settings), llama.make_batch(settings.vocabulary, settings.tokens)
    rows: Rows = {}
    for name in ("all weights", "LoRA on every linear layer"):
        ours = llama.ours(stock)
        if name.startswith("LoRA"):
            torch.manual_seed(0)
            ours.model = get_peft_model(ours.model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
        ours.step(llama.make_batch(settings.vocabulary, 16 * ranks.SIZE))  # the first forward checks every module
        shares = torch.tensor(ranks.gather([share_of_step(ours, batch) for _ in range(settings.rounds)])).amax(0)
        rows[name] = {"modules": len(list(ours.model.modules())), "% of a step": Spread.of(shares)}
    report.table("The checks, on the rank where they take longest", rows)
    report.target(
        "the checks' time, in % of a step,", max(row["% of a step"].median for row in rows.values()), "under", 0.5
    )
