"""One stage's process: `python -m gpu_check.work STAGE MODE` calls `run(work)` in that stage's module."""

import os
import subprocess
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

FOLDER_VARIABLE = "GPU_CHECK_FOLDER"
FIGURES = "figures.md"
NO_GPU = 3
"""The exit status of the stage `machine` where the others could not run."""


class Work:
    def __init__(self, folder: Path, mode: str) -> None:
        """`mode` is gpu, or for a rehearsal cpu or simulated."""
        self.folder, self.figures, self.mode = folder, folder / FIGURES, mode
        self.is_rehearsal, self.device = mode != "gpu", "cpu" if mode == "cpu" else "cuda"
        self.has_failed = False

    def say(self, paragraph: str) -> None:
        """In the report, also if the stage is killed later."""
        with self.figures.open("a", encoding="utf-8") as file:
            file.write(paragraph and f"\n{paragraph}\n")

    def fail(self, reason: str) -> None:
        self.has_failed = True
        self.say(f"**Failed:** {reason}")

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """An error in this block fails the stage, which goes on."""
        try:
            yield
        except ChildProcessError as error:
            self.fail(str(error))
        except Exception as error:
            traceback.print_exc()
            self.fail(f"{name} raised {type(error).__name__}.")

    def start(self, name: str, *arguments: object, **variables: str) -> subprocess.Popen:
        """Python, with a log of its own."""
        with (self.folder / f"{name}.log").open("a") as log:
            command = [sys.executable, *map(str, arguments)]
            return subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)


def main(name: str, mode: str) -> int:
    work = Work(Path(os.environ[FOLDER_VARIABLE]), mode)
    import_module(f"gpu_check.stages.{name}").run(work)
    return int(work.has_failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
