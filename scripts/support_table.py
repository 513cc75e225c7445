"""Run `seqshard verify --tiny` on every causal and image-text architecture, and write the tables of docs/support.md.

With model types as arguments, it checks only those, prints their rows and writes nothing.
It exits with 1 if any architecture is a mismatch.
"""

import argparse
import re
import sys
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from architectures import MODEL_TYPES, SP, status_of, verdicts_of
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from seqshard.patches.family import FAMILIES
from seqshard.verification.ranks import Ranks
from seqshard.verification.verdict import Verdict

PAGE = Path(__file__).parent.parent / "docs/support.md"
MARK = "<!-- scripts/support_table.py writes all that follows. -->"
STATUSES = ("mismatch", "exact", "refused", "not checkable")
# The page explains these once.
_SHORT_FORMS = {
    r"^\S+ \((\w+)\) may mix tokens.*": r"`\1` may mix tokens.",
    r"^\S+ \((\w+)\) is not causal self-attention.*": r"`\1` is not causal self-attention.",
    r"^(\w+) is not a decoder with a language-model head.*": r"`\1` is not a decoder with a head.",
    r"^\w+ \(model type '([\w-]+)'\) belongs to no registered family.*": r"No family is registered for `\1`.",
    r"(\(\w+: .{60}\S*) .*\)\.$": r"\1 ...).",
}


def note_of(model_type: str, verdicts: dict[str, Verdict]) -> str:
    if not (first := verdicts[""]):
        return _shortened(first.reason)
    notes = []
    if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        notes.append("With images." if any(one.batch == "images" for one in first.comparisons) else "Text only.")
    if passed := [name for name, one in verdicts.items() if name and one]:
        notes.append(f"Also with {'; '.join(passed)}.")
    notes += [f"With {name}, {one.status}: {_shortened(one.reason)}" for name, one in verdicts.items() if not one]
    if any(comparison.in_fp64 for one in verdicts.values() for comparison in one.comparisons):
        notes.append("Settled in fp64.")
    return " ".join(notes)


def _shortened(reason: str) -> str:
    for pattern, short in _SHORT_FORMS.items():
        reason = re.sub(pattern, short, reason)
    return reason.replace("|", r"\|").replace("<", r"\<")


def row_of(model_type: str, verdicts: dict[str, Verdict]) -> str:
    family = f" `{FAMILIES[model_type].__name__}` |" if status_of(verdicts) == "exact" else ""
    return f"| `{model_type}` |{family} {note_of(model_type, verdicts)} |"


def tables(results: dict[str, dict[str, Verdict]]) -> str:
    counts = Counter(map(status_of, results.values()))
    versions = f"transformers {transformers.__version__} and torch {torch.__version__.partition('+')[0]}"
    lines = [
        f"Of {len(results)} architectures in {versions}, at sp={SP}: **{counts['exact']} exact**, "
        f"{counts['refused']} refused, {counts['not checkable']} not checkable, {counts['mismatch']} mismatched."
    ]
    for status in filter(counts.get, STATUSES):
        columns = ["Model type", *(["Family", "Notes"] if status == "exact" else ["Reason"])]
        lines += ["", f"## {status.capitalize()}", "", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
        lines += [row_of(name, verdicts) for name, verdicts in results.items() if status_of(verdicts) == status]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    chosen = parser.parse_args().model_types
    if unknown := set(chosen) - set(MODEL_TYPES):
        parser.error(f"transformers {transformers.__version__} has no causal or image-text model {min(unknown)!r}.")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")  # many classes warn of their own defaults
    results = {}
    with Ranks(SP) as ranks:
        for name in chosen or MODEL_TYPES:
            results[name] = verdicts = verdicts_of(name, ranks)
            print(f"{name}: {status_of(verdicts)}. {note_of(name, verdicts)}", flush=True)
            for verdict in verdicts.values():
                if verdict.status == "mismatch":
                    print(verdict, flush=True)
    if not chosen:
        PAGE.write_text(f"{PAGE.read_text().partition(MARK)[0]}{MARK}\n\n{tables(results)}\n")
    return int("mismatch" in map(status_of, results.values()))


if __name__ == "__main__":
    sys.exit(main())
