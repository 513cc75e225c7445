"""How far saving raises each process's resident memory, with small weight files and with the model in one."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from accelerate.state import AcceleratorState
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback, TrainingArguments
from transformers.utils import logging

import seqshard
from benchmarks.cases.experts import load, save_model
from benchmarks.harness import ranks
from benchmarks.harness.counters import MIB
from benchmarks.harness.report import Report, Rows
from benchmarks.harness.resident import can_measure, layouts, rise
from seqshard.recipe.merge import save_merged
from seqshard.recipe.schema import Recipe
from seqshard.trainer.export import weight_files

SMALL, ONE = "save_model", "in one file"


@contextmanager
def new_accelerator() -> Iterator[None]:
    """One that has used FSDP leaves that in the environment, and in a state that all share."""
    with patch.dict(os.environ, ACCELERATE_USE_FSDP="false"):
        AcceleratorState._reset_state(reset_partial_state=True)
        yield
        AcceleratorState._reset_state(reset_partial_state=True)


def trained(folder: str, fsdp: bool, **sizes: int) -> Any:
    """After one step of Adam, which has no checkpoint."""
    sharding = {"fsdp": True, "fsdp_config": {"version": 2, "reshard_after_forward": True}} if fsdp else {}
    settings = {"per_device_train_batch_size": 1, "max_steps": 1, "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(f"{folder}/out", ddp_find_unused_parameters=False, **settings, **sharding)
    samples = [{"input_ids": torch.arange(32), "labels": torch.arange(32)}] * ranks.SIZE
    trainer = seqshard.Trainer(load(folder), args, train_dataset=samples, mesh=seqshard.init_mesh(**sizes))
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return trainer


def in_files_of(size: int, work: Callable[[], object]) -> None:
    with patch.object(weight_files, "FILE_BYTES", size):
        work()


def measure(trainer: Any, file_bytes: int) -> dict[str, float]:
    works = {"checkpoint": trainer.checkpointer.save}
    works["end of train"] = trainer.checkpointer.exporter.snapshot if trainer.sharding.is_spread else lambda: None
    works = {name: partial(in_files_of, file_bytes, work) for name, work in works.items()}
    works |= {SMALL: partial(in_files_of, file_bytes, trainer.save_model)}
    works |= {ONE: partial(in_files_of, 2**62, trainer.save_model)}
    row, others = {}, 0.0
    for name, work in works.items():
        start = time.perf_counter()
        row[name], *theirs = ranks.gather(rise(work))
        others = max([others, *theirs])
        if name == SMALL:
            seconds = time.perf_counter() - start
    return row | {"other ranks": others, "seconds": seconds}


def measure_merge(folder: str, file_bytes: int) -> dict[str, float]:
    config = LoraConfig(target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    get_peft_model(seqshard.load_lazily(load, folder), config).save_pretrained(adapter := Path(folder, "adapter"))
    keys = {"model": {"name": folder}, "data": {"train": "unused"}, "output_dir": adapter, "lora": {"rank": config.r}}
    merge = partial(save_merged, AutoModelForCausalLM, Recipe.model_validate(keys), adapter, adapter / "merged")
    return {name: rise(partial(in_files_of, size, merge)) for name, size in ((SMALL, file_bytes), (ONE, 2**62))}


def run(settings: SimpleNamespace, report: Report) -> None:
    if not can_measure("saving", report):
        return
    logging.disable_progress_bar()
    folder = ranks.gather(tempfile.mkdtemp() if ranks.RANK == 0 else "")[0]
    size, file_bytes = ranks.SIZE, settings.file_mib * MIB
    rows: Rows = {}
    try:
        if ranks.RANK == 0:
            save_model(settings, folder)
        ranks.barrier()
        # Before any training has fragmented the heap, and not on the rank that has made the model.
        merge = ranks.gather(measure_merge(folder, file_bytes) if size - 1 == ranks.RANK else {})[-1]
        for name, options in layouts().items():
            with new_accelerator():
                rows[name] = measure(trained(folder, **options), file_bytes)
            report.progress(name)
            if ranks.RANK == 0:
                shutil.rmtree(f"{folder}/out")
        model_mib = ranks.gather(sum(path.stat().st_size for path in Path(folder).glob("*.safetensors")) / MIB)[0]
    finally:
        if ranks.RANK == 0:
            shutil.rmtree(folder)
    rows["LoRA merge"] = merge
    report.note(f"The model has {model_mib:,.0f} MiB.")
    report.table("MiB over the start, in the writer", rows)
    worst = max(one for row in rows.values() for name, one in row.items() if name not in (ONE, "seconds"))
    report.target("the most MiB that saving adds", worst, "at most", model_mib / size + settings.file_mib)
