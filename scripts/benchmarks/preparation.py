"""Time and memory to tokenize and pack chats, beside TRL's. They are cut from the source of Python's own library.

Each preparation runs on one thread in a process of its own, with an empty cache, and is timed by its CPU time.
"""

import json
import multiprocessing
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import datasets
import numpy as np
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.agreement import OURS, attempt
from benchmarks.allocation import MIB
from benchmarks.machine import host_peak_bytes
from benchmarks.report import Report
from seqshard.recipe.data import Inputs
from seqshard.recipe.schema import make_recipe

MAX_LENGTH = 4096
# In this order, so that the second finds the first one's cache.
CONTENDERS = (OURS, f"{OURS}, cached", "TRL")


class Cost(NamedTuple):
    seconds: float
    growth: int
    """Of the peak of resident memory, in bytes."""
    tokens: int


def chats(count: int) -> Iterator[dict[str, Any]]:
    """One to four rounds, of about 210 tokens in all."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = " ".join(word for file in files for word in file.read_text("utf-8").split() if word.isalpha())
    random = np.random.default_rng(0)
    for _ in range(count):
        sizes = random.lognormal(5, 0.9, 2 * random.choice([1, 1, 1, 2, 2, 4])).astype(int) + 8
        starts = random.integers(len(text) - sizes)
        contents = [text[start : start + size].strip() for start, size in zip(starts, sizes, strict=True)]
        yield {"messages": [{"role": ("user", "assistant")[at % 2], "content": one} for at, one in enumerate(contents)]}


def write_chats(folder: Path, count: int) -> tuple[Path, Path]:
    lines, array = folder / f"{count}.jsonl", folder / f"{count}.json"
    with lines.open("w") as lines_file, array.open("w") as array_file:
        for at, line in enumerate(map(json.dumps, chats(count))):
            lines_file.write(line + "\n")
            array_file.write(("," if at else "[") + line)
        array_file.write("]")
    return lines, array


def with_seqshard(model: str, path: Path, cache: str) -> Callable[[], int]:
    data = {"train": path, "cache_dir": cache, "max_length": MAX_LENGTH, "overlong": "truncate"}
    recipe = make_recipe({"output_dir": cache, "model": {"name": model}, "data": data}, [], "benchmark")

    def prepare() -> int:
        rows: Any = Inputs(recipe, False, lambda _: None).train_rows
        return int(rows.packing.lengths.sum())

    return prepare


def with_trl(model: str, path: Path, cache: str) -> Callable[[], int]:
    from trl import SFTConfig, SFTTrainer

    # Or accelerate would import it within the timed part.
    if find_spec("deepspeed"):
        import_module("deepspeed")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    network = LlamaForCausalLM(LlamaConfig(**sizes))
    settings = SFTConfig(cache, max_length=MAX_LENGTH, packing=True, assistant_only_loss=True, use_cpu=True, bf16=False)

    def prepare() -> int:
        rows = datasets.Dataset.from_json(str(path), cache_dir=cache)
        trainer = SFTTrainer(
            network, settings, train_dataset=rows, processing_class=AutoTokenizer.from_pretrained(model)
        )
        return sum(map(sum, trainer.train_dataset["seq_lengths"]))

    return prepare


def measure(make: Callable[..., Callable[[], int]], *arguments: Any) -> Cost:
    prepare = make(*arguments)
    memory, started = host_peak_bytes(), time.process_time()
    tokens = prepare()
    return Cost(time.process_time() - started, host_peak_bytes() - memory, tokens)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def compare(report: Report, title: str, model: str, path: Path) -> None:
    costs = {}
    for name, make in zip(CONTENDERS, (with_seqshard, with_seqshard, with_trl), strict=True):
        if cost := attempt(report, name, partial(in_new_process, measure, make, model, path, f"{path}.cache")):
            costs[name] = cost
    if len({cost.tokens for cost in costs.values()}) > 1:
        report.fail(f"The numbers of tokens disagree: { {name: cost.tokens for name, cost in costs.items()} }")
    rows = {
        name: {"s": seconds, "time / seqshard's": seconds / costs[OURS].seconds, "MiB": growth / MIB, "tokens": tokens}
        for name, (seconds, growth, tokens) in costs.items()
    }
    report.comparison(f"{title}, {path.stat().st_size / MIB:.0f} MiB", rows)


def run(settings: SimpleNamespace, report: Report) -> None:
    datasets.disable_progress_bars()
    for count in settings.chats:
        with tempfile.TemporaryDirectory() as folder:
            paths = in_new_process(write_chats, Path(folder), count)
            for kind, path in zip(("JSON Lines", "a JSON array"), paths, strict=True):
                compare(report, f"{count:,} chats in {kind}", settings.model, path)
