"""`compute_metrics` and `predict()`, for a `preprocess_logits_for_metrics` that only takes the logits' argmax.

That function is given a stand-in for the logits, which knows the predicted ids. Any other use of it raises, so no
metric is ever computed from made-up values.
"""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import EvalPrediction, Trainer
from transformers.trainer_pt_utils import EvalLoopContainer
from transformers.trainer_utils import denumpify_detensorize

from seqshard.loss.labels import IGNORE_INDEX
from seqshard.parallel.sync import from_all_ranks
from seqshard.patches.structure import output_vocabulary, transformers_model
from seqshard.trainer.integrations import is_sft_trainer
from seqshard.trainer.sharding.base import Batch

_REMEDY = (
    "For the predicted ids, pass preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1). "
    "For log-probs or entropy, call model(..., output_log_probs=True, output_entropy=True)."
)
_DESCRIPTIONS = ("device", "dtype", "ndim", "shape", "dim", "size", "__len__")
_COPIES = ("clone", "contiguous", "detach", "float")


class _NeedsLogitsError(ValueError):
    pass


class _Logits(Tensor):
    """Has the logits' shape, and holds only each position's predicted id."""

    ids: Tensor

    @classmethod
    def of(cls, ids: Tensor, vocabulary: int) -> "_Logits":
        logits = torch.full((), torch.nan, device=ids.device).expand(*ids.shape, vocabulary).as_subclass(cls)
        logits.ids = ids
        return logits

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = (func.__self__ if func.__name__ == "__get__" else func).__name__, dict(kwargs or {})
        logits, *rest = args or (kwargs.pop("input", None),)
        if isinstance(logits, cls):
            with torch._C.DisableTorchFunctionSubclass():
                if name in _DESCRIPTIONS:
                    return func(*args, **kwargs)
                if name in _COPIES:
                    return logits
                if name == "cpu":
                    return cls.of(logits.ids.cpu(), logits.shape[-1])
                if name == "argmax":
                    return logits._argmax(*rest, **kwargs)
                if name == "__getitem__":
                    return logits._positions(*rest)
        _refuse(f"uses {name} of the logits")

    def _argmax(self, dim: int | None = None, keepdim: bool = False, axis: int | None = None) -> Tensor:
        if (axis if dim is None else dim) not in (-1, self.ids.ndim):
            _refuse("takes an argmax that is not over the vocabulary")
        return (self.ids[..., None] if keepdim else self.ids).clone()

    def _positions(self, index: Any) -> "_Logits":
        parts = index if isinstance(index, tuple) else (index,)
        axes = sum(map(_axes_taken, parts))
        if axes > self.ids.ndim or any(part is ... for part in parts[:-1]):  # the last part is the vocabulary's
            *leading, last = parts
            if not (last is ... or (isinstance(last, slice) and last == slice(None))):
                _refuse("picks a part of the vocabulary")
            parts = tuple(leading)
        return self.of(self.ids[..., None][(*parts, slice(None))][..., 0], self.shape[-1])


def _axes_taken(index: Any) -> int:
    if index is None or index is ...:
        return 0
    if isinstance(index, slice):
        return 1
    values = torch.as_tensor(index)
    return values.ndim if values.dtype == torch.bool else 1


def _refuse(deed: str) -> NoReturn:
    raise _NeedsLogitsError(
        f"preprocess_logits_for_metrics {deed}, but seqshard builds no logits, only each position's argmax. {_REMEDY}"
    )


def _preprocessed(preprocess: Callable[..., Any], ids: Tensor, labels: Any, vocabulary: int) -> Any:
    result = preprocess(_Logits.of(ids, vocabulary), labels)
    if any(isinstance(leaf, _Logits) for leaf in tree_leaves(result)):
        _refuse("returns logits")
    return result


def check_predictions(trainer: Any, user: str) -> None:
    """Whether `user` can be served. It tries the function on a batch of no rows, so as to refuse before any step."""
    if trainer.preprocess_logits_for_metrics is None:
        raise ValueError(f"{user} would get logits, which seqshard never builds. {_REMEDY}")
    owner = next(cls for cls in type(trainer).__mro__ if "prediction_step" in vars(cls))
    if owner is not Trainer and not is_sft_trainer(owner):
        raise ValueError(
            f"{user} would not get the results of {owner.__name__}.prediction_step, which seqshard does not call. "
            "Remove that method, or compute the metrics in a callback."
        )
    if "loss" in trainer.args.include_for_metrics:
        raise ValueError(
            'include_for_metrics has "loss", but a forward\'s loss covers the batches of all replicas, so no sample '
            "has its own. Remove it; the metrics have the mean over all targets."
        )
    ids = torch.zeros(0, 2, dtype=torch.long, device=trainer.args.device)
    try:
        _preprocessed(trainer.preprocess_logits_for_metrics, ids, ids.clone(), _vocabulary(trainer))
    except _NeedsLogitsError:
        raise
    except Exception:  # it need not work without rows, and each real batch is checked too
        return


def _vocabulary(trainer: Any) -> int:
    return output_vocabulary(transformers_model(trainer.model).config)


class Predictions:
    """Of one evaluation. Every rank sees the batches of all replicas, in the order that one process would."""

    def __init__(self, trainer: Any, *, keeps_all: bool) -> None:
        check_predictions(trainer, "predict()" if keeps_all else "compute_metrics")
        self._trainer, args = trainer, trainer.args
        self._with_inputs = "inputs" in args.include_for_metrics
        self._by_batch = args.batch_eval_metrics and trainer.compute_metrics is not None
        self._keeps_all = keeps_all or not self._by_batch
        self._kept = {
            name: EvalLoopContainer(args.eval_do_concat_batches, padding_index=IGNORE_INDEX)
            for name in ("predictions", "label_ids", "inputs")
        }
        self._waiting: EvalPrediction | None = None
        """Only the next batch shows that this one is not the last."""

    def add(self, batch: Batch, ids: Tensor | None) -> None:
        """This replica's. `ids` is None on a stage before the last. Every rank must make this call."""
        trainer, own = self._trainer, None
        if ids is not None and ids.numel() and trainer.mesh.sp_rank == 0:
            wanted = [*trainer.label_names, *([trainer.model.main_input_name] if self._with_inputs else ())]
            names = batch if self._with_inputs and self._by_batch else filter(batch.__contains__, wanted)
            own = send_to_device(({name: batch[name] for name in names}, ids), "cpu")
        for theirs in filter(None, from_all_ranks(own)):
            self._add_batch(*send_to_device(theirs, trainer.args.device))

    def _add_batch(self, batch: Batch, ids: Tensor) -> None:
        trainer, names = self._trainer, self._trainer.label_names
        if not names or any(batch.get(name) is None for name in names):
            raise ValueError(
                f"label_ids come from label_names, which is {names}, but a batch does not have them all. "
                "Set label_names to the collator's key for the labels."
            )
        labels = tuple(batch[name] for name in names) if names[1:] else batch[names[0]]
        predictions = _preprocessed(trainer.preprocess_logits_for_metrics, ids, labels, _vocabulary(trainer))
        if self._keeps_all:
            parts = {"predictions": predictions, "label_ids": labels}
            if self._with_inputs and not self._by_batch:
                parts["inputs"] = batch[trainer.model.main_input_name]
            for name, values in parts.items():
                self._kept[name].add(values)
                self._kept[name].to_cpu_and_numpy()
        if self._by_batch:
            if self._waiting is not None:
                trainer.compute_metrics(self._waiting, compute_result=False)
            inputs: Any = batch if self._with_inputs else None
            self._waiting = EvalPrediction(predictions, labels, inputs)

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: kept.get_arrays() for name, kept in self._kept.items()}

    def metrics(self) -> dict[str, Any]:
        if (compute := self._trainer.compute_metrics) is None:
            return {}
        if self._by_batch:
            return denumpify_detensorize(compute(self._waiting, compute_result=True) or {})
        return denumpify_detensorize(compute(EvalPrediction(**self.arrays())))
