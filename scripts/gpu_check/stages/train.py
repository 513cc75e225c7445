"""The main job at a length that stock transformers cannot hold, and then both at one that it can."""

import shutil
import statistics
import time
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from gpu_check.report import table
from gpu_check.training import Logs, Run, check_agreement, check_learning, library_source, llama, save_llama, show_steps
from gpu_check.work import Work
from seqshard.patches.activations.recompute import enable_checkpointing


class Sizes(NamedTuple):
    llama: dict[str, int]
    long: int
    short: int
    steps: int
    learning_rate: float


# Llama-3.2-1B with heads of 128. A long step is 1.9 PFLOP with recomputation, or about 4 s on an H100.
# The stock model's logits take 30 GiB at the short length, and would take 120 at the long one.
_FULL = Sizes(llama(16, 2048, 16, 128256), long=65536, short=16384, steps=6, learning_rate=5e-5)
_TINY = Sizes(llama(2, 256, 4, 4096), long=64, short=32, steps=6, learning_rate=1e-3)
_CHARACTERS_PER_TOKEN = 10  # twice what it takes
_WARM_UP_STEPS = 2


def run(work: Work) -> None:
    sizes = _TINY if work.is_rehearsal else _FULL
    texts = library_source(_CHARACTERS_PER_TOKEN * sizes.steps * sizes.long)
    tokenizer = save_llama(work, sizes.llama, texts)
    ids = [token for part in tokenizer(texts)["input_ids"] for token in part]
    # Each is a little longer than a row, which it then fills alone.
    documents = [tokenizer.decode(ids[step * sizes.long :][: sizes.long + 16]) for step in range(sizes.steps)]

    def train(name: str, texts: list[str], length: int) -> Logs:
        job = Run(work, name, texts, length, max_steps=sizes.steps, learning_rate=sizes.learning_rate)
        logs = job.finish()
        shutil.rmtree(job.output)
        if (fill := min(entry["packing_efficiency"] for entry in logs)) < 1:
            work.fail(f"A row of `{name}` was only {fill:.1%} full.")
        return logs

    with work.part("The long run"):
        logs = train("long", documents, sizes.long)
        _show(work, f"{sizes.long:,} tokens", {"seqshard": logs})
        check_learning(work, "long", logs)

    # Every step takes the same row, so the order in which seqshard shuffles them does not matter.
    runs = {}
    with work.part("Stock transformers"):
        runs["stock"] = stock_run(work, tokenizer(documents[0])["input_ids"][: sizes.short], sizes)
    torch.cuda.empty_cache()
    with work.part("The short run"):
        runs["seqshard"] = train("short", documents[:1] * sizes.steps, sizes.short)
    _show(work, f"{sizes.short:,} tokens", runs)
    if len(runs) == 2:
        work.say(f"seqshard is {_speed(runs['seqshard']) / _speed(runs['stock']):.2f}× as fast as stock.")
        check_agreement(work, "seqshard and stock", runs["seqshard"], runs["stock"])


def stock_run(work: Work, ids: list[int], sizes: Sizes) -> Logs:
    """What the recipe does, without seqshard: checkpointed bf16 layers, clipping, and AdamW on fp32 copies."""
    on_gpu = work.device == "cuda"
    model = AutoModelForCausalLM.from_pretrained(work.folder / "model", dtype=torch.bfloat16, use_kernels=False)
    enable_checkpointing(model.to(work.device).train())
    masters = {weight: weight.detach().float() for weight in model.parameters()}
    optimizer = torch.optim.AdamW(masters.values(), sizes.learning_rate, weight_decay=0, fused=True)
    row, logs = torch.tensor([ids], device=work.device), []
    for step in range(1, sizes.steps + 1):
        started = time.perf_counter()
        loss = model(input_ids=row, labels=row, use_cache=False).loss
        loss.backward()
        for weight, master in masters.items():
            master.grad, weight.grad = weight.grad.float(), None
        norm = torch.nn.utils.clip_grad_norm_(masters.values(), 1)
        optimizer.step()
        optimizer.zero_grad()
        for weight, master in masters.items():
            weight.detach().copy_(master)
        entry = {"step": step, "loss": loss.item(), "grad_norm": norm.item()}  # which waits for the GPU
        entry["tokens_per_second"] = len(ids) / (time.perf_counter() - started)
        logs.append(entry | ({"peak_memory_gib": torch.cuda.max_memory_allocated() / 2**30} if on_gpu else {}))
    return logs


def _speed(logs: Logs, key: str = "tokens_per_second") -> float:
    return statistics.median(entry[key] for entry in logs[_WARM_UP_STEPS:])


def _show(work: Work, title: str, runs: dict[str, Logs]) -> None:
    rows = {}
    for name, logs in runs.items():
        rows[name] = row = {
            "Tokens/s": f"{_speed(logs):,.0f}",
            "In the first step": f"{logs[0]['tokens_per_second']:,.0f}",
        }
        if "mfu" in logs[-1]:
            row["MFU"] = f"{_speed(logs, 'mfu'):.1%}"
        if "peak_memory_gib" in logs[-1]:
            row["Peak GiB"] = f"{logs[-1]['peak_memory_gib']:.1f}"
    work.say(table(title, rows))
    show_steps(work, runs)
