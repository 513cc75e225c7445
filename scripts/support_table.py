"""Run `seqshard verify --tiny` on every causal and image-text architecture, and write the lists of docs/support.md.

With model types as arguments, it checks only those. Their rows are rewritten if the page is of the same versions.
Each exact type with routed experts is also checked with expert parallelism.
It exits with 1 if any architecture is a mismatch.
"""

import argparse
import re
import sys
import warnings
from collections import Counter, defaultdict

import torch
import transformers
from architectures import EP, MODEL_TYPES, PAGE, SP, Row, ep_verdict_of, listed_rows, status_of, verdicts_of

from seqshard.patches.families.base import FAMILIES
from seqshard.verification.ranks import Ranks
from seqshard.verification.verdict import Verdict

MARK = "<!-- scripts/support_table.py writes all that follows. -->"
VERSIONS = f"transformers {transformers.__version__} and torch {torch.__version__.partition('+')[0]}"
STATUSES = ("mismatch", "exact", "refused", "not checkable")
# The usual reasons, each with the heading that the page lists it under. A pattern's group is the entry's note.
_REASONS = {
    r"\S+ \((\w+)\) may mix tokens.*": "A module may mix tokens",
    r"\S+ \((\w+)\) is not causal self-attention.*": "A module is not causal self-attention",
    r"()\w+ is not a decoder with a language-model head.*": "It is not a decoder with a head",
    r"()\w+ \(model type '[\w.-]+'\) belongs to no registered family.*": "No family is registered",
    r"The stock model cannot be built from this config \((\w+).*": "The stock model cannot be built",
}


def row_of(model_type: str, verdicts: dict[str, Verdict]) -> Row:
    status, first = status_of(verdicts), verdicts[""]
    if not first:
        return Row(status, *_heading_and_note(first.reason))
    heading = FAMILIES[model_type].__name__
    if "text_config" in transformers.CONFIG_MAPPING[model_type].sub_configs:
        heading += f" ({', '.join(first.media) or 'text only'})"
    notes = [name if one else f"{one.status} with {name}" for name, one in verdicts.items() if name]
    if any(comparison.in_fp64 for one in verdicts.values() for comparison in one.comparisons):
        notes.append("fp64")
    return Row(status, heading, "; ".join(notes))


def _heading_and_note(reason: str) -> tuple[str, str]:
    reason = " ".join(reason.split())
    for pattern, heading in _REASONS.items():
        if found := re.fullmatch(pattern, reason):
            return heading, found[1]
    return reason.rstrip(".").replace("<", r"\<"), ""


def listing(rows: dict[str, Row]) -> str:
    counts = Counter(row.status for row in rows.values())
    media = Counter(kind for row in rows.values() if row.status == "exact" for kind in row.media)
    with_ep = Counter(row.ep_status for row in rows.values() if row.ep_status)
    lines = [
        f"Of {len(rows)} architectures in {VERSIONS}, at sp={SP}: **{counts['exact']} exact**, "
        f"{counts['refused']} refused, {counts['not checkable']} not checkable, {counts['mismatch']} mismatched. "
        f"**{media['image']} are exact with images**, {media['video']} with video and {media['audio']} with audio. "
        f"Of the {with_ep.total()} exact ones with routed experts, **{with_ep['exact']} are exact at ep={EP}**."
    ]
    for status in filter(counts.get, STATUSES):
        entries = defaultdict(list)
        for name, row in sorted(rows.items()):
            if row.status == status:
                entries[row.heading].append(f"`{name}` ({row.note})" if row.note else f"`{name}`")
        lines += ["", f"## {status.capitalize()}", ""]
        lines += [f"- **{heading}:** {', '.join(entries[heading])}" for heading in sorted(entries)]
    return "\n".join(lines)


def checked(model_types: list[str]) -> dict[str, Row]:
    rows = {}
    with Ranks(SP) as ranks:
        for name in model_types:
            verdicts = verdicts_of(name, ranks)
            rows[name] = row_of(name, verdicts)
            print(f"{name}: {'. '.join(filter(None, rows[name]))}.", flush=True)
            for verdict in verdicts.values():
                if verdict.status == "mismatch":
                    print(verdict, flush=True)
    return rows


def checked_with_ep(rows: dict[str, Row]) -> dict[str, Row]:
    marked = {}
    with Ranks(EP, EP) as ranks:
        for name in sorted(name for name, row in rows.items() if row.status == "exact"):
            verdict = ep_verdict_of(name, ranks)
            marked[name] = rows[name].with_ep(None if verdict is None else verdict.status)
            if verdict is not None:
                print(f"{name}: exact at ep={EP}." if verdict else verdict, flush=True)
    return marked


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", metavar="MODEL_TYPE")
    parser.add_argument("--only-ep", action="store_true", help="keep the rows, and check only expert parallelism")
    chosen = (options := parser.parse_args()).model_types
    if unknown := set(chosen) - set(MODEL_TYPES):
        parser.error(f"transformers {transformers.__version__} has no causal or image-text model {min(unknown)!r}.")
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")  # many classes warn of their own defaults
    introduction, _, written = PAGE.read_text(encoding="utf-8").partition(MARK)
    is_current, names = f"{VERSIONS}," in written, chosen or MODEL_TYPES
    if options.only_ep and not is_current:
        parser.error(f"The page is not of {VERSIONS}, so its rows cannot be kept. Leave --only-ep out.")
    rows = {name: row for name, row in listed_rows().items() if name in names} if options.only_ep else checked(names)
    rows |= checked_with_ep(rows)
    if not chosen or is_current:
        PAGE.write_text(f"{introduction}{MARK}\n\n{listing(listed_rows() | rows if chosen else rows)}\n", "utf-8")
    return int(any("mismatch" in (row.status, row.ep_status) for row in rows.values()))


if __name__ == "__main__":
    sys.exit(main())
