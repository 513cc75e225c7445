"""Read samples for supervised fine-tuning: chats, completions, text or token ids. The keys tell the format."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from seqshard.data.document import Document
from seqshard.data.files.json_files import decoded
from seqshard.data.files.records import Record
from seqshard.data.formats.columns import Renamable, as_setting, renamed, shown_keys, with_renamed_turns
from seqshard.data.formats.layouts import in_usual_layout, is_segments, with_usual_names
from seqshard.data.formats.messages import Conversation, read_conversation
from seqshard.data.formats.parts import AUDIO_KEYS, MEDIA_KEYS, PartReader, check_no_other_media
from seqshard.data.formats.reasoning_column import reasoning_notes, with_reasoning
from seqshard.data.formats.suggestions import record_renames, renames_by_name
from seqshard.data.formats.synonyms import (
    CHATS,
    COLUMNS,
    LABELS,
    LAYOUTS,
    REASONING,
    SAMPLE_WEIGHTS,
    is_like_turn,
    present_fields,
)
from seqshard.data.formats.values import (
    alpaca_prompt,
    as_messages,
    check_no_unread_context,
    needs_template,
    text_of,
    turns_of,
)
from seqshard.data.formats.weights import as_number, check_label, check_sample_weight
from seqshard.errors import SampleError, TextOnlyError

_TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKEN_KEYS = ("labels", "attention_mask", "position_ids", "seq_lengths", *_TARGET_MASKS)
FORMATS = {
    "messages": ("messages",),
    "sharegpt": ("conversations",),
    "alpaca": ("instruction", "output"),
    "completion": ("prompt", "completion"),
    "text": ("text",),
    "tokens": ("input_ids",),
}
"""The keys that a sample of each format must have."""
EXPECTED = "messages, conversations, instruction and output, prompt and completion, text, or input_ids"
SIDES = ("chosen", "rejected")
RENAMING = "data.columns renames keys"
NO_TEMPLATE = "goes through no chat template, so its tools, images, videos or system prompt have no place"
_IS_PAIR, _AS_PAIRS = 'it is a pair of "chosen" and "rejected"', "Pairs are for method: dpo or reward."
KEYS = frozenset(
    [
        *(key for keys in (*FORMATS.values(), COLUMNS, *COLUMNS.values()) for key in keys),
        *(old for names in LAYOUTS for old, new in names.items() if new in SIDES),
        *MEDIA_KEYS,
        *("history", "tools", "functions", "chat_template_kwargs", *SIDES, *TOKEN_KEYS),
    ]
)
"""Those that are read wherever they stand."""
_IN_ANY_CASE = KEYS.union(*LAYOUTS, CHATS, LABELS, REASONING, SAMPLE_WEIGHTS, AUDIO_KEYS)
_AS_TEXTS = "If each item of its list is a text of its own, and no turn of a chat, set data.format: text."
_GREETING = "open with the assistant's turn, which is kept as context and not learned: nothing comes before it."


@dataclass(frozen=True)
class Text:
    """Text that goes through no chat template."""

    prompt: str
    learned: str | None
    """None if the model is to write it."""
    context: tuple[tuple[int, int], ...] = ()
    """The spans of `learned` that are not learned after all."""
    notes: tuple[str, ...] = ()

    def targets(self, end: int) -> list[tuple[int, int]]:
        """Spans of the prompt and what follows it, up to `end`."""
        edges = [len(self.prompt) + edge for span in self.context for edge in span]
        spans = zip([len(self.prompt), *edges[1::2]], [*edges[::2], end], strict=True)
        return [(start, stop) for start, stop in spans if start < stop]


Sample = Conversation | Text | Document


class Example(NamedTuple):
    """What a record holds: the samples that stay together, and what is left to do once they are documents.

    A blank record holds no sample.
    """

    format: str
    samples: list[Sample]
    finish: Callable[[list[Document]], list[Document]]


@dataclass(frozen=True)
class Schema:
    """Reads samples for supervised fine-tuning. Its subclasses read pairs and prompts."""

    kind: ClassVar[str] = "samples"
    expected: ClassVar[str] = EXPECTED
    row_size: ClassVar[int | None] = None
    """The documents in a row, where they cannot be packed."""
    too_long: ClassVar[str] = "it has {length:,} tokens, and data.max_length is {limit:,}"
    overlong_rules: ClassVar[tuple[str, ...]] = ("truncate", "split", "drop")
    keeps_empty_cells: ClassVar[bool] = False
    """Whether an empty cell of a CSV file is an empty text, and not an absent key."""

    format: str = "auto"
    columns: dict[str, str] = field(default_factory=dict)
    """From a key of the data to the key that it stands for."""

    def is_sample(self, names: Iterable[str]) -> bool:
        """Of a header, or of a record, whose values then count too."""
        if isinstance(names, dict) and self.format != "text" and is_like_turn(names):
            names = {name: one for name, one in names.items() if name.strip().lower() != "text"}  # what it says
        try:
            if isinstance(names, dict) and self._is_complete(self._fields(names)):
                return True
        except SampleError:
            pass  # it is named when the record is read
        blank = {name.strip().lower(): "" for name in names}
        if isinstance(names, dict) or len(blank) == 1:  # one word may be a title
            return self._is_complete(self._fields(blank, other_layouts=False))
        fields = self._fields(blank)
        may_hold_turns = not fields.keys().isdisjoint({*CHATS, "segments"} - {"input"})
        return self._is_complete(fields | {"messages": ""} if may_hold_turns else fields)

    def example(self, record: Record, vision: bool) -> Example:
        try:
            return self._example(record, vision)
        except SampleError as caught:
            error = caught.worded(self.columns) if isinstance(caught, Renamable) else caught
            is_guessed = self.kind == Schema.kind and self.format == "auto"
            if is_guessed and not isinstance(error, TextOnlyError) and _may_be_texts(record):
                error = SampleError(str(error), remedy=f"{error.remedy} {_AS_TEXTS}".lstrip())
            raise error from None

    def suggestion(self, given: dict[str, Any]) -> str:
        """A sentence with a `data.columns` that would make a sample of this record, or nothing."""
        renames = record_renames(renamed(given, self.columns), self._choices())
        return f"Try {as_setting(renames, self.columns)}." if renames else ""

    def is_blank(self, given: dict[str, Any]) -> bool:
        """Whether it is a row of plain text that has none, as between wikitext's paragraphs."""
        if self.kind != "samples" or self.format not in ("auto", "text", "files"):
            return False
        named = [(name.strip().lower(), value) for name, value in renamed(given, self.columns).items()]
        read = KEYS.union(*LAYOUTS, CHATS) if self.format == "auto" else {"text", *MEDIA_KEYS}
        return "text" in dict(named) and all(_is_empty(value) for name, value in named if name in read)

    def _example(self, record: Record, vision: bool) -> Example:
        try:
            name, sample = self.read(record, vision)
        except SampleError:
            if isinstance(record.fields, dict) and self.is_blank((record.with_nulls or record.fields.copy)()):
                return Example("text", [], with_targets)
            raise
        return Example(name, [sample], with_targets)

    def read(self, record: Record, vision: bool) -> tuple[str, Sample]:
        """The name of its format, and the sample. Without `vision`, one that has an image or video is an error."""
        fields = self._fields_of(record)
        is_pair = all(side in fields for side in SIDES)
        if is_pair and not self._is_complete(fields):
            raise SampleError(_IS_PAIR, remedy=_AS_PAIRS)
        name, sample = self._sample(fields, record, vision)
        check_sample_weight(fields)
        if isinstance(sample, Conversation):
            # Some sets of pairs have the chosen conversation under "messages" too. In others, that is the prompt.
            if is_pair and not (sample.messages and sample.messages[-1]["role"] == "assistant"):
                raise SampleError(_IS_PAIR, remedy=_AS_PAIRS)
            if name in ("messages", "sharegpt") and self.format == "auto":
                _check_no_answer_beside(sample, fields, FORMATS[name][0])
            sample.check_learned()
            answer = [message for message in sample.messages if message["role"] == "assistant"][-1]
            check_label(fields, answer["content"])
            return _chat_or_text(name, with_reasoning(sample, fields, is_last=name in ("alpaca", "completion")))
        check_label(fields, sample.learned if isinstance(sample, Text) and name == "completion" else None)
        if isinstance(sample, Text):
            check_no_other_media(fields, [sample.prompt, sample.learned], is_chat=False)
            notes = reasoning_notes(fields, sample.prompt + (sample.learned or ""), is_needed=name == "completion")
            sample = replace(sample, notes=notes)
        return name, sample

    def _sample(self, fields: dict[str, Any], record: Record, vision: bool) -> tuple[str, Sample]:
        name = self._format(fields, record)
        if name in ("messages", "sharegpt"):
            return name, read_conversation(turns_of(fields, FORMATS[name][0]), fields, vision, record.folder)
        if name == "alpaca":
            turns = alpaca_prompt(fields, PartReader(fields, vision))
            if not (answer := text_of(fields, "output")).strip():
                raise SampleError('its "output" is missing or empty')
            turns.append({"role": "assistant", "content": answer})
            return name, read_conversation(turns, fields, vision, record.folder)
        if name == "completion":
            check_no_unread_context(fields, "a prompt and completion")
        if name == "completion" and (sides := _completion_turns(fields)):
            return name, read_conversation([*sides[0], *sides[1]], fields, vision, record.folder, len(sides[0]))
        lists_media = PartReader(fields, vision, is_chat=False).missing_tags("")
        if lists_media or (name == "completion" and needs_template(fields)):
            raise SampleError(f"it {NO_TEMPLATE}")
        if name == "tokens":
            return name, read_token_ids(fields)
        if name == "text" and is_segments(fields["text"]):
            return name, _segments(fields["text"])
        prompt, learned = "" if name == "text" else text_of(fields, "prompt"), text_of(fields, FORMATS[name][-1])
        if not learned.strip():
            raise SampleError(f'"{FORMATS[name][-1]}" is empty, so it would teach nothing')
        return name, Text(prompt, learned)

    def _is_complete(self, fields: dict[str, Any]) -> bool:
        return any(all(key in fields for key in keys) for keys in FORMATS.values())

    def _choices(self) -> Sequence[Sequence[str]]:
        """The keys to suggest for an unknown layout, in the order of preference."""
        names = ("messages", "alpaca", "text") if self.format in ("auto", "files") else (self.format,)
        return [FORMATS[name] for name in names if name != "tokens"]

    def _unknown(self, record: Record, fault: str, hint: str = RENAMING) -> SampleError:
        """`fault` goes on from the record's keys."""
        given = _given(record)
        fault = f"it has {shown_keys(name for name, value in given.items() if value is not None)}, but {fault}"
        fields = self._fields(given)
        is_known = self.kind != Schema.kind and (Schema()._is_complete(fields) or fields.keys() >= set(SIDES))
        columns = record.with_nulls() if record.with_nulls else given
        empty = [name for name, value in columns.items() if value is None]
        if empty and self.format == "auto" and self._is_complete(self._fields(given | dict.fromkeys(empty, ""))):
            return SampleError(f"it has no value for {shown_keys(empty)}")  # its layout is known
        remedy = "" if is_known else self.suggestion(given)
        return SampleError(fault, "" if remedy else hint, remedy=remedy)

    def _fields_of(self, record: Record) -> dict[str, Any]:
        if isinstance(record.fields, SampleError):
            raise record.fields
        if not (isinstance(record.fields, dict) or _is_bare_chat(record.fields)):
            raise SampleError(f"expected an object with {self.expected}")
        return self._fields(_given(record))

    def _renamed(self, given: Any) -> dict[str, Any]:
        """A bare list of messages has no columns."""
        return renamed(given, self.columns) if isinstance(given, dict) else {}

    def _fields(self, given: dict[str, Any], other_layouts: bool = True) -> dict[str, Any]:
        # Python writes a value that pandas lacks as NaN.
        present = present_fields(self._renamed(given), _IN_ANY_CASE)
        fields = {key: value for key, value in present.items() if not _is_nan(value)}
        fields = with_usual_names(with_renamed_turns(fields, self.columns))
        if other_layouts and not self._is_complete(fields):
            other = in_usual_layout(fields)
            fields = other if self._is_complete(other) or other.keys() >= set(SIDES) else fields
        if {"input", "output"} <= fields.keys() and not fields.keys() & {"prompt", "messages", "conversations"}:
            fields.setdefault("instruction", "")  # to a CSV file, an empty cell is an absent key
        return fields

    def _format(self, fields: dict[str, Any], record: Record) -> str:
        chosen = "text" if self.format == "files" else self.format
        formats = FORMATS if chosen == "auto" else {chosen: FORMATS[chosen]}
        found = [name for name, keys in formats.items() if all(key in fields for key in keys)]
        if len(found) > 1 and _is_empty(fields.get("text", 0)):
            found.remove("text")
        if chosen == "auto" and found == ["text"] and "instruction" in fields:
            found = []  # an Alpaca row without its output, whose text is only a prompt
        if not found:
            for keys in formats.values():
                if len(missing := [key for key in keys if key not in fields]) == 1 and keys[0] not in missing:
                    hint = "prompts alone are for method: ppo or grpo" if keys[0] == "prompt" else ""
                    fault = f'it has "{keys[0]}", but its "{missing[0]}" is missing or empty'
                    if missing[0] not in _names(record) and (renames := renames_by_name(fields, missing[0])):
                        raise Renamable(f"{fault}: its keys are {shown_keys(_given(record))}", renames)
                    raise SampleError(fault, hint)
            wanted = EXPECTED if chosen == "auto" else " and ".join(FORMATS[chosen])
            raise self._unknown(record, f"a sample needs {wanted}")
        if found == ["alpaca", "text"] and text_of(fields, "output").strip() in str(fields["text"]):
            return "alpaca"  # the text is the same sample, written out in some model's prompt
        if len(found) > 1:
            raise SampleError(f"it could be read as {' or as '.join(found)}, and data.format must say which")
        return found[0]


def with_targets(documents: list[Document]) -> list[Document]:
    if not all(document.target_count for document in documents):
        raise SampleError("it has no token to predict, so it would teach nothing")
    return documents


def _is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _is_empty(value: Any) -> bool:
    return value is None or _is_nan(value) or (not value.strip() if isinstance(value, str) else value == [])


def _is_bare_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _may_be_texts(record: Record) -> bool:
    """Whether the JSON reader would have taken a list in it for the samples, if its items named no speaker."""
    if record.unit == "row":
        return False
    values = (
        [one for key, one in record.fields.items() if key not in KEYS]
        if isinstance(record.fields, dict)
        else [record.fields]
    )
    return any(_is_bare_chat(one) and "text" in one[0] and is_like_turn(one[0]) for one in values)


def _given(record: Record) -> dict[str, Any]:
    return record.fields if isinstance(record.fields, dict) else {"messages": record.fields}


def _names(record: Record) -> set[str]:
    """Of its columns, the empty ones too."""
    return {name.strip().lower() for name in (record.with_nulls() if record.with_nulls else _given(record))}


def _check_no_answer_beside(chat: Conversation, fields: dict[str, Any], key: str) -> None:
    """An agent's trace may end with the user's turn too, and its "answer" is then only the one that was expected."""
    is_trace = any(message["role"] == "assistant" for message in chat.messages)
    names = ("response", "completion", *(() if is_trace else ("output", "answer")))
    answers = [name for name in names if not _is_empty(fields.get(name))]
    if answers and chat.messages and chat.messages[-1]["role"] == "user":
        key = next((other for other in COLUMNS.get(key, ()) if other in fields), key)
        renames = {key: "prompt"} | ({} if answers[0] in ("response", "completion") else {answers[0]: "completion"})
        raise Renamable(f'its "{key}" ends with the user\'s turn, and its "{answers[0]}" would be left out', renames)


def _chat_or_text(name: str, chat: Conversation) -> tuple[str, Sample]:
    """Generation never starts from nothing. So ms-swift and xtuner write plain text as one turn of the assistant's."""
    first, *others = chat.messages
    if first["role"] != "assistant" or 0 in chat.unlearned:
        return name, chat
    if others:
        chat = replace(chat, unlearned=chat.unlearned | {0}, notes=(*chat.notes, _GREETING))
        chat.check_learned()
        return name, chat
    if chat.tools or first.keys() & {"tool_calls", "reasoning_content"}:
        raise SampleError(
            "it has only the assistant's turn, which is plain text and has no place for tools or reasoning"
        )
    if not first["content"].strip():
        raise SampleError("its only turn is empty, so it would teach nothing")
    return "text", Text("", first["content"], notes=chat.notes)


def _segments(segments: list[dict[str, Any]]) -> Text:
    """axolotl's texts, each with a label that says whether it is learned."""
    text, context = "", []
    for segment in segments:
        if (label := as_number(segment["label"])) not in (0, 1):
            raise SampleError('"segments" has a "label" that is neither true nor false')
        start, text = len(text), text + text_of(segment, "text")
        context += [] if label else [(start, len(text))]
    if sum(end - start for start, end in context) == len(text):
        raise SampleError('"segments" has no text with a true "label", so it would teach nothing')
    return Text("", text, tuple(context))


def _completion_turns(fields: dict[str, Any]) -> tuple[list[Any], list[Any]] | None:
    """None if both sides are plain text."""
    prompt, completion = (as_messages(fields, key) for key in FORMATS["completion"])
    if prompt is None and completion is None:
        return None
    return (
        [{"role": "user", "content": text_of(fields, "prompt")}] if prompt is None else prompt,
        [{"role": "assistant", "content": text_of(fields, "completion")}] if completion is None else completion,
    )


def read_token_ids(sample: dict[str, Any]) -> Document:
    """A sample that is tokenized already. Its tokens are taken as they are."""
    ids = _integers(sample, "input_ids")
    trained, real = np.ones(len(ids), dtype=bool), _mask(sample, "attention_mask", len(ids))
    if "labels" in sample:
        labels = _integers(sample, "labels", len(ids))
        trained = labels != -100
        if (trained & real & (labels != ids)).any():
            raise SampleError('"labels" must be "input_ids" with -100 where nothing is learned, and not shifted')
    for key in _TARGET_MASKS:
        trained &= _mask(sample, key, len(ids))
    restarts = "position_ids" in sample and (np.diff(_integers(sample, "position_ids", len(ids))[real]) != 1).any()
    if restarts or ("seq_lengths" in sample and len(_integers(sample, "seq_lengths")) > 1):
        raise SampleError("it is several samples packed together, which would attend to each other")
    ids, trained = ids[real], trained[real]
    if len(ids) and not 0 <= ids.min() <= ids.max() < 2**31:
        raise SampleError('"input_ids" has a number that is no token id')
    trained[:1] = False
    return Document(ids.astype(np.int32), trained)


def _mask(sample: dict[str, Any], key: str, length: int) -> NDArray[np.bool_]:
    if key not in sample:
        return np.ones(length, dtype=bool)
    values = _integers(sample, key, length)
    if ((values != 0) & (values != 1)).any():
        raise SampleError(f'"{key}" has a value other than 0 and 1')
    return values == 1


def _integers(sample: dict[str, Any], key: str, length: int | None = None) -> NDArray[np.int64]:
    values = decoded(sample[key], key)
    kinds = {int, bool} if "mask" in key else {int}
    try:
        if not isinstance(values, list) or not set(map(type, values)) <= kinds:
            raise OverflowError
        numbers = np.array(values, dtype=np.int64)
    except OverflowError:
        raise SampleError(f'"{key}" is not a list of integers') from None
    if length not in (None, len(numbers)):
        raise SampleError(f'"{key}" has {len(numbers):,} values, and "input_ids" {length:,}')
    return numbers
