"""Run seeded cases, and gather by kind all that is neither a right reading nor a clear refusal."""

import random
import resource
import signal
import sys
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

CPU_SECONDS, GROWTH_BYTES, MESSAGE_CHARACTERS = 10, 256 * 2**20, 1000
READ, REFUSED = "read", "refused"


class Hang(BaseException):
    """No `except Exception` of a reader can take it for a bad file."""


@dataclass
class Report:
    outcomes: Counter = field(default_factory=Counter)
    findings: dict = field(default_factory=dict)
    """For each kind, the seeds and their messages."""

    def __str__(self):
        lines = [", ".join(f"{count:,} {name}" for name, count in sorted(self.outcomes.items()))]
        for kind, cases in self.findings.items():
            lines += [f"{len(cases):,} × {kind}", *(f"  seed {seed}: {text[:400]!r}" for seed, text in cases[:3])]
        return "\n".join(lines)


def fuzz(case, seeds, folder):
    """`case(rng, folder)` gives its outcome. If it kills the process, `folder` still holds its seed and its file."""
    report, before = Report(), signal.signal(signal.SIGPROF, _interrupt)
    try:
        for seed in seeds:
            (folder / "seed").write_text(f"{seed}\n")
            try:
                outcome = _within_limits(case, seed, folder)
            except (Exception, Hang) as error:
                report.findings.setdefault(_kind(error), []).append((seed, str(error)))
                outcome = "findings"
            report.outcomes[outcome] += 1
    finally:
        signal.signal(signal.SIGPROF, before)
    return report


def _within_limits(case, seed, folder):
    peak = _peak_bytes()
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        outcome = case(random.Random(seed), folder)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    assert _peak_bytes() - peak < GROWTH_BYTES, f"the peak memory grew by {_peak_bytes() - peak:,} bytes"
    return outcome


def _interrupt(*_):
    raise Hang(f"no answer in {CPU_SECONDS} s of CPU time")


def _peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _kind(error):
    frames = [one for one in traceback.extract_tb(error.__traceback__) if one.name != "_interrupt"]
    last = [one for one in frames if {"seqshard", "fuzz"} & set(Path(one.filename).parts[-3:-1])][-1]
    return f"{type(error).__name__} at {Path(last.filename).name}:{last.lineno}"


def refusal(error, *places):
    """A message is one short line that a terminal shows as it is. It starts with the place, and ends in a remedy."""
    message = str(error)
    assert message.isprintable(), message
    assert len(message) <= MESSAGE_CHARACTERS, message
    assert message.startswith(places), message
    assert message.endswith((".", "?")) and (". " in message or "should" in message), message
    return REFUSED
