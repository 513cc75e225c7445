"""Runs whose processes a test may signal or kill, and whose ends it then examines."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.commands import ROOT, free_port

ON_CPU = {"ACCELERATE_USE_CPU": "1", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}


def seqshard_command(*arguments):
    """What `python -m seqshard` does, for `Run.forked`."""
    from seqshard.cli.main import app

    app(list(map(str, arguments)), prog_name="seqshard")


def _heed_ctrl_c():
    """A shell's background job, as the tests may be, ignores it, and so would its children."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _as_rank(folder, log, environment, function, args, kwargs):
    os.setsid()
    _heed_ctrl_c()
    os.chdir(folder)
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    for stream, name in ((sys.stdout, "out"), (sys.stderr, "err")):
        os.dup2(os.open(f"{log}.{name}", os.O_WRONLY | os.O_APPEND), stream.fileno())
        stream.reconfigure(line_buffering=True)
    function(*args, **kwargs)


class Run:
    """All its processes work in `folder`, which is how those left behind are found. Leaving the block kills them."""

    def __init__(self, folder):
        self.folder, self.processes = Path(folder).resolve(), []
        self._log = self.folder / f"log-{time.time_ns()}"
        for name in ("out", "err"):
            self._log.with_suffix(f".{name}").touch()

    @classmethod
    def forked(cls, folder, function, *args, ranks=2, environment=None, **kwargs):
        """Ranks with no launcher to stop them. They are forked from a server that has done the slow imports."""
        run, context = cls(folder), multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.support.preload"])
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
            "WORLD_SIZE": ranks,
            "LOCAL_WORLD_SIZE": ranks,
        }
        for rank in range(ranks):
            own = {**shared, "RANK": rank, "LOCAL_RANK": rank} if ranks > 1 else {}
            variables = {name: str(value) for name, value in {**ON_CPU, **(environment or {}), **own}.items()}
            arguments = run.folder, run._log, variables, function, args, kwargs
            run.processes.append(context.Process(target=_as_rank, args=arguments))
            run.processes[-1].start()
        return run

    @classmethod
    def commands(cls, folder, *commands, **environment):
        """Each in a process group of its own, as a shell would start it."""
        run, variables = cls(folder), {**os.environ, **ON_CPU, **{key: str(one) for key, one in environment.items()}}
        with run._log.with_suffix(".out").open("a") as out, run._log.with_suffix(".err").open("a") as err:
            options = {"cwd": folder, "env": variables, "stdout": out, "stderr": err, "start_new_session": True}
            options["preexec_fn"] = _heed_ctrl_c
            run.processes += [subprocess.Popen(list(map(str, command)), **options) for command in commands]
        return run

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.alive():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    @property
    def stdout(self):
        return self._log.with_suffix(".out").read_text()

    @property
    def stderr(self):
        return self._log.with_suffix(".err").read_text()

    @property
    def messages(self):
        return [line.partition("seqshard: ")[2] for line in self.stderr.splitlines() if "seqshard: " in line]

    @property
    def statuses(self):
        return [one.poll() if isinstance(one, subprocess.Popen) else one.exitcode for one in self.processes]

    def alive(self):
        found = psutil.process_iter(["cwd"])
        return [one for one in found if one.info["cwd"] == str(self.folder) and one.pid != os.getpid()]

    def rank(self, number):
        """Of those that a launcher started. Its workers, which have its variables too, are younger."""
        ranks = (one for one in self.alive() if one.environ().get("RANK") == str(number))
        return min(ranks, key=psutil.Process.create_time)

    def wait_until(self, condition, seconds=240):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, (
                f"Not within {seconds} s.\n{self.stdout[-1000:]}\n{self.messages}\n{self.stderr[-3000:]}"
            )
            time.sleep(0.05)

    def wait_for(self, pattern):
        """Until a file of this name exists."""
        self.wait_until(lambda: any(self.folder.glob(pattern)) or None not in self.statuses)
        assert None in self.statuses, self.stdout + self.stderr

    def end(self, seconds=240):
        """The exit statuses. No process may outlast them by more than a moment."""
        self.wait_until(lambda: None not in self.statuses, seconds)
        self.wait_until(lambda: not self.alive(), 5)
        return self.statuses
