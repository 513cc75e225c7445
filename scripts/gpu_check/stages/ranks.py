"""Two ranks at sp=2 on packed documents, against one rank, and against themselves after resuming."""

import shutil

from gpu_check.training import Run, check_agreement, check_learning, library_source, llama, save_llama, show_steps
from gpu_check.work import Work

# Small, because the exchanges go through the host, and the ranks take turns on the GPU.
_FULL = llama(2, 1024, 8, 8192), 16384, 3e-4
_TINY = llama(2, 256, 8, 4096), 64, 1e-3
_STEPS, _SAVED_STEP = 6, 3


def run(work: Work) -> None:
    sizes, length, learning_rate = _TINY if work.is_rehearsal else _FULL
    source = "".join(library_source(6 * _STEPS * length))
    # In each stretch of four characters for each token of a row: one long document, and a few short ones.
    cuts = [start + int(part * length) for start in range(0, len(source), 4 * length) for part in (0, 3, 3.5, 3.7)]
    texts = [text for start, end in zip(cuts, [*cuts[1:], None], strict=True) if (text := source[start:end]).strip()]
    save_llama(work, sizes, texts)

    def start(name: str, ranks: int) -> Run:
        return Run(
            work, name, texts, length, ranks, max_steps=_STEPS, save_steps=_SAVED_STEP, learning_rate=learning_rate
        )

    one, two, runs = start("one", 1), start("two", 2), {}
    with work.part("One rank"):
        runs["one"] = one.finish()
    with work.part("Two ranks"):
        runs["two"] = two.finish()
        checkpoint = f"checkpoint-{_SAVED_STEP}"
        shutil.copytree(two.output / checkpoint, work.folder / "resumed" / checkpoint)
        runs["resumed"] = (resumed := start("resumed", 2)).finish()[_SAVED_STEP:]
        if "Resuming from" not in resumed.printed:
            work.fail("The run `resumed` started anew.")
        check_agreement(work, "The resumed and the unbroken run", runs["resumed"], runs["two"][_SAVED_STEP:])
    show_steps(work, runs)
    if {"one", "two"} <= runs.keys():
        check_learning(work, "two", runs["two"])
        check_agreement(work, "Two ranks and one", runs["two"], runs["one"])
