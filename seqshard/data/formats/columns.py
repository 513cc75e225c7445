"""Apply `data.columns`, and write out the setting that would get a record past its error."""

import json
import re
import shlex
from collections.abc import Iterable
from typing import Any

from seqshard.data.files.json_files import decoded_items
from seqshard.data.files.records import or_error
from seqshard.data.formats.synonyms import ROLE_OF, SPEAKER_OF, content_of, keys_of, role_of, speaker_of
from seqshard.errors import SampleError

Renames = dict[str, str]
_WITH_TURNS = ("messages", "conversations", "conversation", "prompt", "completion", "chosen", "rejected")


class Renamable(SampleError):
    """`data.columns` gets past it. The schema, which knows the renames in force, has it worded."""

    def __init__(self, fault: str, renames: Renames, lead: str = "Try", may_be_damaged: bool = False) -> None:
        super().__init__(fault)
        self._renames, self._lead, self._may_be_damaged = renames, lead, may_be_damaged

    def worded(self, in_force: Renames) -> SampleError:
        advice = f"{self._lead} {as_setting(self._renames, in_force)}"
        if self._may_be_damaged:
            return SampleError(self.fault, advice[0].lower() + advice[1:])
        return SampleError(self.fault, remedy=f"{advice}.")


class Unwanted(Renamable):
    """A column that cannot be honoured. Under another name it is ignored."""

    def __init__(self, fault: str, key: str, condition: str) -> None:
        super().__init__(fault, {key: f"unused_{key}"}, f"{condition}, set")


def shown_keys(names: Iterable[str]) -> str:
    return ", ".join(json.dumps(name[:40], ensure_ascii=False) for name in list(names)[:8]) or "no value"


def renamed(given: dict[str, Any], columns: Renames) -> dict[str, Any]:
    if not columns:
        return given
    new_names = {old.lower(): new.lower() for old, new in columns.items()}
    moved = {new_names[old]: value for key, value in given.items() if (old := key.strip().lower()) in new_names}
    taken = new_names.keys() | new_names.values()
    return {key: value for key, value in given.items() if key.strip().lower() not in taken} | moved


def with_renamed_turns(fields: dict[str, Any], columns: Renames) -> dict[str, Any]:
    """The keys and the role of a turn are renamed only if it is no message without that."""
    columns = {old.lower(): new.lower() for old, new in columns.items()}
    if not (columns := {old: new for old, new in columns.items() if new in ("role", "content", *ROLE_OF, *SPEAKER_OF)}):
        return fields
    changed: dict[str, Any] = {}
    for key in fields.keys() & _WITH_TURNS:
        if isinstance(turns := or_error(decoded_items, fields[key], key), list):
            new = [_renamed_turn(turn, columns) for turn in turns]
            changed |= {key: new} if new != turns and (key in _WITH_TURNS[:3] or all(map(role_of, new))) else {}
    return fields | changed


def _renamed_turn(turn: Any, columns: Renames) -> Any:
    if not isinstance(turn, dict) or (role_of(turn) and content_of(turn) is not None):
        return turn
    turn = keys_of(turn)
    names = {key.strip().lower() for key in turn}
    turn = renamed(turn, {old: new for old, new in columns.items() if old in names})
    if not role_of(turn) and (role := columns.get(str(speaker_of(turn)).strip().lower())) in ROLE_OF:
        turn = turn | {"role" if "role" in turn else "from": role}
    return turn


def as_setting(renames: Renames, in_force: Renames) -> str:
    """As it is typed on the command line and in a recipe. It replaces the renames in force, so it holds them."""
    sources = {new.lower(): old for old, new in in_force.items()}
    added = {sources.get(old.strip().lower(), old.strip()): new for old, new in renames.items()}
    columns = {old: new for old, new in in_force.items() if new not in added.values()} | added

    def quoted(name: str) -> str:
        return name if name.isidentifier() and name.lower() != "null" else json.dumps(name, ensure_ascii=False)

    recipe = "columns: {" + ", ".join(f"{quoted(old)}: {quoted(new)}" for old, new in columns.items()) + "}"
    if re.search(r"""[,:{}'"]""", "".join([*columns, *columns.values()])):
        return f"data.columns in a recipe, as {recipe}"
    override = "data.columns=" + ",".join(f"{old}:{new}" for old, new in columns.items())
    override = override if re.fullmatch(r"[\w.=:,-]+", override) else shlex.quote(override)
    return f"{override} (in a recipe, {recipe})"
