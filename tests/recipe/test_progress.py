"""The lines that a run prints."""

from transformers import TrainerState

from seqshard.recipe import progress
from seqshard.recipe.progress import Progress


def test_a_steps_line_has_its_number_its_rates_and_the_time_left_at_the_pace_after_the_first(capsys, monkeypatch):
    lines, state = Progress([], "loss"), TrainerState(global_step=500, max_steps=1000)  # a resumed run
    logs = {"loss": 1.23456, "grad_norm": 0.5, "learning_rate": 2e-5, "epoch": 0.1, "tokens_per_second": 12345.6}
    logs |= {"tflops_per_device": 400.0, "mfu": 0.4123, "peak_memory_gib": 61.234}
    for start, end in ((0, 100), (100, 110), (110, 120)):
        monkeypatch.setattr(progress, "monotonic", lambda start=start: start)
        lines.on_step_begin(None, state, None)
        state.global_step += 1
        monkeypatch.setattr(progress, "monotonic", lambda end=end: end)
        lines.on_log(None, state, None, logs=logs)
    assert capsys.readouterr().out.splitlines()[-1] == (
        "step  503/1000 | loss 1.2346 | grad norm 0.500 | lr 2.00e-05 | 12,346 tokens/s | MFU 41.2% | 61.2 GiB | "
        "1h 22m left"
    )


def test_an_evaluations_line_has_each_source_and_only_the_first_rank_prints(capsys):
    logs = {"eval_loss": 2.0, "eval_code_loss": 1.0, "eval_chat_loss": 3.0, "eval_runtime": 1.0}
    for is_first in (True, False):
        state = TrainerState(global_step=3, max_steps=9, is_world_process_zero=is_first)
        Progress(["code", "chat"], "loss").on_log(None, state, None, logs=logs)
    assert capsys.readouterr().out == "step 3/9 | held-out loss 2.0000 | code 1.0000 | chat 3.0000\n"
