"""The process group's store, for messages between ranks that cannot meet in a collective."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

_ANSWER_SECONDS = 3.0


class Store:
    """No call hangs. Without a launcher the store lives in rank 0, which does not answer while it is stopped."""

    def __init__(self, prefix: str | None = None) -> None:
        """Without a `prefix`, it is gone from the start."""
        self._client: Any = prefix and dist.PrefixStore(prefix, dist.group.WORLD.get_group_store())  # type: ignore[union-attr]
        self._unanswered: threading.Thread | None = None

    @property
    def is_gone(self) -> bool:
        return self._client is None

    def close(self) -> None:
        self._client = None

    def connect_apart(self) -> None:
        """Takes a client of its own, as the rank locks the shared one while a new group connects."""
        # To connect to a store that is gone would take the whole timeout, so that is found out first.
        self.ask("check", ["any"])
        self._client = self.ask("clone") or self._client

    def ask(self, method: str, *arguments: Any, seconds: float | None = None) -> Any:
        """None if the store is gone, or has yet to answer this call or an earlier one. `seconds` waits for both."""
        if self._unanswered is not None:
            self._unanswered.join(seconds or 0)
            if self._unanswered.is_alive():
                return None
        if (client := self._client) is None:
            return None
        answers = []

        def call() -> None:
            try:
                answers.append(getattr(client, method)(*arguments))
            except RuntimeError:
                self.close()

        (thread := threading.Thread(target=call, name="seqshard store", daemon=True)).start()
        thread.join(seconds or _ANSWER_SECONDS)
        if thread.is_alive():
            self._unanswered = thread
        return answers[0] if answers else None

    def read(self, key: str) -> bytes | None:
        """`get` would wait for the key."""
        return self.ask("get", key) if self.ask("check", [key]) else None


def wait_until(condition: Callable[[], Any], seconds: float) -> Any:
    """Gives the condition's last value."""
    start = time.monotonic()
    while not (value := condition()) and (waited := time.monotonic() - start) < seconds:
        time.sleep(min(0.005 + waited / 20, 0.25))
    return value
