"""Run a command so that every Python process that it starts has the simulated CUDA device."""

import argparse
import os

from tests.support.simulated_cuda import Machine

parser = argparse.ArgumentParser(prog="python -m tests.support.simulated_cuda", description=__doc__)
parser.add_argument("--devices", type=int, default=Machine.devices, help="how many each process sees")
parser.add_argument("--capability", type=int, nargs=2, default=Machine.capability, metavar=("MAJOR", "MINOR"))
parser.add_argument("--counts", metavar="FOLDER", help="where each rank leaves its launches and host syncs")
parser.add_argument("program")
parser.add_argument("arguments", nargs=argparse.REMAINDER)
given = parser.parse_args()
variables = Machine(given.devices, tuple(given.capability)).environment(given.counts)
os.execvpe(given.program, [given.program, *given.arguments], os.environ | variables)
