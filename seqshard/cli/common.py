"""What all commands share."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from seqshard.errors import BAD_INPUT, BULLET


def report(message: str) -> int:
    """Print a user's mistake as one line, or several as a list, and give the exit status for it."""
    print("seqshard:", " ".join(message.splitlines()).replace(BULLET, f"\n {BULLET}"), file=sys.stderr, flush=True)
    return BAD_INPUT


@contextmanager
def quick_imports() -> Iterator[None]:
    """Halves the time that importing the large libraries takes.

    What importing makes lives as long as the process, and the garbage collector would walk it again and again.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
