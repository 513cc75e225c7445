"""The errors that seqshard raises in place of a wrong result."""

import re

BAD_INPUT = 2
"""The command line's exit status for what the user can mend in a recipe, the data or the output folder."""
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|(can't|cannot) allocate memory|_ALLOC_FAILED", re.IGNORECASE)


def first_line(error: BaseException) -> str:
    """Another library's error, to quote within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """By its words, as most allocators have no class for it. Errors of other kinds may be quoting a sample."""
    says_so = isinstance(error, RuntimeError | OSError) and _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}")
    return isinstance(error, MemoryError) or bool(says_so)


class UnsupportedModelError(ValueError):
    """The model cannot be split along the sequence with exact results."""


class BatchError(ValueError):
    """A batch or forward argument is malformed, on this rank or on another."""


class BoundaryError(RuntimeError):
    """What one stage handed to the next is missing, stale or of the wrong shape."""


class RewardError(ValueError):
    """A reward raised an error or gave no usable number, on this rank or on another."""


class CheckpointError(ValueError):
    """A checkpoint or model cannot be saved, or a run cannot resume from one."""


class NonFiniteError(FloatingPointError):
    """A step's loss or gradient is NaN or infinite. It is raised on all ranks, before the weights change."""


class RankError(RuntimeError):
    """Another rank has failed, died or hung, so a collective could not end."""
