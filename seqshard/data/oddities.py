"""What a text may hold unseen that changes its tokens. It is reported and kept, because it may be meant."""

import unicodedata
from typing import Any


def oddities(fields: dict[str, Any], text: str) -> list[str]:
    values = [value for value in fields.values() if isinstance(value, str)]
    found = {
        "accents or other characters that are not in Unicode's form NFC": not unicodedata.is_normalized("NFC", text),
        "no-break spaces": "\xa0" in text,
        "spaces around a value": any(value[:1] == value[-1:] == " " for value in values),
        "spaces at the end of a line": any(" \n" in value for value in values),
    }
    return [name for name, is_there in found.items() if is_there]
