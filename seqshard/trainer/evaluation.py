"""An evaluation's metrics from its sums, for one dataset or over the parts of a dict."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import ProgressCallback
from transformers.trainer_utils import speed_metrics

from seqshard.patches.state import shadowed
from seqshard.trainer.metrics import Mean

NLL = "seqshard_nll"
"""The name of the mean that is reported as a perplexity."""


def mean_metrics(parts: Sequence[dict[str, Mean]], prefix: str) -> dict[str, float]:
    """Over the items of all `parts`, as if they were one dataset."""
    metrics = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        value = Mean(*map(sum, zip(*(part[name] for part in parts if name in part), strict=True))).value
        if name == NLL:
            name, value = "perplexity", torch.tensor(value, dtype=torch.float64).exp().item()
        metrics[f"{prefix}_{name}"] = value
    return metrics


def evaluate_parts(
    trainer: Any, evaluate: Callable[[], dict[str, float]], parts: Sequence[dict[str, Mean]], prefix: str
) -> dict[str, float]:
    """`evaluate` fills `parts`. Logs and callbacks get one result, so that each finds the metric that it goes by."""
    handler, start = trainer.callback_handler, time.time()

    def end_part(args: Any, state: Any, control: Any, metrics: Any) -> Any:
        for callback in handler.callbacks:
            if isinstance(callback, ProgressCallback):  # each part has a bar of its own length
                callback.on_evaluate(args, state, control)
        return control

    with shadowed(trainer, "log", lambda *_: None), shadowed(handler, "on_evaluate", end_part):
        own = evaluate()
    metrics = mean_metrics(parts, prefix) | speed_metrics(prefix, start) | own
    trainer.log(metrics)
    trainer.control = handler.on_evaluate(trainer.args, trainer.state, trainer.control, metrics)
    return metrics
