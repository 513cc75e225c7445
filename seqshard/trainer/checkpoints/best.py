"""A recipe's best checkpoint and its early stopping, whatever the intervals at which it saves."""

import logging
import math
from typing import Any

import torch.distributed as dist
import transformers
from transformers import EarlyStoppingCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from seqshard.errors import CheckpointError
from seqshard.parallel.sync import on_first_rank
from seqshard.trainer.checkpoints import folders
from seqshard.trainer.checkpoints.folders import Checkpoint

logger = logging.getLogger("seqshard")


class KeepBest(TrainerCallback):
    """Saves each step that is the best so far. Trainer would rank a step whether or not it has a checkpoint."""

    def __init__(self, trainer: transformers.Trainer) -> None:
        self._trainer, name = trainer, trainer.args.metric_for_best_model
        self._metric = name if name.startswith("eval_") else f"eval_{name}"

    def resume(self, checkpoint: Checkpoint) -> bool:
        """Once the trainer has that checkpoint's state. Gives whether the run had stopped early by then."""
        state = self._trainer.state
        if state.best_global_step:
            path = checkpoint.path.with_name(f"checkpoint-{state.best_global_step}")  # the folder may have moved
            best = on_first_rank(lambda: folders.find_own(path, checkpoint.run_id), CheckpointError)
            state.best_model_checkpoint = str(best.path) if best else None
            if best is None:
                state.best_metric = state.best_global_step = None
                if dist.get_rank() == 0:
                    logger.warning("The best checkpoint, %s, is gone. The best from here on takes its place.", path)
                return False
        # Trainer's own restoring would also bring back the old patience.
        saved = state.stateful_callbacks.get(EarlyStoppingCallback.__name__)
        for callback in self._trainer.callback_handler.callbacks if saved else ():
            if isinstance(callback, EarlyStoppingCallback):
                vars(callback).update(saved["attributes"])
                return bool(callback.early_stopping_patience_counter >= callback.early_stopping_patience)
        return False

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        if not (state.global_step and self._trainer.is_in_train):  # Trainer ranks no other evaluation
            return
        sign = 1 if args.greater_is_better else -1
        best = -math.inf if state.best_metric is None else sign * state.best_metric
        if sign * kwargs["metrics"].get(self._metric, math.nan) > best:
            control.should_save, state.best_global_step = True, state.global_step  # also with save_strategy="no"
