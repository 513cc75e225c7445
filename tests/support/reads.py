"""How much of its files a lazily loaded model reads."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from seqshard.patches import lazy_loading


@contextmanager
def counted_reads():
    """Counts `bytes` in all, and those of the `largest` piece."""
    count, rows = SimpleNamespace(bytes=0, largest=0), lazy_loading._Saved.__call__

    def counted(*args):
        for piece in rows(*args):
            count.bytes, count.largest = count.bytes + piece.nbytes, max(count.largest, piece.nbytes)
            yield piece

    with patch.object(lazy_loading._Saved, "__call__", counted):
        yield count
