"""No trained step is lost between the end of `train` and the end of a script's `save_model`."""

import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, TrainerCallback

import seqshard
from seqshard.trainer.output.model_files import holds_model
from tests.support.launchers import EXTRAS, launcher
from tests.support.models import tiny
from tests.support.processes import Run
from tests.support.training import SAMPLES, make_trainer, one_process
from tests.trainer.faults.test_scripts import STATED_SECONDS, script, terminate

pytestmark = pytest.mark.slow

STEPS = 2


def trains_then(then, pp=1, callbacks=None, precision=None, **arguments):
    """A user's ranks wait longer for each other, and for a save after SIGTERM."""
    for name in ("callers.PATIENCE_SECONDS", "callers.SHARDED_PATIENCE_SECONDS", "signals.REPRIEVE_SECONDS"):
        patch(f"seqshard.trainer.faults.{name}", 1.5).start()
    torch.manual_seed(0)
    mesh, options = seqshard.init_mesh(sp=2 // pp, pp=pp), {"callbacks": callbacks, "eval_dataset": SAMPLES}
    arguments |= {"max_steps": STEPS, "train_sampling_strategy": "sequential", "bf16": precision == "bf16"}
    trainer = make_trainer(mesh, tiny(), "out", options, **arguments)
    trainer.train()
    then(trainer)


def assert_trained(folder):
    _, expected = one_process(tiny(), [range(4 * STEPS)], 4)
    torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected, atol=1e-4, rtol=0)


def saves_alone(trainer):
    if trainer.is_world_process_zero():
        trainer.save_model()
        trainer.save_state()


def saves_alone_before_a_barrier(trainer):
    saves_alone(trainer)
    dist.barrier()


def saves_alone_and_goes_on(trainer):
    """Rank 1 must not take the first save for its own."""
    saves_alone(trainer)
    trainer.evaluate()
    time.sleep(trainer.is_world_process_zero())
    trainer.save_model("second")
    assert_trained("second")


def saves_alone_without_a_group(trainer):
    dist.destroy_process_group()
    saves_alone(trainer)


def pushes_alone(trainer):
    with patch("huggingface_hub.HfApi.upload_folder", side_effect=lambda **_: assert_trained("out")) as upload:
        trainer.hub_model_id, trainer.push_in_progress = "someone/model", None
        trainer.create_model_card = lambda **_: None
        if trainer.is_world_process_zero():
            trainer.push_to_hub()
            upload.assert_called_once()


@pytest.mark.parametrize(
    ("name", "then"),
    [
        ("ddp", saves_alone),
        ("ddp", saves_alone_and_goes_on),
        pytest.param("ddp", saves_alone_without_a_group, marks=pytest.mark.exhaustive),
        pytest.param("ddp", pushes_alone, marks=pytest.mark.exhaustive),
        pytest.param("zero2", saves_alone_before_a_barrier, marks=EXTRAS),
    ],
)
def test_rank_0_may_save_alone_if_it_holds_all_weights(tmp_path, name, then):
    with Run.forked(tmp_path, trains_then, then, environment=launcher(name)) as run:
        assert run.end(90) == [0, 0] and not run.messages, run.stderr
    assert_trained(tmp_path / "out")


def saves_alone_and_together(trainer):
    saves_alone(trainer)
    dist.barrier()
    trainer.save_model("together")


@pytest.mark.extras
def test_alone_under_zero_it_saves_the_rounded_weights_and_says_so(tmp_path):
    environment = launcher("zero1", precision="bf16")
    with Run.forked(tmp_path, trains_then, saves_alone_and_together, precision="bf16", environment=environment) as run:
        assert run.end(90) == [0, 0], run.stderr
    assert any("rounded to bf16" in message for message in run.messages)
    alone, masters = (
        AutoModelForCausalLM.from_pretrained(tmp_path / name).lm_head.weight for name in ("out", "together")
    )
    assert torch.equal(alone, masters.bfloat16().float()) and not torch.equal(alone, masters)


@pytest.mark.parametrize(
    ("name", "pp", "then"),
    [
        ("fsdp2", 1, saves_alone_before_a_barrier),
        ("ddp", 2, saves_alone),
        pytest.param("zero3", 1, saves_alone, marks=[*EXTRAS, pytest.mark.exhaustive]),
    ],
)
def test_with_sharded_weights_that_fails_and_keeps_the_training(tmp_path, name, pp, then):
    with Run.forked(tmp_path, trains_then, then, pp, environment=launcher(name)) as run:
        assert run.end(90)[0] == 1
    (message,) = run.messages
    assert "Call it on every rank" in message and message.endswith("The model, as train() left it, is saved in out.")
    assert_trained(tmp_path / "out")


def comes_late(trainer):
    """Rank 0 has begun by the time that rank 1 comes, and has not finished."""
    trainer.model.register_state_dict_pre_hook(lambda *_: time.sleep(1.5))
    time.sleep(2 * dist.get_rank())
    trainer.save_model()
    assert_trained("out")
    trainer.model.lm_head.weight.data[0] = torch.nan
    time.sleep(2 * dist.get_rank())
    with pytest.raises(seqshard.CheckpointError, match="is not finite"):
        trainer.save_model()
    dist.barrier()


def test_a_rank_that_comes_late_still_waits_for_the_files_and_gets_the_error(tmp_path):
    with Run.forked(tmp_path, trains_then, comes_late) as run:
        assert run.end(90) == [0, 0], run.stderr


def saves_in_a_file(trainer):
    Path("taken").touch()
    trainer.save_model("taken/model")


def test_a_folder_that_cannot_be_made_loses_no_training(tmp_path):
    with Run.forked(tmp_path, trains_then, saves_in_a_file) as run:
        assert run.end(90) == [1, 1]
    assert "cannot be saved in taken/model" in run.messages[0] and "saved in out/rescued-step-2" in run.messages[0]
    assert_trained(tmp_path / "out/rescued-step-2")


class TerminateAtTheEnd(TrainerCallback):
    def on_train_end(self, *_, **__):
        terminate(None)


def saves(trainer):
    trainer.save_model()
    Path("went-on").touch()


def signalled_before_the_save(trainer):
    terminate(None)
    saves(trainer)


def signalled_before_an_evaluation(trainer):
    if dist.get_rank() == 1:
        terminate(None)
    trainer.evaluate()
    saves(trainer)


def signalled_in_other_work(trainer):
    terminate(None)
    time.sleep(60)


@pytest.mark.parametrize(
    ("name", "then", "callbacks", "folder", "status"),
    [
        ("ddp", saves, [TerminateAtTheEnd()], "out", 143),
        ("fsdp2", signalled_before_the_save, None, "out", 143),
        ("ddp", signalled_before_an_evaluation, None, "out/rescued-step-2", 143),
        ("fsdp2", signalled_in_other_work, None, "out/rescued-step-2", -signal.SIGTERM),
        pytest.param(
            "ddp", signalled_in_other_work, None, "out/rescued-step-2", -signal.SIGTERM, marks=pytest.mark.exhaustive
        ),
    ],
)
def test_sigterm_after_the_last_step_loses_no_step(tmp_path, name, then, callbacks, folder, status):
    with Run.forked(tmp_path, trains_then, then, callbacks=callbacks, environment=launcher(name)) as run:
        assert run.end(50) == [status] * 2, run.stderr
    assert_trained(tmp_path / folder)
    assert run.messages[-1].endswith(f"is saved in {folder}.") and not (tmp_path / "went-on").exists()


def waits_for_a_signalled_rank(trainer):
    if dist.get_rank() == 1:
        signalled_in_other_work(trainer)
    try:
        dist.barrier()
    except RuntimeError:
        sys.excepthook(*sys.exc_info())  # as Python does in a script, but not in multiprocessing's child
        raise


def test_nor_does_the_error_that_another_ranks_end_raises(tmp_path):
    with Run.forked(tmp_path, trains_then, waits_for_a_signalled_rank) as run:
        assert run.end(50) == [1, -signal.SIGTERM], run.stderr
    assert_trained(tmp_path / "out/rescued-step-2")


def signalled_after_the_save(trainer):
    trainer.save_model()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    signalled_in_other_work(trainer)


def test_once_the_model_is_saved_sigterm_is_the_scripts_again(tmp_path):
    with Run.forked(tmp_path, trains_then, signalled_after_the_save) as run:
        assert run.end(50) == [-signal.SIGTERM] * 2, run.stderr
    assert holds_model(tmp_path / "out") and not list(tmp_path.glob("out/rescued*"))


def stop_or_give_up(trainer):
    """The timeout is short only from here on, or a busy machine would reach it earlier."""
    if dist.get_rank() == 0:
        os.kill(os.getpid(), signal.SIGSTOP)
    for group in (dist.group.WORLD, trainer.mesh.sp_group):
        group.set_timeout(timedelta(seconds=2))


def test_a_stopped_rank_0_takes_the_store_along_and_the_others_end_by_the_timeout(tmp_path):
    with Run.forked(tmp_path, script, stop_or_give_up, [0, 1]) as run:
        run.wait_for("struck")
        run.wait_until(lambda: run.statuses == [None, 1], 2 + STATED_SECONDS)
    assert run.messages[0].startswith(f"Rank 0 (process {run.processes[0].pid}) is stopped")
