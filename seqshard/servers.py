"""How a vLLM server is named, which a recipe checks before it imports torch."""

import re
from collections.abc import Iterator
from typing import Any

KEY_VARIABLE = "VLLM_API_KEY"
_URL = re.compile(
    r"https?://([\w-]{1,63}(\.[\w-]{1,63})*|\[[0-9a-fA-F:.]+\])(:(?P<port>\d{1,5}))?(/[\w./~%-]*)?", re.ASCII
)


def server_mistakes(url: Any, weights: str, folder: Any) -> Iterator[str]:
    """Each message starts with a setting's name. None quotes the URL, which may hold a password."""
    if not (found := isinstance(url, str) and _URL.fullmatch(url)) or int(found["port"] or 0) >= 2**16:
        yield f"url must be like http://localhost:8000. An API key goes into the variable {KEY_VARIABLE}."
    if folder is not None and weights == "nccl":
        yield "folder is set, but NCCL needs none. Remove it, or set weights to folder."
