"""Start the ranks. They take one case after another, and new ones take over when a case ends them."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import nullcontext
from dataclasses import asdict
from itertools import takewhile
from pathlib import Path
from typing import Any

from benchmarks.harness import network, results
from benchmarks.harness.presets import Job


def launch(jobs: list[Job], output: Path | None) -> dict[str, Any]:
    """Gives each case's record."""
    done = {}
    waiting = sorted(jobs, key=_needs)
    while waiting:
        group = list(takewhile(lambda job: _needs(job) == _needs(waiting[0]), waiting))
        _, isolated, _ = _needs(group[0])
        with tempfile.TemporaryDirectory() as name, network.namespace() if isolated else nullcontext([]) as enter:
            status = _run_ranks(group, figures := Path(name, "figures.json"), output, enter)
            records = results.load(figures)
        for job in group:
            waiting.remove(job)
            done[job.name] = record = records.get(job.name, {"settings": job.settings, "status": "running"})
            if record["status"] == "running":
                print(f"{job.name} failed: a rank ended with status {status}.", file=sys.stderr, flush=True)
                record["status"] = "failed"
                if output is not None:
                    results.save(output, job.name, record)
                break
    return done


def _needs(job: Job) -> tuple[int, bool, bool]:
    """Cases that agree in these share their ranks. A heap that training has left would raise what `loading` counts."""
    return job.ranks, job.loopback != "shared", job.name == "loading"


def _run_ranks(jobs: list[Job], figures: Path, output: Path | None, enter: list[str]) -> int:
    (listing := figures.with_name("jobs.json")).write_text(json.dumps([asdict(job) for job in jobs]))
    command = [
        *enter,
        sys.executable,
        "-m",
        "benchmarks.harness.worker",
        str(listing),
        str(figures),
        *([str(output)] if output else []),
    ]
    size = max(jobs[0].ranks, 1)
    ranks = [subprocess.Popen(command, env=_environment(rank, jobs[0])) for rank in range(size)]
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.2)
        return next((code for code in codes if code), 0)
    finally:
        # The others would wait for a failed rank in their next collective.
        for rank in ranks:
            rank.kill()
            rank.wait()


def _environment(rank: int, job: Job) -> dict[str, str]:
    scripts, variables = Path(__file__).resolve().parents[2], dict(os.environ)
    paths = [str(scripts), str(scripts.parent), *filter(None, [variables.get("PYTHONPATH")])]
    variables["PYTHONPATH"] = os.pathsep.join(paths)
    # DeepSpeed looks for ninja on PATH.
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), variables.get("PATH", "")])
    variables.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    if job.ranks:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        variables |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, "MASTER_ADDR": "127.0.0.1"}
        variables |= dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank))
        variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.ranks))
    if job.ranks > job.gpus > 0:
        # NCCL refuses two ranks on one GPU of a host. As hosts of their own, they talk over loopback.
        variables |= {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_HOSTID": f"rank{rank}"}
        variables |= {"NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}
    if job.device == "cpu" or not job.ranks:
        variables |= {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false", "ACCELERATE_USE_CPU": "1"}
    else:
        variables.pop("ACCELERATE_USE_CPU", None)
        # So that a contender runs out of memory when the device is full, and not when it is fragmented.
        variables.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    return variables
