"""The teacher of a distillation: whether its tokens are the student's, and its forward."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoTokenizer, PreTrainedConfig

from seqshard.errors import BatchError
from seqshard.loss.distillation import Divergence
from seqshard.notices import say_once
from seqshard.parallel.sync import raise_on_all_ranks
from seqshard.patches.arguments import LABELS, ROUTED_EXPERTS
from seqshard.patches.batch import vision_arguments, vision_of
from seqshard.patches.distillation import TEACHER_ARGUMENT, Distillation
from seqshard.patches.routers import ROUTER_FLAG
from seqshard.patches.structure import is_classifier, output_vocabulary, transformers_model
from seqshard.patches.vision.encoder import KINDS_ARGUMENT
from seqshard.trainer.methods.frozen import FrozenModel
from seqshard.trainer.output.model_files import model_folder
from seqshard.trainer.sharding.base import Batch
from seqshard.trainer.trainer import Trainer

_OF_THE_STUDENT = frozenset((*LABELS, ROUTED_EXPERTS, "use_cache"))
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Teacher:
    """Parallelized and sharded as the student is. Every rank must make each call."""

    def __init__(self, model: nn.Module, tokenizer: Any, trainer: Trainer, divergence: Divergence) -> None:
        inner, student = transformers_model(model), transformers_model(trainer.model)
        if is_classifier(inner):
            raise ValueError(f"teacher is a {type(inner).__name__}, which predicts no tokens. Pass a language model.")
        with raise_on_all_ranks(ValueError):
            _check_tokens(inner.config, tokenizer, student.config, trainer.processing_class)
        self._frozen, self._trainer, self._divergence = FrozenModel(model, trainer, "the teacher"), trainer, divergence
        self.model = self._frozen.model
        # A student that takes images has the kinds of tokens in every batch.
        self._left_out = _OF_THE_STUDENT | ({KINDS_ARGUMENT} - vision_arguments(inner))
        vision, size = vision_of(inner), output_vocabulary(student.config)
        placeholders = [one for one in (vision.placeholders if vision else ()) if one < size]
        self.unreadable = [*placeholders, *range(output_vocabulary(inner.config), size)]
        """The ids that the student must not sample."""

    def __call__(self, batches: Sequence[Batch]) -> list[Distillation]:
        """What the student's forward of each batch needs."""
        sharding = self._trainer.sharding
        is_gathered = sharding.is_sharded and not sharding.is_on_each_rank
        distillations = [Distillation(self._divergence, copies_head=is_gathered) for _ in batches]
        own = [
            {name: value for name, value in batch.items() if name not in self._left_out}
            | {ROUTER_FLAG: False, TEACHER_ARGUMENT: distillation}
            for batch, distillation in zip(batches, distillations, strict=True)
        ]
        with _blaming_the_teacher():
            sharding.run_forwards(self.model, own, lambda batch: self._frozen(self._trainer._prepare_inputs(batch)))
        return distillations


@contextmanager
def _blaming_the_teacher() -> Iterator[None]:
    try:
        yield
    except BatchError as error:
        raise BatchError(f"The teacher cannot read a batch. {error}") from None


def token_difference(teacher: PreTrainedConfig, its_tokenizer: Any, student: PreTrainedConfig, own: Any) -> str | None:
    """Why the teacher's ids do not mean what the student's do, or None. Either tokenizer may be a processor."""
    its_tokenizer, own = (getattr(one, "tokenizer", one) for one in (its_tokenizer, own))
    theirs, ours = its_tokenizer.get_vocab(), own.get_vocab()
    if differing := theirs.items() ^ ours.items():
        token = min(differing, key=lambda item: item[::-1])[0]
        there, here = (f"id {ids[token]}" if token in ids else "no id" for ids in (theirs, ours))
        return f"{token!r} has {there} in the teacher's tokenizer, and {here} in the student's"
    sizes = output_vocabulary(teacher), output_vocabulary(student)
    # Gemma 3's text models lack the row of an added token that its other models have.
    if sizes[0] != sizes[1] and min(sizes) < own.vocab_size:
        return (
            f"the teacher predicts {sizes[0]:,} ids and the student {sizes[1]:,}, which differ by more than padding, "
            f"as the tokenizer has {own.vocab_size:,}"
        )
    return None


def _check_tokens(teacher: PreTrainedConfig, its_tokenizer: Any, student: PreTrainedConfig, own: Any) -> None:
    if own is not None and its_tokenizer is None:
        its_tokenizer = _saved_tokenizer(str(teacher.name_or_path))
    if own is not None and its_tokenizer is not None:
        if difference := token_difference(teacher, its_tokenizer, student, own):
            raise ValueError(
                f"The two models are compared id by id, but {difference}. Choose a teacher with the student's "
                "tokenizer, or if you have changed the teacher's too, pass that as teacher_tokenizer."
            )
        return
    missing = "processing_class" if own is None else "teacher_tokenizer"
    if (sizes := (output_vocabulary(teacher), output_vocabulary(student)))[0] != sizes[1]:
        raise ValueError(
            f"The teacher predicts {sizes[0]:,} ids and the student {sizes[1]:,}. Only their tokenizers can show that "
            f"the difference is padding, so pass {missing}."
        )
    say_once(f"The teacher's ids are taken to mean what the student's do. Pass {missing} to have that checked.")


def _saved_tokenizer(name: str) -> Any:
    """The one beside the teacher's weights, if there is one. It needs no network."""
    folder = model_folder(name) if name else None
    if folder is None or not any(Path(folder, file).is_file() for file in _TOKENIZER_FILES):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"The tokenizer in {folder} cannot be loaded. Pass it as teacher_tokenizer.") from error
