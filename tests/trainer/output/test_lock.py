"""One run at a time has an output folder, and only for as long as it lives."""

import errno
import os
import signal
import time
from pathlib import Path
from unittest.mock import patch

import pytest
import torch.distributed as dist
from transformers import TrainerCallback

import seqshard
from seqshard.recipe.run import FineTuning
from seqshard.trainer.output.lock import LOCK_FILE
from tests.support.launchers import launched
from tests.support.models import tiny
from tests.support.processes import Run
from tests.support.runs import SAVING, contents, launch, outcome, script, small_recipe
from tests.support.training import make_trainer

pytestmark = pytest.mark.slow


def wait():
    Path("waiting").touch()
    while not Path("go").exists():
        time.sleep(0.05)


class WaitInStepTwo(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1:
            wait()


def waiting_recipe(recipe):
    job = FineTuning(recipe, seqshard.init_mesh(sp=2))
    job.trainer.add_callback(WaitInStepTwo)
    job.run()


def test_a_second_recipe_is_refused_and_changes_nothing(ranks, tmp_path):
    recipe = small_recipe(tmp_path)
    with Run.forked(tmp_path, waiting_recipe, recipe()) as run:
        run.wait_for("waiting")
        before = contents(tmp_path / "out")
        for keys in (["resume=false", "overwrite=true"], []):
            message = launch(ranks(sp=2), recipe(*keys))
            assert contents(tmp_path / "out") == before
            assert f"in use by another run (process {run.processes[0].pid} on" in message
        (tmp_path / "go").touch()
        assert run.end() == [0, 0], run.stderr
    assert not list(tmp_path.glob("out/_seqshard*"))


def test_a_refused_recipe_leaves_no_folder_behind(ranks, tmp_path):
    recipe = small_recipe(tmp_path)(f"output_dir={tmp_path}/new/out", "data.max_length=2")
    assert "max_length" in launch(ranks(sp=2), recipe)
    assert not (tmp_path / "new").exists()


def script_that_waits_before_and_after_saving():
    made = make_trainer(seqshard.init_mesh(), tiny(), "out", **SAVING)
    made.train()
    wait()
    made.save_model()
    Path("saved").touch()
    time.sleep(240)


def test_a_script_has_its_folder_until_it_has_saved_the_model(ranks, tmp_path):
    with Run.forked(tmp_path, script_that_waits_before_and_after_saving, ranks=1) as run:
        run.wait_for("waiting")
        before = contents(out := tmp_path / "out")
        message = outcome(ranks(sp=2), tiny(), out)
        assert contents(out) == before and "in use by another run" in message
        message = outcome(ranks(sp=2), tiny(), tmp_path / "other", saves=str(out))
        assert contents(out) == before and f"saved in {tmp_path}/other/rescued-step-3 instead" in message
        (tmp_path / "go").touch()
        run.wait_for("saved")
        assert outcome(ranks(sp=2), tiny(), out) is None


class LeaveChildAndDie(TrainerCallback):
    def on_save(self, *_, **__):
        if os.fork() == 0:  # as a data loader's worker, which takes seconds to notice
            time.sleep(240)
            os._exit(0)
        Path("waiting").touch()
        os.kill(os.getpid(), signal.SIGKILL)


def killed_script():
    script(seqshard.init_mesh(), tiny(), "out", trainer={"callbacks": [LeaveChildAndDie]}, dataloader_num_workers=1)


def test_a_killed_run_whose_children_live_on_does_not_block_the_next(ranks, tmp_path):
    with Run.forked(tmp_path, killed_script, ranks=1) as run:
        run.wait_until(lambda: run.statuses == [-signal.SIGKILL])
        assert outcome(ranks(sp=2), tiny(), tmp_path / "out", True) is None
        assert run.alive()


def two_trainers(mesh, folder):
    trainers = []
    for resume, steps in ((None, 1), (True, 2)):
        trainers.append(make_trainer(mesh, tiny(), folder, **{**SAVING, "max_steps": steps}))
        trainers[-1].train(resume)
    trainers[-1].save_model()
    dist.barrier()
    return [trainer.state.global_step for trainer in trainers]


def test_two_trainers_of_one_process_take_turns_in_a_folder(ranks, tmp_path):
    assert ranks(sp=2).run(two_trainers, tmp_path) == [[1, 2]] * 2


def without_flock(mesh, function, *arguments, **options):
    """As on a Lustre file system that is mounted without that option."""
    no_flock = patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    with no_flock, patch("seqshard.trainer.output.lock.LEASE_SECONDS", 2):
        return function(*[mesh] if mesh else [], *arguments, **options)


def test_a_lease_takes_the_place_of_a_lock_that_the_file_system_lacks(ranks, tmp_path):
    with Run.forked(tmp_path, without_flock, None, script_that_waits_before_and_after_saving, ranks=1) as run:
        run.wait_for("waiting")
        assert all("in use" in one for one in ranks(sp=2).run(without_flock, script, tiny(), tmp_path / "out"))
        run.processes[0].kill()
        assert ranks(sp=2).run(without_flock, script, tiny(), tmp_path / "out", True) == [None] * 2
    assert not list(tmp_path.glob("out/_seqshard*"))


class StopAndSeeTheLock(TrainerCallback):
    was_locked = None

    def on_step_end(self, args, state, control, **_):
        signal.raise_signal(signal.SIGTERM)

    def on_save(self, args, state, control, **_):
        self.was_locked = Path(args.output_dir, LOCK_FILE).exists()


def is_locked_in_the_last_save(mesh, folder):
    with launched({}), pytest.raises(SystemExit):
        make_trainer(mesh, tiny(), folder, {"callbacks": [callback := StopAndSeeTheLock()]}, max_steps=2).train()
    return callback.was_locked


def test_the_folder_stays_locked_while_sigterms_checkpoint_is_saved(ranks, tmp_path):
    assert ranks(sp=2).run(is_locked_in_the_last_save, tmp_path)[0]
    assert not (tmp_path / LOCK_FILE).exists()
