"""A rank's peak memory for each added token, with checkpointing on for all.

At a length that a CPU can run, the peak may lie in a stage whose memory hardly grows, such as the embedding's backward.
So each stage of the step is measured. The steepest one holds the peak of any long row, and the targets go by it.
"""

from types import SimpleNamespace

from benchmarks import llama, ranks
from benchmarks.agreement import OURS
from benchmarks.llama import DEEPSPEED_TILED, OURS_TILED, STOCK
from benchmarks.report import Report
from benchmarks.steps import STAGES, Contender

STEEPEST = "steepest stage"


def stage_peaks(report: Report, contenders: dict[str, Contender], vocabulary: int, tokens: int) -> dict[str, list[int]]:
    """Each on the rank that has most. Stock comes first, and is the reference."""
    batch, peaks = llama.make_batch(vocabulary, tokens), {}
    for name, stages, error in llama.measure_each(report, contenders, batch, Contender.staged_outcome):
        peaks[name] = [max(ranks.gather(stage.peak)) for stage in stages]
        report.progress(f"{name}, {tokens:,} tokens: {max(peaks[name]) >> 20:,} MiB, worst gradient {error:.1e}")
    return peaks


def run(settings: SimpleNamespace, report: Report) -> None:
    stock = llama.make_model(settings, tied=True, checkpointed=True)
    contenders = llama.warm_up(report, llama.build(report, llama.makers(stock, settings)), settings)
    short, long = sorted(set(settings.lengths))
    before = stage_peaks(report, contenders, settings.vocabulary, short)
    after = stage_peaks(report, {name: contenders[name] for name in before}, settings.vocabulary, long)

    rows, added = {}, 1024 * (long - short)
    for name, peaks in after.items():
        slopes = {stage: (high - low) / added for stage, low, high in zip(STAGES, before[name], peaks, strict=True)}
        rows[name] = slopes | {"whole step": (max(peaks) - max(before[name])) / added, STEEPEST: max(slopes.values())}

    def ratio(name: str, other: str) -> float | None:
        is_known = name in rows and other in rows and rows[other][STEEPEST] > 0
        return rows[name][STEEPEST] / rows[other][STEEPEST] if is_known else None

    report.comparison(
        "KiB for each added token", {name: row | {"over stock's": ratio(name, STOCK)} for name, row in rows.items()}
    )
    for name in (OURS, OURS_TILED):
        report.target(f"{name}: the memory for a token over stock's", ratio(name, STOCK), "at most", 0.1)
    report.target(f"{OURS_TILED}: the same over DeepSpeed's with tiles", ratio(OURS_TILED, DEEPSPEED_TILED), "under", 1)
