"""Preparing and packing data, beside TRL's."""

import json
import multiprocessing
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sized
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.harness.agreement import OURS, attempt
from benchmarks.harness.counters import MIB
from benchmarks.harness.machine import host_peak_bytes
from benchmarks.harness.report import Report, Rows
from seqshard.data.document import Document
from seqshard.data.packing import Steps, pack, shuffled_steps
from seqshard.data.stream import Window, stream_rows
from seqshard.recipe.data import Inputs
from seqshard.recipe.data_keys import DataSection
from seqshard.recipe.schema import make_recipe

MAX_LENGTH = 4096
# In this order, so that the second finds the first one's cache.
CONTENDERS = (OURS, f"{OURS}, cached", "TRL")

# A row's length, and the share, median and spread of each log-normal kind of sample. Longer ones are truncated.
MIXES: dict[str, tuple[int, list[tuple[float, int, float]]]] = {
    "chat": (4096, [(1, 400, 0.9)]),
    "reasoning": (16_384, [(0.5, 600, 0.8), (0.5, 4000, 0.7)]),
    "long context": (131_072, [(0.9, 700, 1.0), (0.1, 20_000, 0.9)]),
}
MESHES = [Steps(8, 8), Steps(32, 8), Steps(32, 8, 4), Steps(64, 64)]


class Cost(NamedTuple):
    seconds: float
    growth: int
    """Of the peak of resident memory, in bytes."""
    tokens: int


def run_preparation(settings: SimpleNamespace, report: Report) -> None:
    """Time and memory to tokenize and pack chats, beside TRL's. They are cut from the source of Python's own library.

    Each preparation runs on one thread in a process of its own, with an empty cache, and is timed by its CPU time.
    """
    datasets.disable_progress_bars()
    for count in settings.chats:
        with tempfile.TemporaryDirectory() as folder:
            paths = in_new_process(write_chats, Path(folder), count)
            for kind, path in zip(("JSON Lines", "a JSON array"), paths, strict=True):
                compare_preparations(report, f"{count:,} chats in {kind}", settings.model, path)


def run_packing(settings: SimpleNamespace, report: Report) -> None:
    """How full the packed rows are, and how even the replicas' attention work, beside TRL's `pack_dataset`."""
    datasets.disable_progress_bars()
    fills: Rows = {}
    balances: Rows = {}
    for mix, (max_length, _) in MIXES.items():
        lengths = lengths_of(mix, settings.samples)
        cached, theirs = pack(lengths, max_length), attempt(report, "TRL", partial(packed_by_trl, lengths, max_length))
        streams = [streamed(lengths, max_length, steps) for steps in MESHES]
        tokens = int(lengths.sum())
        if {int(cached.lengths.sum()), *(sum(map(sum, rows)) for rows in (*streams, theirs) if rows)} != {tokens}:
            report.fail(f"In {mix}, the rows of one packing do not hold the samples' {tokens:,} tokens.")
        packings: dict[str, Sized] = {"cached": cached, "streamed": max(streams, key=len)}
        if theirs:
            packings["TRL"] = theirs
        fills[f"{mix}, rows of {max_length:,}"] = {
            name: f"{tokens / max_length / len(rows):.2%}" for name, rows in packings.items()
        }
        for steps, stream in zip(MESHES, streams, strict=True):
            order = shuffled_steps(cached, np.arange(len(cached)), steps, np.random.default_rng(0))
            costs = {"cached": squares([lengths[row].tolist() for row in order]), "streamed": squares(stream)}
            if theirs:
                costs["TRL"] = np.random.default_rng(0).permutation(squares(theirs))
            mesh = f"{steps.replicas} × {steps.batch_size} × {steps.rows // steps.replicas // steps.batch_size}"
            balances[f"{mix}, {mesh}"] = {name: imbalance(order, steps) for name, order in costs.items()}
    report.table("Fill", fills)
    report.table("Busiest replica over the mean, at replicas × batch × accumulation", balances)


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


def compare_preparations(report: Report, title: str, model: str, path: Path) -> None:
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


def lengths_of(mix: str, count: int) -> np.ndarray:
    max_length, kinds = MIXES[mix]
    random = np.random.default_rng(0)
    lengths = [random.lognormal(np.log(median), spread, int(share * count)) for share, median, spread in kinds]
    return random.permutation(np.concatenate(lengths)).astype(np.int64).clip(2, max_length)


def imbalance(costs: np.ndarray, steps: Steps) -> float | None:
    """The attention work of each forward's busiest replica, over that of its average one. None with too few rows."""
    size = steps.replicas * steps.batch_size
    loads = costs[: len(costs) // size * size].reshape(-1, steps.replicas, steps.batch_size).sum(2)
    return float(loads.max(1).sum() / loads.mean(1).sum()) if len(loads) else None


def streamed(lengths: np.ndarray, max_length: int, steps: Steps) -> list[list[int]]:
    ids, trained = np.zeros(max_length, np.int32), np.ones(max_length, bool)
    documents = (Document(ids[:length], trained[:length]) for length in lengths)
    window = Window(DataSection.model_fields["buffer_tokens"].default, max_length, packing=True)
    return [list(map(len, row)) for row in stream_rows(documents, window, steps, np.random.default_rng(0))]


def packed_by_trl(lengths: np.ndarray, max_length: int) -> list[list[int]]:
    from trl import pack_dataset

    ids = pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), np.zeros(lengths.sum(), np.int8))
    rows = datasets.Dataset(pa.table({"input_ids": ids}), fingerprint="lengths")
    return list(pack_dataset(rows, max_length)["seq_lengths"])


def squares(rows: list[list[int]]) -> np.ndarray:
    return np.array([sum(length**2 for length in row) for row in rows])
