"""What Trainer adds to its training logs, gathered between one log and the next, and the GPUs' peaks for MFU."""

import math
import re
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from seqshard.loss.fused import TokenScores
from seqshard.notices import say_once
from seqshard.parallel.mesh import Mesh
from seqshard.parallel.sync import from_first_rank
from seqshard.patches.flops import BatchCounts


class Mean(NamedTuple):
    """Kept as a sum, so that those of several datasets can be joined."""

    total: float
    items: float

    @property
    def value(self) -> float:
        return self.total / self.items


class _Peaks(NamedTuple):
    """Dense TFLOP/s. The makers' headline figures are for sparse matrices, and twice these."""

    half: float
    tf32: float
    fp32: float


# By the words in a device's name. The first that matches counts.
_PEAKS = {
    r"A[18]00": _Peaks(312, 156, 19.5),
    r"A10": _Peaks(125, 62.5, 31.2),
    r"A40": _Peaks(149.7, 74.8, 37.4),
    r"L4": _Peaks(121, 60, 30.3),
    r"L40S": _Peaks(362, 183, 91.6),
    r"H[18]00 PCIe": _Peaks(756, 378, 51),
    r"H[128]00 NVL": _Peaks(835, 417, 60),
    r"H[128]00|GH200": _Peaks(989, 494, 67),
    r"B[23]00": _Peaks(2250, 1125, 75),
    r"GB[23]00": _Peaks(2500, 1250, 80),
    r"MI3(00|25)X": _Peaks(1307, 654, 163),
}


class Throughput:
    """The training steps' speed, packing, traffic and memory, without what is spent on evaluating and saving."""

    def __init__(self, mesh: Mesh, devices: set[torch.device]) -> None:
        """`devices` are those of a `device_map`. The fullest one's memory is reported."""
        self._mesh, self._devices, self.seconds = mesh, devices or {mesh.device}, 0.0
        self.tokens = 0
        """The real ones of all replicas."""
        self.capacity = 0
        """How many this replica's batches had room for."""
        self.overlap = 0
        """How many of their tokens took none of that room, as they were packed onto a shared prefix."""
        self.work = BatchCounts()
        """This replica's, on the first rank of its SP group."""
        self.steps = 0
        self._started: float | None = None
        self._sent, self._sent_at_start = np.zeros((2, 2), np.int64)
        """Bytes to the SP group, and to the EP group."""

    def start(self) -> None:
        if self._started is None:
            self._started, self._sent_at_start = time.perf_counter(), self._traffic()

    def stop(self) -> None:
        for device in self._devices:
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
        if self._started is not None:
            self.seconds += time.perf_counter() - self._started
            self._sent += self._traffic() - self._sent_at_start
        self._started = None

    def _traffic(self) -> np.ndarray:
        return np.array([self._mesh.traffic.bytes, self._mesh.traffic.expert_bytes])

    def read(self, flops: float, dtype: torch.dtype) -> dict[str, float]:
        """Since the last reading. Every rank must make this call, with its part of the model FLOPs."""
        mesh, seconds, devices = self._mesh, self.seconds or math.inf, self._devices
        peak = sum(_peak_flops(device, dtype) for device in devices)
        saved = sum(length * count for length, count in self.work.shared.items()) / mesh.pp_size
        own = [
            max(map(_peak_bytes, devices)),
            self.capacity,
            self.overlap,
            flops,
            peak,
            len(devices),
            saved,
            *self._sent.tolist(),
        ]
        mine = torch.tensor(own, dtype=torch.float64, device=mesh.device)
        everyone = mine.new_empty(mesh.world_size, len(own))
        dist.all_gather(list(everyone), mine)
        memory, *others = zip(*everyone.tolist(), strict=True)
        capacity, overlap, flops, peak, device_count, saved, sent, dispatched = map(sum, others)
        filled = self.tokens * mesh.sp_size * mesh.pp_size - overlap
        rates = {"tflops_per_device": flops / seconds / device_count / 1e12, "mfu": flops / seconds / peak}
        rank_steps = mesh.world_size * max(self.steps, 1)
        logs = {
            "tokens_per_second": round(self.tokens / seconds, 1),
            **{name: float(f"{rate:.4g}") for name, rate in rates.items() if not math.isnan(rate)},
            "packing_efficiency": round(filled / capacity, 4) if capacity else 0.0,
            "tokens_saved": round(saved / max(self.tokens, 1), 4),
            "sp_bytes_per_step": round(sent / rank_steps),
            **({"ep_bytes_per_step": round(dispatched / rank_steps)} if mesh.ep_size > 1 else {}),
            "peak_memory_gib": round(max(memory) / 2**30, 3),
        }
        self.tokens, self.capacity, self.overlap, self.work, self.seconds = 0, 0, 0, BatchCounts(), 0.0
        self.steps, self._sent = 0, np.zeros_like(self._sent)
        return logs


class Phases:
    """The seconds that a step spends on each of its parts. A part must end in a host sync."""

    def __init__(self) -> None:
        self._seconds = defaultdict[str, float](float)

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[name] += time.perf_counter() - started

    def read(self, meter: Throughput, rest: str) -> dict[str, float]:
        """Rank 0's means since the last reading, which must come before the `meter`'s. Every rank makes this call."""
        seconds = self._seconds | {rest: meter.seconds - sum(self._seconds.values())}
        self._seconds.clear()
        return from_first_rank(
            {f"{name}_seconds": round(one / max(meter.steps, 1), 4) for name, one in seconds.items()}
        )


def _peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """NaN if it is not known, which a sum over ranks keeps."""
    if device.type != "cuda":
        return math.nan
    if (peak := peak_flops(name := torch.cuda.get_device_name(device), dtype)) is None:
        say_once(f"The peak FLOP/s of {name} in {dtype} is not known, so the logs have tflops_per_device and no mfu.")
    return peak or math.nan


def _peak_bytes(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def mean_scores(scores: TokenScores) -> dict[str, Mean]:
    """Over the targets of all ranks, since the last reading. Every rank must make this call."""
    dist.all_reduce(scores.sums)
    *sums, targets = scores.sums.tolist()
    scores.sums.zero_()
    means = dict(zip(("nll", "accuracy", "entropy"), (Mean(total, targets) for total in sums), strict=True))
    return means if targets else {}


class RouterLog:
    """A mixture of experts' two losses, each a mean over steps, and how evenly its experts were used."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._steps = 0

    def add(self, output: Any, accumulation_steps: int) -> None:
        """One forward's output, which already covers all ranks."""
        parts = {"load": output.expert_load, "language_loss": output.language_loss.detach()}
        if output.aux_loss is not None:
            parts["balance_loss"] = output.aux_loss.detach() / accumulation_steps
        for name, part in parts.items():
            self._sums[name] = self._sums.get(name, 0) + part

    def start_step(self) -> None:
        self._steps += 1

    def read(self) -> dict[str, float]:
        """A load is an expert's tokens over the mean of its layer, so 1 is even."""
        sums, steps, self._sums, self._steps = self._sums, max(self._steps, 1), {}, 0
        load = sums.pop("load", None)
        logs = {name: total.item() / steps for name, total in sums.items()}
        if load is not None and load.any():
            relative = load / load.double().mean(1, keepdim=True)
            logs |= {"expert_load_max": relative.max().item(), "expert_load_min": relative.min().item()}
        return logs


def peak_flops(name: str, dtype: torch.dtype) -> float | None:
    """For matmuls in `dtype`. None for a GPU that is not listed, or for a slice of one."""
    peaks = next((peaks for words, peaks in _PEAKS.items() if re.search(rf"\b({words})\b", name)), None)
    if peaks is None or "MIG" in name or dtype.itemsize > 4:
        return None
    if dtype != torch.float32:
        return 1e12 * peaks.half
    return 1e12 * (peaks.tf32 if torch.backends.cuda.matmul.fp32_precision == "tf32" else peaks.fp32)
