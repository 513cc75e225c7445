"""Run `seqshard verify --tiny` on every causal and image-text architecture, and write the tables of docs/support.md.

With model types as arguments, it checks only those. Their rows are rewritten if the page is of the same versions.
It exits with 1 if any architecture is a mismatch.
"""

import argparse
import re
import sys
import warnings
from collections import Counter

import torch
import transformers
from architectures import MODEL_TYPES, PAGE, SP, listed_rows, status_of, verdicts_of

from seqshard.patches.families.base import FAMILIES
from seqshard.verification.ranks import Ranks
from seqshard.verification.verdict import Verdict

MARK = "<!-- scripts/support_table.py writes all that follows. -->"
VERSIONS = f"transformers {transformers.__version__} and torch {torch.__version__.partition('+')[0]}"
STATUSES = ("mismatch", "exact", "refused", "not checkable")
# The page explains these once.
_SHORT_FORMS = {
    r"^\S+ \((\w+)\) may mix tokens.*": r"`\1` may mix tokens.",
    r"^\S+ \((\w+)\) is not causal self-attention.*": r"`\1` is not causal self-attention.",
    r"^(\w+) is not a decoder with a language-model head.*": r"`\1` is not a decoder with a head.",
    r"^\w+ \(model type '([\w.-]+)'\) belongs to no registered family.*": r"No family is registered for `\1`.",
    r"(\(\w+: .{60}\S*) .*\)\.$": r"\1 ...).",
}


def note_of(model_type: str, verdicts: dict[str, Verdict]) -> str:
    if not (first := verdicts[""]):
        return _shortened(first.reason)
    notes = []
    if "text_config" in transformers.CONFIG_MAPPING[model_type].sub_configs:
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


def tables(rows: dict[str, tuple[str, str]]) -> str:
    counts = Counter(status for status, _ in rows.values())
    lines = [
        f"Of {len(rows)} architectures in {VERSIONS}, at sp={SP}: **{counts['exact']} exact**, "
        f"{counts['refused']} refused, {counts['not checkable']} not checkable, {counts['mismatch']} mismatched."
    ]
    for status in filter(counts.get, STATUSES):
        columns = ["Model type", *(["Family", "Notes"] if status == "exact" else ["Reason"])]
        lines += ["", f"## {status.capitalize()}", "", f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
        lines += [row for _, (found, row) in sorted(rows.items()) if found == status]
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    chosen = parser.parse_args().model_types
    if unknown := set(chosen) - set(MODEL_TYPES):
        parser.error(f"transformers {transformers.__version__} has no causal or image-text model {min(unknown)!r}.")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")  # many classes warn of their own defaults
    rows = {}
    with Ranks(SP) as ranks:
        for name in chosen or MODEL_TYPES:
            verdicts = verdicts_of(name, ranks)
            rows[name] = status_of(verdicts), row_of(name, verdicts)
            print(f"{name}: {status_of(verdicts)}. {note_of(name, verdicts)}", flush=True)
            for verdict in verdicts.values():
                if verdict.status == "mismatch":
                    print(verdict, flush=True)
    introduction, _, written = PAGE.read_text(encoding="utf-8").partition(MARK)
    if not chosen or f"{VERSIONS}," in written:
        PAGE.write_text(f"{introduction}{MARK}\n\n{tables(listed_rows() | rows if chosen else rows)}\n", "utf-8")
    return int(any(status == "mismatch" for status, _ in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
