"""Parse JSON within the limits, with errors that a user can act on."""

import json
import re
from typing import Any

from seqshard.data.files.records import MAX_NESTING, repeated
from seqshard.data.files.text_files import check_decoded, is_remark
from seqshard.errors import SampleError

TOO_DEEP = f"this JSON is nested too deeply (the limit is {MAX_NESTING} levels), or holds too long a number"
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


def as_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Two messages or samples that have lost the braces between them would be read as the second alone."""
    if len(fields := dict(pairs)) < len(pairs):
        raise SampleError(f"it has the key {json.dumps(repeated(key for key, _ in pairs))} twice in one object")
    return fields


DECODER = json.JSONDecoder(object_pairs_hook=as_object)


def parse_json(text: str, complaint: str = "this is not one JSON object") -> Any:
    try:
        value = DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise SampleError(f"{complaint} ({syntax_fault(error, f' at column {error.pos + 1}')})") from None
    except SampleError:
        raise
    except (RecursionError, ValueError):
        raise SampleError(TOO_DEEP) from None
    check_parsed(value, text)
    return value


def syntax_fault(error: json.JSONDecodeError, where: str = "") -> str:
    rest = error.doc[error.pos : error.pos + 3]
    if remark := is_remark(rest):
        return f"it has {remark}"
    if rest[:1] in ("]", "}") and error.doc[: error.pos].rstrip().endswith(","):
        return f"it has a comma after the last item{where}"
    return error.msg.removesuffix(" at") + where


def check_parsed(value: Any, text: str) -> None:
    """`value` was parsed from `text`, which rules out most faults without a walk through it."""
    check_decoded(text)
    if isinstance(value, dict | list) and text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            inner = (item for one in level for item in (one.values() if isinstance(one, dict) else one))
            if not (level := [item for item in inner if isinstance(item, (dict, list))]):
                break
        else:
            raise SampleError(TOO_DEEP)
    if _SURROGATE.search(text):
        check_decoded(json.dumps(value, ensure_ascii=False))


def decoded(value: Any, name: str) -> Any:
    """A list or object, which a CSV or Parquet cell may hold as JSON text."""
    if not isinstance(value, str):
        return value
    return parse_json(value, f'"{name}" holds text that is not JSON') if value.strip() else None


def decoded_items(value: Any, name: str) -> Any:
    """A list of objects. The list may be JSON text, or each item, or it may be an object of equally long lists."""
    value = decoded(value, name)
    columns = list(value.values()) if isinstance(value, dict) else []
    if columns and all(isinstance(one, list) and len(one) == len(columns[0]) for one in columns):
        return [dict(zip(value, items, strict=True)) for items in zip(*columns, strict=True)]
    if isinstance(value, list):
        return [decoded(item, name) if isinstance(item, str) and item.startswith("{") else item for item in value]
    return value
