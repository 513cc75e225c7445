"""Measure data preparation beside TRL's: time and memory as the data grows, row fill, and replica balance.

    .venv/bin/python scripts/benchmark_data.py [preparation] [packing]

It needs the dev extra and Linux. The chats are cut from the source of Python's standard library. Each preparation
runs on one thread in a process of its own, with an empty cache, and is timed by that process's CPU time.
"""

import argparse
import json
import multiprocessing
import os
import resource
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ.update(TOKENIZERS_PARALLELISM="false", OMP_NUM_THREADS="1")

import datasets
import numpy as np
import pyarrow as pa
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer, pack_dataset

from seqshard.data.document import Document
from seqshard.data.ordering import RowOrder, Steps
from seqshard.data.packing import pack
from seqshard.data.stream import Window, stream_rows
from seqshard.trainer.inputs import Inputs
from seqshard.trainer.recipe import DataSection, make_recipe

MAX_LENGTH = 4096
# A row's length, and the share, median and spread of each log-normal kind of sample. Longer ones are truncated.
MIXES = {
    "chat": (4096, [(1, 400, 0.9)]),
    "reasoning": (16_384, [(0.5, 600, 0.8), (0.5, 4000, 0.7)]),
    "long context": (131_072, [(0.9, 700, 1.0), (0.1, 20_000, 0.9)]),
}
MESHES = [Steps(8, 8), Steps(32, 8), Steps(32, 8, 4), Steps(64, 64)]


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
    return lambda: int(Inputs(recipe, False, lambda _: None).train_rows.packing.lengths.sum())


def with_trl(model: str, path: Path, cache: str) -> Callable[[], int]:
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


def measure(make: Callable[..., Callable[[], int]], *arguments: Any) -> tuple[float, float, int]:
    """CPU seconds, the MiB that the peak of resident memory grew by, and tokens."""
    prepare = make(*arguments)
    memory, started = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    tokens = prepare()
    return time.process_time() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) / 1024, tokens


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(function, arguments)


def preparation(model: str, counts: list[int]) -> None:
    print("| Samples | File | MiB | seqshard, s | TRL, s | Speed | seqshard, MiB | TRL, MiB | Cached, s |")
    print("|---" * 9 + "|")
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            for name, path in zip(
                ("JSON Lines", "JSON array"), in_new_process(write_chats, Path(folder), count), strict=True
            ):
                ours, again, theirs = (
                    in_new_process(measure, make, model, path, f"{folder}/{name}")
                    for make in (with_seqshard, with_seqshard, with_trl)
                )
                assert ours[2] == theirs[2], f"seqshard has {ours[2]:,} tokens, and TRL {theirs[2]:,}"
                print(
                    f"| {count:,} | {name} | {path.stat().st_size / 2**20:.0f} | {ours[0]:.1f} | {theirs[0]:.1f} | "
                    f"{theirs[0] / ours[0]:.2f}× | {ours[1]:.0f} | {theirs[1]:.0f} | {again[0]:.1f} |",
                    flush=True,
                )


def lengths_of(mix: str, count: int) -> np.ndarray:
    max_length, kinds = MIXES[mix]
    random = np.random.default_rng(0)
    lengths = [random.lognormal(np.log(median), spread, int(share * count)) for share, median, spread in kinds]
    return random.permutation(np.concatenate(lengths)).astype(np.int64).clip(2, max_length)


def imbalance(costs: np.ndarray, steps: Steps) -> float:
    """The attention work of each forward's busiest replica, over that of its average one."""
    size = steps.replicas * steps.batch_size
    loads = costs[: len(costs) // size * size].reshape(-1, steps.replicas, steps.batch_size).sum(2)
    return loads.max(1).sum() / loads.mean(1).sum()


def streamed(lengths: np.ndarray, max_length: int, steps: Steps) -> list[list[int]]:
    ids, trained = np.zeros(max_length, np.int32), np.ones(max_length, bool)
    documents = (Document(ids[:length], trained[:length]) for length in lengths)
    window = Window(DataSection.model_fields["buffer_tokens"].default, max_length, packing=True)
    return [list(map(len, row)) for row in stream_rows(documents, window, steps, np.random.default_rng(0))]


def packed_by_trl(lengths: np.ndarray, max_length: int) -> list[list[int]]:
    ids = pa.LargeListArray.from_arrays(np.cumsum([0, *lengths]), np.zeros(lengths.sum(), np.int8))
    rows = datasets.Dataset(pa.table({"input_ids": ids}), fingerprint="lengths")
    return list(pack_dataset(rows, max_length)["seq_lengths"])


def squares(rows: list[list[int]]) -> np.ndarray:
    return np.array([sum(length**2 for length in row) for row in rows])


def packing(count: int) -> None:
    fills, balances = [], []
    for mix, (max_length, _) in MIXES.items():
        lengths = lengths_of(mix, count)
        ours, theirs = pack(lengths, max_length), packed_by_trl(lengths, max_length)
        streams = [streamed(lengths, max_length, steps) for steps in MESHES]
        shares = (lengths.sum() / max_length / len(rows) for rows in (ours, max(streams, key=len), theirs))
        fills.append(f"| {mix} | {max_length:,} | " + "".join(f"{share:.2%} | " for share in shares).strip())
        for steps, stream in zip(MESHES, streams, strict=True):
            orders = ours.costs()[list(RowOrder(ours.costs(), steps, 0))], squares(stream)
            shuffled = np.random.default_rng(0).permutation(squares(theirs))
            mesh = f"{steps.replicas} × {steps.batch_size} × {steps.rows // steps.replicas // steps.batch_size}"
            ratios = "".join(f"{imbalance(costs, steps):.2f} | " for costs in (*orders, shuffled))
            balances.append(f"| {mix} | {mesh} | {ratios.strip()}")
    print("| Mix | Row | Cached | Streamed | TRL |", "|---" * 5 + "|", *fills, sep="\n", end="\n\n")
    print("| Mix | Replicas × batch × accumulation | Cached | Streamed | TRL |", "|---" * 5 + "|", *balances, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["preparation", "packing"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--samples", type=int, nargs="+", default=[10_000, 100_000])
    options = parser.parse_args()
    if unknown := set(options.parts) - {"preparation", "packing"}:
        parser.error(f"there is no part called {unknown.pop()}")
    datasets.disable_progress_bars()
    if "preparation" in options.parts:
        preparation(options.model, options.samples)
        print()
    if "packing" in options.parts:
        packing(max(options.samples))


if __name__ == "__main__":
    main()
