"""The kinds of value that a setting may have, and the base of a section of settings."""

import json
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator, model_validator

GPUS_PER_NODE = 8
"""The default of `seqshard plan`, whose command an out-of-memory error spells out."""
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_RULES = {"path_type": "should be a path", "int_parsing_size": "should be a smaller number"}
"""Where pydantic's own words give no rule."""
_RANGE = r"([0-9]{1,9})\s*[:,]\s*([0-9]{1,9})"
# The surrogates above these stand for the bytes of a file name that is not UTF-8.
_IN_NO_NAME = re.compile("[\x00-\x1f\ud800-\udc7f\udd00-\udfff]")


def parsed(value: Any) -> Any:
    """For a setting that no key gives a type: text that spells a number, a switch, a list or a mapping becomes one."""
    if isinstance(value, list):
        return [parsed(item) for item in value]
    if isinstance(value, dict):
        return {key: parsed(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if value[:1] + value[-1:] in ("[]", "{}"):
        with suppress(yaml.YAMLError, RecursionError):
            if "&" not in value:  # with aliases, a line can stand for billions of values
                return parsed(yaml.load(value, yaml.BaseLoader))
    for number in (int, float):
        with suppress(ValueError, OverflowError):
            if math.isfinite(result := number(value)):
                return result
    return {**SWITCHES, "null": None}.get(value.lower(), value)


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _switch_or_share(value: Any) -> Any:
    """As text, `1` is a share and `true` a switch, which leaves the last layer out."""
    word = str(value).strip().lower()
    if word in SWITCHES:
        return SWITCHES[word]
    with suppress(ValueError):
        if 0 <= float(word) <= 1:
            return float(word)
    raise ValueError("should be true, false or a share from 0 to 1")


def _split_at_commas(value: Any) -> Any:
    return re.findall(r"[^\s,\[\]'\"]+", value) if isinstance(value, str) else value


def _split_if_listed(value: Any) -> Any:
    """For texts that may hold brackets and spaces. `[PAD]` is one, and an override gives several as `[a, b]`."""
    if not isinstance(value, str):
        return value
    if not re.fullmatch(r"\[.*\]", value) or re.fullmatch(r"\[/?[A-Z0-9_]+\]", value):
        return [value]
    parts = re.findall(r"""\s*('[^']*'|"[^"]*"|[^,]+)""", value[1:-1])
    return [part[1:-1] if part[0] == part[-1] in "'\"" else part.strip() for part in parts]


def _with_escapes(value: Any) -> Any:
    """An override writes a line break as JSON does, in a list."""
    if isinstance(value, str) and re.match(r'\[\s*"', value):
        with suppress(ValueError):
            return json.loads(value)
    return value


def _pairs(value: Any) -> Any:
    """An override gives a mapping as `a:b,c:d`."""
    if not isinstance(value, str):
        return value
    pairs = [[name.strip(" '\"") for name in pair.split(":")] for pair in value.strip("{}").split(",")]
    if any(len(pair) != 2 or not all(pair) for pair in pairs):
        raise ValueError("should be pairs of names, as in question:instruction,answer:output")
    if len({old for old, _ in pairs}) < len(pairs):
        raise ValueError("should give each column one new name")
    return dict(map(tuple, pairs))  # type: ignore[arg-type]


def _ranges(value: Any) -> Any:
    """As text they are `[[0, 22], [22, 43]]`, `[0, 22), [22, 43)` or `0:22,22:43`, or a list of such parts."""
    if isinstance(value, list) and value and all(isinstance(part, str) for part in value):
        value = ",".join(value)
    if not isinstance(value, str):
        return value
    if not re.fullmatch(rf"[\s\[(]*{_RANGE}([\s\])]*,[\s\[(]*{_RANGE})*[\s\])]*", value):
        raise ValueError("should be a start and a stop for each stage, as in 0:22,22:43")
    return re.findall(_RANGE, value)


def _in_lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def by_path(value: Any) -> Any:
    """`{a: {b: 1}}` and `{a.b: 1}` are the same."""
    if not isinstance(value, dict):
        raise ValueError("should have keys under it, which an override adds after a dot")
    paths: dict[str, Any] = {}
    for key, inner in value.items():
        is_section = isinstance(inner, dict) and inner
        paths |= {f"{key}.{path}": one for path, one in by_path(inner).items()} if is_section else {str(key): inner}
    return paths


RopeScaling = Annotated[Literal["yarn", "linear", "dynamic"], BeforeValidator(_in_lower_case)]
Quantization = Annotated[Literal["nf4", "int8"], BeforeValidator(_in_lower_case)]
Sharding = Annotated[Literal["ddp", "fsdp2", "hsdp", "zero1", "zero2", "zero3"], BeforeValidator(_in_lower_case)]
ConfigKeys = Annotated[dict[str, Any], BeforeValidator(by_path)]
Renames = Annotated[dict[str, str], BeforeValidator(_pairs)]
Names = Annotated[list[str], BeforeValidator(_split_at_commas), Field(min_length=1)]
Texts = Annotated[list[str], BeforeValidator(_split_if_listed), Field(min_length=1)]
FreeTexts = Annotated[Texts, BeforeValidator(_with_escapes)]
Count = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=1, lt=2**63)]
CountOrZero = Annotated[int, BeforeValidator(_not_a_switch), Field(ge=0, lt=2**63)]
Ranges = Annotated[list[tuple[CountOrZero, CountOrZero]], BeforeValidator(_ranges)]
Amount = Annotated[float, BeforeValidator(_not_a_switch), Field(ge=0, allow_inf_nan=False)]
Positive = Annotated[Amount, Field(gt=0)]
Fraction = Annotated[Amount, Field(le=1)]
SwitchOrShare = Annotated[bool | float, BeforeValidator(_switch_or_share)]
Number = Annotated[float, BeforeValidator(_not_a_switch), Field(allow_inf_nan=False)]
Numbers = Annotated[list[Number], BeforeValidator(_split_at_commas)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)
    free_texts: ClassVar[tuple[str, ...]] = ()
    """The settings that hold no names, and so may be blank or have line breaks."""

    @model_validator(mode="before")
    @classmethod
    def _in_own_spelling(cls, keys: Any) -> Any:
        """A keyword may be in any case, a section may have no keys under it, and an empty text is null."""
        if not isinstance(keys, dict):
            return keys
        keys = dict(keys)
        for key in keys.keys() & cls.model_fields.keys():
            kind = cls.model_fields[key].annotation
            if isinstance(keys[key], str) and not keys[key]:
                keys[key] = None  # as a path, it would be the working directory
            if get_origin(kind) is Literal and isinstance(keys[key], str | bool):  # or true would pass for 1
                given = str(keys[key])
                keys[key] = {str(word): word for word in get_args(kind)}.get(given.strip().lower(), given)
            elif keys[key] is None and isinstance(kind, type) and issubclass(kind, Section):
                keys[key] = {}
        return keys

    @field_validator("*")
    @classmethod
    def _names_something(cls, value: Any, info: ValidationInfo) -> Any:
        if info.field_name in cls.free_texts:
            return value
        for name in value if isinstance(value, list | tuple) else [value]:
            if isinstance(name, str | Path) and (not str(name).strip() or _IN_NO_NAME.search(str(name))):
                raise ValueError("should have no blank name, line break or other control character")
        return value


def broken_rule(error: Any) -> str:
    """One of pydantic's errors, as the end of a sentence: "should be a number"."""
    return _RULES.get(error["type"]) or error["msg"].removeprefix("Value error, ").removeprefix("Input ")
