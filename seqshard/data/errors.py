"""What can be wrong with a data file."""

from seqshard.wording import one_line, without_worker_traceback


class DataError(ValueError):
    """A data file cannot be used. The message is one line, and names the file."""

    def __init__(self, message: str) -> None:
        super().__init__(one_line(without_worker_traceback(message)))


class SampleError(ValueError):
    """One sample cannot be used. Whoever knows the file and line adds them."""

    def __init__(self, fault: str, recipe_hint: str = "") -> None:
        super().__init__(f"{fault} ({recipe_hint})" if recipe_hint else fault)
        self.fault = fault
        """The message for a user who has no recipe."""


def reason(error: Exception) -> str:
    """Another library's error, as a few words on one line."""
    return " ".join((getattr(error, "strerror", None) or str(error) or type(error).__name__).split()).rstrip(".")
