"""Guess what the keys of an unknown layout stand for. A guess is only ever offered, as a `data.columns` to try."""

import re
from collections.abc import Sequence
from typing import Any

from seqshard.data.files.json_files import decoded_items
from seqshard.data.files.records import or_error
from seqshard.data.formats.columns import Renames
from seqshard.data.formats.synonyms import MESSAGE_KEYS, ROLE_OF, content_of, inverted, is_round, keys_of, role_of

_LIKE = {
    "system": r"system",
    "rejected": r"reject|non_?pref|dispref|bad|wors|los[ei]|negative",
    "chosen": r"chosen|accept|pref|good|be(tter|st)|win|positive",
    "output": r"output|answer|response|completion|solution|reply|summary|target|generation|assistant",
    "instruction": r"instruct|question|query|problem|prompt|input|article|user|human",
    "input": r"^(context|passage|article)$",
    "role": r"role|speaker|author|sender|who",
    "content": r"content|text|utterance|message|body",
}
"""What a name may have in it, if it stands for this key. The first that fits counts."""
_LIKE |= {"completion": _LIKE["output"], "prompt": _LIKE["instruction"], "text": _LIKE["content"]}
_METADATA = re.compile(r"(^|[\W_])(id|idx|index|uuid|url|date|timestamp|source|split|title|lang|language)$|^unnamed")


def record_renames(fields: dict[str, Any], choices: Sequence[Sequence[str]]) -> Renames:
    """For the first of the `choices` of keys that the record's columns can fill."""
    lists = {name: turns for name, value in fields.items() if (turns := _objects(value, name))}
    chats = {name: turns for name, turns in lists.items() if all(map(_is_known, turns)) or turn_renames(turns)}
    texts = {name: one for name, one in fields.items() if name not in lists and isinstance(one, str) and one.strip()}
    is_prose = any(_is_like(name, "text") and not _is_like(name, "input") for name in texts) and not any(
        _is_like(name, key) for name in texts for key in ("instruction", "output")
    )
    for keys in choices:
        if is_prose and "output" in keys and ("text",) in choices:
            continue  # its other columns are metadata, such as a path or an author
        if keys[0] in ("messages", "conversations"):
            found = _assigned(chats, keys)
        elif keys[0] == "text":  # a lone question is a prompt
            found = _assigned({name: one for name, one in texts.items() if not _is_like(name, "prompt")}, keys)
        else:
            answers = {name: one for name, one in fields.items() if type(one) is int and _is_like(name, "output")}
            pool = texts | answers | (chats if "chosen" in keys else {})
            found = _assigned(pool, keys, ("system", "input") if "instruction" in keys else ())
        if found:
            found = {name: "prompt" if key == "instruction" and name in chats else key for name, key in found.items()}
            return found | turn_renames([turn for name in found for turn in chats.get(name, ())])
    return {}


def renames_by_name(fields: dict[str, Any], key: str) -> Renames:
    """For the one key that a record lacks. Any other column may be only metadata, on a damaged line."""
    like = {name: value for name, value in fields.items() if _is_like(name, key) and type(value) in (str, int, list)}
    return _assigned(like, (key,)) or {}


def turn_renames(turns: list[Any]) -> Renames:
    """With which these would be messages or rounds. Of two unknown speakers, the first is taken for the user."""
    names = inverted(MESSAGE_KEYS)
    given = [{names.get(key, key): value for key, value in keys_of(turn).items()} for turn in turns]
    if not (odd := next((one for one in given if not _is_known(one)), None)):
        return {}
    texts = {key: value for key, value in odd.items() if isinstance(value, str)}
    speakers = {key: dict.fromkeys(str(one.get(key, "")).strip().lower() for one in given) for key in texts}
    by_name = [key for key in texts if _is_like(key, "role") or speakers[key].keys() & ROLE_OF.keys()]
    # Else a speaker is told by a short name, beside one longer text.
    by_length = [key for key in texts if all(len(name.split()) == 1 for name in speakers[key])]
    is_round_like = any(_is_like(key, "output") for key in texts) and any(_is_like(key, "prompt") for key in texts)
    role = "role" if "role" in texts else next(iter(by_name + by_length * (not is_round_like)), None)
    if role is None:
        found = _assigned(texts, ("instruction", "output"), ("system",)) or {}
        return {name: "input" if key == "instruction" else key for name, key in found.items() if name != "input"}
    others = {key: value for key, value in odd.items() if key != role and _is_content(value)}
    content = _assigned(others, ("content",)) if "content" in others or "content" not in odd else None
    unknown = [speaker for speaker in speakers[role] if speaker not in ROLE_OF]
    free = [one for one in ("user", "assistant") if one not in map(ROLE_OF.get, speakers[role])]
    if content is None or len(unknown) > len(free) or not all(unknown):
        return {}
    return ({} if role == "role" else {role: "role"}) | content | dict(zip(unknown, free, strict=False))


def _assigned(pool: dict[str, Any], needed: Sequence[str], optional: Sequence[str] = ()) -> Renames | None:
    """A column for each `needed` key: by its name, or else the longest in their order. None if there are too few."""
    spare = [name for name in pool if name.strip() and not _METADATA.search(name.lower())]
    spare += ["source"] * (pool.keys() >= {"source", "target"})
    found = {name: name for name in (*needed, *optional) if name in pool and name != "input"}
    for key in _LIKE:
        if key in (*needed, *optional) and key not in found.values():
            like = [name for name in spare if name not in found and _is_like(name, key)]
            like.sort(key=lambda name: (_is_like(name, "input"), -len(str(pool[name]))))
            found |= {like[0]: key} if like else {}
    missing = [key for key in needed if key not in found.values()]
    # Only a name tells which response is the better one.
    if len(spare := [name for name in spare if name not in found]) < len(missing) or {"chosen", "rejected"} & {
        *missing
    }:
        return None
    longest = sorted(spare, key=lambda name: -len(str(pool[name])))[: len(missing)]
    found |= dict(zip((name for name in spare if name in longest), missing, strict=True))
    return {name: found[name] for name in pool if found.get(name, name) != name}


def _is_like(name: str, key: str) -> bool:
    return bool(re.search(_LIKE[key], name.lower()))


def _is_content(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and all("type" in keys_of(part) for part in value))


def _is_known(turn: dict[str, Any]) -> bool:
    return is_round(turn) or bool(role_of(turn) and (content_of(turn) is not None or "tool_calls" in turn))


def _objects(value: Any, name: str) -> list[dict[str, Any]] | None:
    if isinstance(value, str) and not value.lstrip().startswith("["):
        return None
    items = or_error(decoded_items, value, name)
    is_sound = isinstance(items, list) and all(isinstance(or_error(keys_of, one), dict) for one in items)
    return items if is_sound and all(isinstance(item, dict) for item in items) else None
