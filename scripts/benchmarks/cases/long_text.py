"""Preparing one long text, beside the tokenizer's own call on all of it."""

import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from benchmarks.harness.counters import MIB
from benchmarks.harness.report import Report, Rows

_KEYS = '["data.max_length=4096", "data.overlong=split"]'
_PROGRAM = """
import sys, time
{imports}
model, path = sys.argv[1:]
started = time.process_time()
{work}
print(time.process_time() - started, targets)
"""
_CACHE = _PROGRAM.format(
    imports="import datasets; from seqshard.recipe.data import Inputs; from seqshard.recipe.schema import make_recipe",
    work=f"""
data = dict(train=path, cache_dir=path + ".cache")
recipe = make_recipe(dict(output_dir=path + ".out", model=dict(name=model), data=data), {_KEYS}, "benchmark")
targets = sum(one.target_count for one in Inputs(recipe, False, print).documents())
""",
)
_ONE_PIECE = _PROGRAM.format(
    imports="import datasets, seqshard.recipe.data, transformers",
    work="""
tokenizer = transformers.AutoTokenizer.from_pretrained(model)
targets = len(tokenizer(open(path, encoding="utf-8").read().rstrip(), verbose=False)["input_ids"])
""",
)
# A child's peak starts at its parent's, so a small process stands between.
_MEASURE = """
import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


class Cost(NamedTuple):
    seconds: float
    targets: int
    mib: float


def run(settings: SimpleNamespace, report: Report) -> None:
    """Peak resident memory of a whole process, imports included, with `data.overlong: split`.

    A tenth of the text shows how the time grows, and is small enough to be tokenized in one piece too.
    """
    rows: Rows = {}
    for kind in settings.texts:
        with tempfile.TemporaryDirectory() as folder:
            size = int(settings.megabytes * 1e6)
            small, large = (write(Path(folder), kind, one) for one in (size // 10, size))
            tenth, full = (measure(_CACHE, settings.model, path) for path in (small, large))
            inspected = peak_of("-m", "seqshard", "inspect", large, "--model", settings.model, *json.loads(_KEYS))[1]
            whole = measure(_ONE_PIECE, settings.model, small) if small.suffix == ".txt" else None
        if whole and whole.targets != tenth.targets:
            report.fail(f"Of {kind}, {tenth.targets:,} tokens are learned, but one piece has {whole.targets:,}.")
        rows[kind] = {"tokens": full.targets, "s": full.seconds, "cache, MiB": full.mib, "inspect, MiB": inspected}
        rows[kind] |= {"a tenth, s": tenth.seconds, "a tenth, MiB": tenth.mib}
        rows[kind] |= {"in one piece, s": whole.seconds, "in one piece, MiB": whole.mib} if whole else {}
        report.target(f"the peak for {kind}, in MiB,", max(full.mib, inspected), "under", 1024)
        report.target(f"the time for ten times as much {kind}", full.seconds / tenth.seconds, "at most", 12)
    report.table(f"{settings.megabytes:g} MB", rows)


def write(folder: Path, kind: str, size: int) -> Path:
    """`size` is in bytes of UTF-8. One emoji makes Python hold each character of a text in four bytes."""
    if kind == "cjk":
        text = np.random.default_rng(0).integers(0x4E00, 0x5A00, size // 3, dtype="<u4").tobytes().decode("utf-32-le")
    elif kind == "spaces":
        text = "a" + " " * (size - 2) + "a"
    else:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        code = "".join(file.read_text("utf-8") for file in files).encode("ascii", "ignore").decode()
        text = (code * (size // len(code) + 1))[:size]
        text = "🙂" + text[4:] if kind == "emoji" else text
    path = folder / f"{size}.{'jsonl' if kind == 'chat' else 'txt'}"
    if kind == "chat":
        text = json.dumps({"messages": [{"role": "user", "content": "Go on."}, {"role": "assistant", "content": text}]})
    path.write_text(text, "utf-8")
    return path


def measure(program: str, model: str, path: Path) -> Cost:
    last_line, mib = peak_of("-c", program, model, path)
    seconds, targets = last_line.split()
    return Cost(float(seconds), int(targets), mib)


def peak_of(*arguments: str | Path) -> tuple[str, float]:
    """The last line that Python prints when it is given these arguments, and its peak in MiB."""
    command = [sys.executable, "-c", _MEASURE, *arguments]
    *_, line, peak = subprocess.run(command, check=True, stdout=subprocess.PIPE, encoding="utf-8").stdout.splitlines()
    return line, int(peak) / MIB
