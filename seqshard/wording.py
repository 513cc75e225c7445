"""Make a message safe to print, whatever a file or another library put into it."""

import re

_START, _END = 600, 300
_WORKER_TRACEBACK = re.compile(r"Caught \w+ in DataLoader worker.*\nseqshard[\w.]+Error: ", re.DOTALL)


def without_worker_traceback(message: str) -> str:
    """torch raises a DataLoader worker's error anew, with the worker's traceback before its message."""
    return _WORKER_TRACEBACK.sub("", message).rstrip("\n")


def one_line(message: str) -> str:
    """Control characters are escaped. Of a long message, the start has the place and the end the remedy."""
    return _shortened("".join(one if one.isprintable() else ascii(one)[1:-1] for one in _shortened(message)))


def _shortened(text: str) -> str:
    return f"{text[:_START]}[...]{text[-_END:]}" if len(text) > _START + _END + len("[...]") else text
