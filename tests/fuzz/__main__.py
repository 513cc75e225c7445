"""Fuzz one reader at length: python -m tests.fuzz data_files --cases 50000."""

import argparse
import faulthandler
import os
import resource
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tests.fuzz.harness import fuzz

parser = argparse.ArgumentParser(prog="python -m tests.fuzz", description="Fuzz one of seqshard's readers.")
parser.add_argument("reader", choices=["recipes", "data_files", "handoffs"])
parser.add_argument("--cases", type=int, default=30_000)
parser.add_argument("--seed", type=int, default=0, help="of the first case")
arguments = parser.parse_args()

os.environ["HF_HUB_OFFLINE"] = "1"
faulthandler.enable()
resource.setrlimit(resource.RLIMIT_DATA, (8 * 2**30,) * 2)  # so that a finding does not take the machine down
case, folder = import_module(f"tests.fuzz.{arguments.reader}").Fuzzer(), Path(tempfile.mkdtemp(prefix="seqshard-"))
print(f"The latest case's seed and file are in {folder}, which a finding or a crash leaves behind.", flush=True)
report = fuzz(case, range(arguments.seed, arguments.seed + arguments.cases), folder)
print(report)
if not report.findings:
    shutil.rmtree(folder)
sys.exit(bool(report.findings))
