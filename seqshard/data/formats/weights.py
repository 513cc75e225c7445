"""The keys that say what is to be learned. A turn is learned in full or not at all, so other wishes are refused."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from seqshard.data.formats.columns import Unwanted
from seqshard.data.formats.synonyms import LABELS, SAMPLE_WEIGHTS, WEIGHTS, present_fields
from seqshard.errors import SampleError

Weight = tuple[str, bool]
"""A key, and whether it says to learn."""
_OF_ANSWERS_ONLY = ("weight", "loss", "loss_scale")
"""OpenAI and ms-swift read these on the assistant's turns alone."""


def as_number(value: Any) -> float | None:
    """Of a number or a boolean, which a CSV cell holds as text."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float({"true": "1", "false": "0"}.get(text := value.strip().lower(), text))
    return value if isinstance(value, int | float) else None


def popped_weight(fields: dict[str, Any], where: str) -> Weight | None:
    """Of a message or a part. Of several keys, a false one counts."""
    weights = []
    for key in WEIGHTS:
        if key in fields:
            if (number := as_number(fields.pop(key))) not in (0, 1):
                raise SampleError(
                    f'{where} has a "{key}" other than 0 or 1, but all targets weigh the same',
                    remedy="Set it to 1, which learns the turn, or to 0, which keeps it as context.",
                )
            weights.append((key, bool(number)))
    return min(weights, key=lambda weight: weight[1], default=None)


def span_weight(spans: Any, text: Any, key: str, where: str) -> Weight:
    """axolotl learns the characters from `begin_offset` through `end_offset` of the true spans, and no others."""
    ends = ("begin_offset", "end_offset")
    are_spans = isinstance(spans, list) and all(
        isinstance(span, dict) and all(type(span.get(end)) is int for end in ends) for span in spans
    )
    if not are_spans or not isinstance(text, str):
        raise SampleError(f'{where} has a "{key}" that is not a list of spans of its text')
    learned = set[int]()
    for span in spans:
        if (weight := popped_weight(present_fields(span), where)) and weight[1]:
            learned.update(range(len(text))[span[ends[0]] : span[ends[1]] + 1])
    return key, is_learned([(key, bool(learned)), (key, len(learned) == len(text) > 0)], where)


def is_learned(weights: Iterable[Weight | None], where: str) -> bool:
    """Of the assistant's turn whose pieces have these weights."""
    keys = {learns: key for key, learns in (weight or ("", True) for weight in weights)}
    if len(keys) > 1:
        raise SampleError(
            f'{where} has a "{keys[False]}" that leaves out only a part of the assistant\'s turn',
            remedy='Mark the whole turn alike, or give the sample as "input_ids" and "labels".',
        )
    return False not in keys


def context_notes(weights: Iterable[Weight | None], role: str, where: str) -> list[str]:
    """Of a turn that is not the assistant's, and so is never learned."""
    keys = [key for key, learns in filter(None, weights) if learns]
    if asking := [key for key in keys if key not in _OF_ANSWERS_ONLY]:
        raise SampleError(
            f'{where} has a true "{asking[0]}", but only the assistant\'s turns are learned, and it is a {role} turn',
            remedy='Make it false or remove it. To learn all of a chat, give it as "text".',
        )
    return [f'have a true "{key}" on a {role} turn. It counts only on the assistant\'s.' for key in keys]


def check_sample_weight(fields: dict[str, Any]) -> None:
    for key in (*SAMPLE_WEIGHTS, "loss", "train", "training"):
        if (value := fields.get(key)) is None:
            continue
        if key in SAMPLE_WEIGHTS:
            is_odd = any(as_number(one) not in (1, None) for one in (value if isinstance(value, list) else [value]))
        else:
            is_odd = as_number(value) == 0  # any other number is a measurement
        if is_odd:
            raise Unwanted(
                f'its "{key}" is not 1 or true, but all samples are learned alike',
                key,
                "Remove the samples that are not to be learned. To learn the others alike",
            )


def check_label(fields: dict[str, Any], answer: str | None) -> None:
    """KTO marks a bad answer with false or 0. Those may also be a class, which is certain only if the answer says it.

    Plain text has no `answer` for a label to judge.
    """
    for key in LABELS:
        if as_number(label := fields.get(key)) != 0:
            continue
        if key == "label" and (answer is None or answer.strip().rstrip(".").lower() == str(label).strip().lower()):
            continue
        raise Unwanted(
            f'its "{key}" is {str(label).strip().lower()}, which marks a bad answer, but the answer would be learned',
            key,
            f'Keep only the samples whose "{key}" is true. If it is a class, and no verdict on the answer',
        )
