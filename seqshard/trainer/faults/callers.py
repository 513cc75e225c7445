"""Which ranks have called `save_model`: all of them, or rank 0 alone, as many scripts have it.

A collective would never end in the second case, or would pair with the others' next one. So rank 0 lists its calls in
the store, and each other rank that calls looks for its own call there.
"""

import json
import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

from seqshard.errors import CheckpointError, RankError
from seqshard.parallel.timeouts import run_timeout
from seqshard.trainer.faults.signals import sigterm_came
from seqshard.trainer.faults.store import Store, wait_until
from seqshard.trainer.output.model_files import holds_model

PATIENCE_SECONDS = 5
"""How long rank 0 waits for the others if it can save without them, or if SIGTERM leaves no more time."""
SHARDED_PATIENCE_SECONDS = 60
_ALL, _ALONE = b"all", b"alone"


class SaveCall:
    """One rank's call. Ranks make the same one if they make it after the same step and from the same line."""

    def __init__(self, step: int, folder: Path) -> None:
        self._others = dist.get_world_size() - 1
        self._store = Store(f"seqshard/saves/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}")
        lines = [f"{frame.f_code.co_name}:{line}" for frame, line in traceback.walk_stack(None)]
        self._label = {"step": step, "folder": str(folder), "lines": lines}
        self._folder, self._number = folder, -1

    def all_come(self, is_sharded: bool, can_save_alone: bool) -> bool:
        """On rank 0."""
        self._number = self._ask("add", "calls", 1) or 0
        self._ask("set", self._key("label"), json.dumps(self._label))
        wait_until(lambda: self._count("came") == self._others, PATIENCE_SECONDS)
        if is_sharded:
            rest = SHARDED_PATIENCE_SECONDS - PATIENCE_SECONDS
            wait_until(lambda: self._count("came") == self._others or (can_save_alone and sigterm_came()), rest)
        all_came = self._count("came") == self._others
        self._ask("set", self._key("callers"), _ALL if all_came else _ALONE)
        return all_came

    @contextmanager
    def alone(self) -> Iterator[None]:
        """On rank 0, around a save without the others. Those that call late learn how it ended."""
        error: str | None = "Rank 0 was interrupted while it saved the model."
        try:
            yield
            error = None
        except Exception as raised:
            error = str(raised) or type(raised).__name__
            raise
        finally:
            self._ask("set", self._key("error"), json.dumps(error))
            # The store may end with this process.
            wait_until(lambda: self._count("heard") == self._count("came"), PATIENCE_SECONDS)

    def join(self) -> bool:
        """On the other ranks: whether all save together. If not, this ends as rank 0's save did, once that has."""
        start = time.monotonic()
        if not self._wait(lambda: self._find(is_overdue=time.monotonic() - start > 2 * PATIENCE_SECONDS)):
            if self._store.is_gone and holds_model(self._folder):  # rank 0 has saved, and ended before this rank came
                return False
            raise self._missed()
        self._ask("set", f"next/{dist.get_rank()}", str(self._number + 1))
        self._ask("add", self._key("came"), 1)
        if self._wait(lambda: self._store.read(self._key("callers"))) == _ALL:
            return True
        if not (outcome := self._wait(lambda: self._store.read(self._key("error")))):
            raise self._missed()
        self._ask("add", self._key("heard"), 1)
        if error := json.loads(outcome):
            raise CheckpointError(error)
        return False

    def _find(self, is_overdue: bool) -> bool:
        """Ranks may also call from different lines, and then the folder tells."""
        first = int(self._store.read(f"next/{dist.get_rank()}") or 1)
        for number in range(first, (self._store.ask("add", "calls", 0) or 0) + 1):
            self._number = number
            label = json.loads(self._store.read(self._key("label")) or "{}")
            step, lines, folder = (label.get(name) == self._label[name] for name in ("step", "lines", "folder"))
            if step and (lines or (folder and is_overdue)):
                return True
        return False

    def _missed(self) -> RankError:
        cause = "has ended" if self._store.is_gone else f"has not answered for {run_timeout().total_seconds():g} s"
        return RankError(
            f"Rank {dist.get_rank()} called save_model, but rank 0, which writes the model, {cause}. Look for the "
            "cause in its log, and check that it makes the same call."
        )

    def _wait(self, answer: Callable[[], Any]) -> Any:
        found = wait_until(lambda: answer() or self._store.is_gone, run_timeout().total_seconds())
        return None if self._store.is_gone else found

    def _count(self, name: str) -> int | None:
        return self._store.ask("add", self._key(name), 0)

    def _ask(self, method: str, *arguments: Any) -> Any:
        """For what must arrive, however slow the store is."""
        return self._store.ask(method, *arguments, seconds=run_timeout().total_seconds())

    def _key(self, name: str) -> str:
        return f"{self._number}/{name}"
