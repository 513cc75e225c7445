"""The errors that seqshard raises in place of a wrong result, and what makes their messages short and safe to print."""

import re
from collections.abc import Sequence

BAD_INPUT = 2
"""The command line's exit status for what the user can fix in a recipe, the data or the output folder."""
BULLET = " • "
"""Before each of several mistakes in one message. The command line starts a new line there."""
_MESSAGE_WIDTH, _MOST_LISTED = 900, 20
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|(can't|cannot) allocate memory|_ALLOC_FAILED", re.IGNORECASE)
_WORKER_TRACEBACK = re.compile(r"Caught \w+ in DataLoader worker.*\nseqshard[\w.]+Error: ", re.DOTALL)


class UnsupportedModelError(ValueError):
    """The model cannot be split along the sequence with exact results."""


class BatchError(ValueError):
    """A batch or forward argument is malformed, on this rank or on another."""


class BoundaryError(RuntimeError):
    """What one pipeline stage sent to the next is missing, stale or of the wrong shape."""


class RewardError(ValueError):
    """A reward raised an error or gave no usable number, on this rank or on another."""


class RolloutError(ValueError):
    """An environment or `rollout_func` raised an error or gave what cannot be used, on this rank or on another."""


class EngineError(RuntimeError):
    """An outside engine did not answer, gave a faulty reply or holds other weights than the trainer sent."""


class RecipeError(ValueError):
    """A recipe cannot be run. The message is one line."""


class CheckpointError(ValueError):
    """A checkpoint or model cannot be saved, or a run cannot resume from one."""


class NonFiniteError(FloatingPointError):
    """A step's loss or gradient is NaN or infinite. It is raised on all ranks, before the weights change."""


class RankError(RuntimeError):
    """Another rank has failed, died or hung, so a collective could not end."""


class DataError(ValueError):
    """A data file cannot be used. The message is one line, and names the file."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(without_worker_traceback(message)))


class SampleError(ValueError):
    """One sample cannot be used. Whoever knows the file and line adds them."""

    def __init__(self, fault: str, recipe_hint: str = "", *, remedy: str = "") -> None:
        super().__init__(f"{fault} ({recipe_hint})" if recipe_hint else fault)
        self.fault = fault
        """The message for a user who has no recipe."""
        self.remedy = remedy
        """For a sample that is sound: a sentence that says how to keep it, in place of the advice to remove it."""


class TextOnlyError(SampleError):
    """A sample has an image, a video or audio, and is read for a model that trains on text only."""

    def __init__(self, found: str, otherwise: str = "") -> None:
        remedy = f"Choose a model that takes it: see docs/models.md. {otherwise}".rstrip()
        super().__init__(f"{found}, but seqshard trains this model on text only", remedy=remedy)
        self.found = found


def shortened(text: str, width: int, mark: str = "[...]") -> str:
    """Keeps `width` characters, half from each end. A `{}` in `mark` becomes the number that are left out."""
    start, left_out = width - width // 2, len(text) - width
    return text[:start] + mark.format(left_out) + text[start + left_out :] if left_out > 0 else text


def one_line(message: str) -> str:
    """Control characters are escaped. Of a long message, the start has the place and the end the remedy."""
    characters = shortened(message, _MESSAGE_WIDTH)
    return shortened("".join(one if one.isprintable() else ascii(one)[1:-1] for one in characters), _MESSAGE_WIDTH)


def listed(mistakes: Sequence[str], owner: str) -> str:
    """One line for all the mistakes of `owner`, such as a file."""
    if len(mistakes) == 1:
        return one_line(f"{owner}: {mistakes[0]}")
    shown = [one_line(mistake) for mistake in mistakes[:_MOST_LISTED]]
    more = [f"And {len(mistakes) - len(shown):,} more."] if mistakes[_MOST_LISTED:] else []
    return BULLET.join([one_line(f"{owner} has {len(mistakes):,} mistakes:"), *shown, *more])


def without_worker_traceback(message: str) -> str:
    """torch raises a DataLoader worker's error anew, with the worker's traceback before its message."""
    return _WORKER_TRACEBACK.sub("", message).rstrip("\n")


def reason(error: Exception) -> str:
    """Another library's error, as a few words on one line."""
    return " ".join((getattr(error, "strerror", None) or str(error) or type(error).__name__).split()).rstrip(".")


def first_line(error: BaseException) -> str:
    """Another library's error, to quote within a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """By its words, as most allocators have no class for it. Errors of other kinds may be quoting a sample."""
    says_so = isinstance(error, RuntimeError | OSError) and _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}")
    return isinstance(error, MemoryError) or bool(says_so)
