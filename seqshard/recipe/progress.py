"""What a recipe's run prints while it trains: one line for each log, and one for each evaluation."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from time import monotonic
from typing import Any

from tqdm import tqdm
from transformers import TrainerCallback, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

# The logs that a line has, in its order. Trackers and trainer_state.json get all of them.
_QUALITY = {
    "loss": "loss {:.4f}",
    "perplexity": "perplexity {:.4g}",
    "token_accuracy": "token accuracy {:.1%}",
    "balance_loss": "balance loss {:.3f}",
    "accuracy": "accuracy {:.1%}",
    "margin": "margin {:.3f}",
    "reward": "reward {:.4f}",
    "kl": "KL {:.3g}",
    "response_length": "response {:,.0f} tokens",
}
_STEP = {
    **_QUALITY,
    "grad_norm": "grad norm {:#.3g}",
    "learning_rate": "lr {:.2e}",
    "tokens_per_second": "{:,.0f} tokens/s",
    "mfu": "MFU {:.1%}",
    "tflops_per_device": "{:.3g} TFLOP/s",
    "peak_memory_gib": "{:.1f} GiB",
}


class Progress(TrainerCallback):
    """In the place of transformers' bar and dicts, which a job's log file shows badly."""

    def __init__(self, sources: Sequence[str], headline: str) -> None:
        """An evaluation's line has the metric `headline` for each of the held-out `sources`."""
        self._sources, self._headline = sources, headline
        self._start: tuple[int, float] | None = None
        self._first_step: tuple[int, float] | None = None
        self._bar: tqdm | None = None

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        now = state.global_step, monotonic()
        if self._start is None:
            self._start = now
        elif self._first_step is None:
            self._first_step = now

    def on_log(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.close()
        logs = kwargs["logs"]
        if "train_loss" in logs:
            parts = [f"trained for {_duration(logs['train_runtime'])}"]
        elif any(name.startswith("eval_") for name in logs):
            parts = list(self._evaluation(logs))
        else:
            hidden = ["tflops_per_device"] if "mfu" in logs else []  # which needs a GPU of a known kind
            parts = [form.format(logs[name]) for name, form in _STEP.items() if name in logs and name not in hidden]
            parts += self._time_left(state)
        if state.is_world_process_zero:
            step = f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}"
            print(step, *parts, sep=" | ", flush=True)

    def on_prediction_step(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if not state.is_world_process_zero or not sys.stderr.isatty():
            return
        if self._bar is None or self._bar.n == self._bar.total:
            self.close()
            total = len(batches) if has_length(batches := kwargs["eval_dataloader"]) else None
            self._bar = tqdm(desc="Evaluating", total=total, leave=False, dynamic_ncols=True)
        self._bar.update()

    def close(self) -> None:
        """Also after an error, whose message would join the line of a bar."""
        if self._bar is not None:
            self._bar.close()
        self._bar = None

    def _evaluation(self, logs: Mapping[str, float]) -> Iterator[str]:
        parts = [form.format(logs[f"eval_{name}"]) for name, form in _QUALITY.items() if f"eval_{name}" in logs]
        yield "held-out " + " | ".join(parts)
        for source in self._sources:
            yield f"{source} {logs[f'eval_{source}_{self._headline}']:.4f}"

    def _time_left(self, state: TrainerState) -> list[str]:
        """At the pace since this launch's first step, which also compiles and allocates."""
        if (start := self._first_step or self._start) is None or state.global_step <= start[0]:
            return []
        pace = (monotonic() - start[1]) / (state.global_step - start[0])
        return [f"{_duration(pace * (state.max_steps - state.global_step))} left"]


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"
