"""Prompts, completions and rewards as text: in a JSONL file in the output folder, and a few in the trackers."""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, groupby, zip_longest
from pathlib import Path
from typing import Any

import torch.distributed as dist
from transformers import TrainerCallback, TrainerState, TrainingArguments

from seqshard.data.formats.parts import KINDS
from seqshard.errors import shortened
from seqshard.notices import say_once
from seqshard.parallel.sync import from_all_ranks
from seqshard.trainer.methods.responses import Response
from seqshard.trainer.methods.reward_metrics import Verdict
from seqshard.trainer.methods.text_trackers import NOT_PUSHED, send_rows
from seqshard.trainer.trainer import Trainer

COMPLETIONS = f"{NOT_PUSHED}completions.jsonl"
_TRACKED_ROWS, _TRACKED_CHARACTERS = 16, 2000
_LEAST_CHARACTERS, _DEEPEST = 100, 20
_LEFT_OUT = "[... {:,} characters ...]"
_START = re.compile(rb'\{"step": (\d+), "split": "(train")?')
# JSON leaves these as they are. They are no UTF-8, or a terminal obeys them, or a reader ends the line there.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

Line = dict[str, Any]


class CompletionLog(TrainerCallback):
    """A line holds a prompt and its responses. Rank 0 writes those of all replicas.

    `prompts` bounds the lines of a step or an evaluation, and `characters` each prompt and completion in them.
    """

    def __init__(self, trainer: Trainer, prompts: int | None, characters: int | None) -> None:
        self._trainer, self._prompts, self._characters = trainer, prompts, characters
        self._quota = None if prompts is None else math.ceil(prompts / trainer.mesh.dp_size)
        self._lines: list[tuple[int, Line]] = []
        """This replica's, each with the number of earlier prompts of its source."""
        self._seen: Counter[str | None] = Counter()
        self._unsent: dict[str, list[Line]] = {}
        """The latest of each split, until the next log."""
        self._early_start: int | None = None
        """Where the lines begin that this trainer has written before its first `train`."""
        self._has_trained = False
        if prompts != 0:
            trainer.add_callback(self)

    @property
    def _path(self) -> Path:
        return Path(self._trainer.args.output_dir) / COMPLETIONS

    @contextmanager
    def collecting(self, split: str, step: int) -> Iterator[None]:
        """Around the calls of `add`, on every rank. An evaluation that is cut short leaves no line."""
        self._lines, self._seen = [], Counter()
        yield
        if self._quota == 0:
            return
        everyone, self._lines = from_all_ranks([line for _, line in self._lines]), []
        in_turns = chain.from_iterable(zip_longest(*everyone))
        lines = [{"step": step, "split": split} | line for line in in_turns if line is not None][: self._prompts]
        if lines and dist.get_rank() == 0:
            self._unsent[split] = lines[:_TRACKED_ROWS]
            with self._failing_softly():
                self._append("".join(f"{as_json(line)}\n" for line in lines).encode())

    def add(self, responses: list[Response], verdicts: list[Verdict], advantages: Sequence[float] | None) -> None:
        """Where there are too many prompts, the data sources take turns."""
        for _, places in groupby(range(len(responses)), lambda at: id(responses[at].prompt)):
            group = list(places)
            prompt, source = responses[group[0]].prompt, verdicts[group[0]].source
            turn = self._seen[source]
            self._seen[source] += 1
            if len(self._lines) == self._quota:
                latest = max(reversed(self._lines), key=lambda pair: pair[0], default=None)
                if latest is None or latest[0] <= turn:
                    continue
                self._lines = [pair for pair in self._lines if pair is not latest]
            line = {
                "source": source,
                "prompt": bounded(prompt.fields["prompt"], self._characters),
                "prompt_tokens": len(prompt),
                "responses": [self._entry(responses[at], verdicts[at], advantages and advantages[at]) for at in group],
            }
            self._lines.append((turn, line))

    def _entry(self, response: Response, verdict: Verdict, advantage: Any) -> Line:
        further = {"details": verdict.details, "extra": verdict.extra}
        return {
            "completion": bounded(response.completion(), self._characters),
            "tokens": len(response.tokens),
            "stopped": bool(response.stopped),
            "reward": verdict.reward,
            "rewards": bounded(verdict.rewards, None),
            **({} if advantage is None else {"advantage": advantage}),
            **{name: bounded(values, self._characters) for name, values in further.items() if values},
        }

    def _append(self, data: bytes) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b", buffering=0) as file:
            start = file.tell()
            if not self._has_trained and self._early_start is None:
                self._early_start = start
            if start and os.pread(file.fileno(), 1, start - 1) != b"\n":  # a run was killed while it wrote
                data = b"\n" + data
            try:
                while data:
                    data = data[file.write(data) :]
                os.fsync(file.fileno())  # before a checkpoint says that this step is done
            except OSError:
                file.truncate(start)
                raise

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        """A new run replaces an earlier one's lines. A resumed one drops those that it will write again."""
        early_start, self._early_start, self._has_trained = self._early_start, None, True
        with self._failing_softly():
            if dist.get_rank() != 0 or not self._path.is_file():
                return
            if self._trainer.checkpointer.resumed is not None:
                if early_start is not None:
                    os.truncate(self._path, early_start)
                os.truncate(self._path, _end_of_step(self._path, state.global_step, not args.eval_on_start))
            elif early_start is None:
                self._path.unlink()
            elif early_start:
                with self._path.open("rb") as file:
                    file.seek(early_start)
                    own = file.read().lstrip(b"\n")
                self._path.write_bytes(own)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any) -> None:
        """The trackers' callbacks come before this one, so they have started their runs."""
        unsent, self._unsent = self._unsent, {}
        for split, lines in unsent.items():
            send_rows(self._trainer, split, _rows(lines))

    @contextmanager
    def _failing_softly(self) -> Iterator[None]:
        """A script that saves nothing may train without a folder that it can write."""
        try:
            yield
        except OSError as error:
            say_once(f"{self._path} cannot be written ({error.strerror}), so it will lack completions.")


def _end_of_step(path: Path, step: int, with_evaluation: bool) -> int:
    """The size of the complete lines up to the first that comes after `step`."""
    size = 0
    with path.open("rb") as file:
        for line in file:
            found = _START.match(line)
            is_later = found and (int(found[1]) > step or (int(found[1]) == step and not (found[2] or with_evaluation)))
            if is_later or not line.endswith(b"\n"):
                break
            size += len(line)
    return size


def _rows(lines: list[Line]) -> list[dict[str, Any]]:
    """The first responses of each prompt. A column has one type, and a text is JSON, which keeps it on one line."""

    def text(value: Any) -> str:
        return as_json(bounded(value, _TRACKED_CHARACTERS))

    return [
        {
            "step": line["step"],
            "source": as_json(line["source"] or "")[1:-1],
            "prompt": text(line["prompt"]),
            "completion": text(one["completion"]),
            "reward": one["reward"],
            **({"advantage": one["advantage"]} if "advantage" in one else {}),
            "rewards": text({name: one[name] for name in ("rewards", "details", "extra") if name in one}),
        }
        for line in lines
        for one in line["responses"][: _TRACKED_ROWS // len(lines)]
    ]


def as_json(value: Any) -> str:
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def bounded(value: Any, characters: int | None) -> Any:
    """As JSON values, without media. Long texts lose their middle, and very many messages become one such text."""
    cut = _plain(value, width := characters)
    if width is None or characters is None or isinstance(cut, str):
        return cut
    while len(text := json.dumps(cut, ensure_ascii=False)) > max(characters, 4 * _LEAST_CHARACTERS):
        if (width := width * 2 // 3) < _LEAST_CHARACTERS:
            return shortened(text, characters, _LEFT_OUT)
        cut = _plain(value, width)
    return cut


def _plain(value: Any, width: int | None, depth: int = 0) -> Any:
    if isinstance(value, str):
        return str(value) if width is None else shortened(value, width, _LEFT_OUT)
    if isinstance(value, Mapping) and depth < _DEEPEST:
        if isinstance(kind := value.get("type"), str) and any(one in kind.split("_") for one in KINDS):
            return {"type": kind}
        return {str(key): _plain(item, width, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return [_plain(item, width, depth + 1) for item in value]
    value = value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, bool) or (isinstance(value, int) and value.bit_length() < 1000):
        return value
    return f"<{type(value).__name__}>"
