"""How far loading and sharding a model raise each process's resident memory, the pages of mapped files included."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from accelerate import init_empty_weights
from accelerate.state import AcceleratorState
from transformers import AutoConfig, AutoModelForCausalLM, TrainingArguments
from transformers.utils import logging

import seqshard
from benchmarks.cases.experts import load, local, save_model
from benchmarks.harness import ranks
from benchmarks.harness.counters import MIB
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.resident import can_measure, layouts, rise

LAZY, STOCK = "load_lazily", "from_pretrained"


def lazily(folder: str, is_needed: bool) -> Any:
    return seqshard.load_lazily(load, folder, use_kernels=False)


def in_full(folder: str, is_needed: bool) -> Any:
    if is_needed:
        return load(folder, use_kernels=False)
    with init_empty_weights(include_buffers=False):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))


@patch.dict(os.environ)  # accelerate notes there that FSDP is on
def measure(loader: Callable[[str, bool], Any], folder: str, fsdp: bool, **sizes: int) -> tuple[float, float, float]:
    """This rank's rise and its shard in MiB, and its seconds on a CPU."""
    AcceleratorState._reset_state(reset_partial_state=True)
    mesh, sharding = seqshard.init_mesh(**sizes), {"fsdp": True, "fsdp_config": {"version": 2}} if fsdp else {}
    args, trainers = TrainingArguments(f"{folder}/out", **sharding), []

    def work() -> None:
        trainers.append(seqshard.Trainer(loader(folder, not fsdp or mesh.ep_size > ranks.RANK), args, mesh=mesh))
        trainers[0].sharding.place()
        for weight in trainers[0].model.parameters():  # on a CPU, from_pretrained only maps those that it can
            local(weight).detach().sum()

    ranks.barrier()
    start, risen = time.process_time(), rise(work)
    shard = sum(local(weight).nbytes for weight in trainers[0].model.parameters())
    return risen, shard / MIB, time.process_time() - start


def run(settings: SimpleNamespace, report: Report) -> None:
    if not can_measure("loading", report):
        return
    logging.disable_progress_bar()
    folder = ranks.gather(tempfile.mkdtemp() if ranks.RANK == 0 else "")[0]
    rows: Rows = {}
    try:
        if ranks.RANK == 0:
            save_model(SimpleNamespace(**vars(settings) | {"layers": 2, "mlp": 8}), f"{folder}/small")
            save_model(settings, f"{folder}/single")
            load(f"{folder}/single").save_pretrained(folder, max_shard_size=settings.file_mib * MIB)
        ranks.barrier()
        files = [path.stat().st_size / MIB for path in Path(folder).glob("*.safetensors")]
        for name, options in layouts().items():
            measure(lazily, f"{folder}/small", **options)  # the first use imports modules, and makes process groups
            ours, stock = (torch.tensor(ranks.gather(measure(way, folder, **options))) for way in (lazily, in_full))
            rows[name] = {"shard": ours[:, 1].max().item(), LAZY: ours[:, 0].max().item()}
            rows[name] |= {"beyond the shard": (ours[:, 0] - ours[:, 1]).max().item(), STOCK: stock[:, 0].max().item()}
            rows[name] |= {f"CPU seconds, {way}": one[:, 2].max().item() for way, one in ((LAZY, ours), (STOCK, stock))}
            report.progress(name)
    finally:
        if ranks.RANK == 0:
            shutil.rmtree(folder)
    report.note(f"The model has {sum(files):,.0f} MiB, in {len(files)} files of up to {max(files):,.0f} MiB.")
    report.note(
        f"With {STOCK} under FSDP2, only the first `ep` ranks load the model, and send the others their shards."
    )
    report.table("MiB over the start, on the rank with most", rows)
    worst = max(row["beyond the shard"] for row in rows.values())
    report.target("the most MiB that loading adds to a rank's shard", worst, "at most", max(files))
