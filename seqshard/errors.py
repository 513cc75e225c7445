"""The errors that seqshard raises in place of a wrong result."""


def first_line(error: BaseException) -> str:
    """Another library's error, to quote within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".")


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
