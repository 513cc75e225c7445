"""Give a record the keys of seqshard's own formats, by the table of synonyms. Its other columns stay as they are."""

from typing import Any

from seqshard.data.files.json_files import decoded, decoded_items
from seqshard.data.files.records import or_error
from seqshard.data.formats.synonyms import CHATS, COLUMNS, LAYOUTS, present_fields, role_of
from seqshard.errors import SampleError

Fields = dict[str, Any]
_PROMPTS = ("prompt", "messages", "conversations")
_OF_EACH_SIDE = ("images", "videos", "audios", "tools")


def with_usual_names(given: Fields) -> Fields:
    fields = dict(given)
    for key, others in COLUMNS.items():
        for other in others:
            if other in fields and fields.get(key, "") == "":
                fields[key] = fields[other]
    return fields


def in_usual_layout(fields: Fields) -> Fields:
    """Only for a record that is no sample as it is: beside one, such keys are columns like any other."""
    return _with_chat(_with_other_names(fields))


def is_segments(value: Any) -> bool:
    items = value if isinstance(value, list) and value else [None]
    return all(isinstance(one, dict) and {"label", "text"} <= one.keys() for one in items)


def _with_other_names(given: Fields) -> Fields:
    fields = dict(given)
    if is_segments(segments := or_error(decoded_items, fields.pop("segments", None), "segments")):
        fields["segments"] = segments
    if given.keys() >= {"input", "output"}:
        # That is a sample already, and its "query" may be the SQL that gave the output.
        asks = () if given.keys() & {"context", "response"} else ("query", "question")
        fields = {key: value for key, value in fields.items() if key not in ("segments", "trajectory", *asks)}
    for names in LAYOUTS:
        new = {name: fields.get(old) for old, name in names.items() if old != name}
        if names.keys() <= fields.keys() and not fields.keys() & new:
            fields |= new
    if "rejected" not in fields and fields.keys() >= {"messages", "rejected_response"}:
        # ms-swift's takes the place of all that follows the user's last turn.
        turns = _turns(fields["messages"]) or []
        end = max((at for at, turn in enumerate(turns, 1) if role_of(turn) == "user"), default=0)
        fields |= {"messages": turns[:end], "chosen": turns[end:], "rejected": fields["rejected_response"]}
    for key in _OF_EACH_SIDE:
        if (own := fields.get(f"rejected_{key}")) and own != fields.get(key):
            raise SampleError(f'its "rejected_{key}" differ from its "{key}", so the two answer different prompts')
    return fields


def _with_chat(given: Fields) -> Fields:
    if given.keys() & {*_PROMPTS, "instruction"}:
        return given
    for key in CHATS:
        value, fields = given.get(key), {name: one for name, one in given.items() if name != key}
        if key == "history" and given.keys() & {"question", "answer", "input"}:
            continue  # it is only what came before them
        if key == "input":
            if isinstance(value, str) and isinstance(given.get("output"), str) and not _asks(_turns(value)):
                continue  # a model may be taught to judge a chat's JSON, or to write one
            if isinstance(request := or_error(decoded, value, key), dict) and "messages" in request:
                return fields | present_fields(request)
            if "instructions" in given:
                fields.setdefault("system", given["instructions"])
        if key != "trajectory" and "output" in given:
            if _turns(value) or (key == "input" and value and _turns(given["output"])):
                return fields | {"prompt": value, "completion": given["output"]}
        elif turns := _turns(value):
            return fields | {"messages": turns}
    return given


def _turns(value: Any) -> list[Any] | None:
    turns = or_error(decoded_items, value, "")
    is_chat = isinstance(turns, list) and any(role_of(one) or _is_call(one) for one in turns)
    return turns if is_chat else None


def _asks(turns: list[Any] | None) -> bool:
    return turns is not None and role_of(turns[-1]) != "assistant"


def _is_call(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") == "function_call"
