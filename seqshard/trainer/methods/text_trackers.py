"""Send a table of text to the trackers of `report_to`, in a form in which each shows it as it is."""

import os
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import transformers
from transformers.integrations import CometCallback, MLflowCallback, TensorBoardCallback, TrackioCallback, WandbCallback

from seqshard.errors import first_line
from seqshard.notices import say_once

NOT_PUSHED = "_"
"""`push_to_hub` uploads all of the output folder but the names that start so."""


def send_rows(trainer: transformers.Trainer, split: str, rows: list[dict[str, Any]]) -> None:
    """On rank 0, after the trackers' own `on_log`. No text in `rows` has a line break or other control character."""
    for callback in trainer.callback_handler.callbacks:
        try:
            _send(callback, trainer.args, trainer.state.global_step, split, rows)
        except Exception as error:  # a server that takes metrics may have no store for files
            say_once(f"{type(callback).__name__} did not take the completions: {first_line(error)}")


def _send(
    callback: Any, args: transformers.TrainingArguments, step: int, split: str, rows: list[dict[str, Any]]
) -> None:
    name = f"completions/{split}"
    if isinstance(callback, TrackioCallback) and _trackio_may_publish(args):
        say_once(
            "A Space or push_to_hub can publish trackio's logs, so they get no prompts or completions. To have those, "
            "set hub_private_repo=True, or trackio_static_space_id=False and no Space."
        )
    elif isinstance(callback, WandbCallback | TrackioCallback):
        tracker = import_module("wandb" if isinstance(callback, WandbCallback) else "trackio")
        table = tracker.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
        tracker.log({name: table, "train/global_step": step})
    elif isinstance(callback, TensorBoardCallback) and callback.tb_writer is not None:
        writer, output = callback.tb_writer, Path(args.output_dir or "").resolve()
        if (folder := Path(writer.get_logdir()).resolve()).is_relative_to(output):
            writer = _event_writer(writer.__class__, output / f"{NOT_PUSHED}completions_runs" / folder.name)
        # It renders Markdown, in which indented lines are a block of code.
        writer.add_text(name, _as_text(rows, indent="    "), step)
        writer.flush()
    elif isinstance(callback, MLflowCallback):
        import_module("mlflow").log_text(_as_text(rows), f"{name}-{step:06}.txt")
    elif isinstance(callback, CometCallback) and (experiment := import_module("comet_ml").get_running_experiment()):
        experiment.log_text(_as_text(rows), step=step, metadata={"split": split})


def _trackio_may_publish(args: transformers.TrainingArguments) -> bool:
    """A script may call `push_to_hub` without having set the argument."""
    has_space = args.trackio_space_id or os.environ.get("TRACKIO_SPACE_ID")
    return not args.hub_private_repo and bool(has_space or args.trackio_static_space_id is not False)


@cache
def _event_writer(kind: type, folder: Path) -> Any:
    """Each would start a file of its own."""
    return kind(str(folder))


def _as_text(rows: list[dict[str, Any]], indent: str = "") -> str:
    return "\n".join("".join(f"{indent}{column}: {value}\n" for column, value in row.items()) for row in rows)
