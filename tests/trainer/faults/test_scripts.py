"""Faults in a user's script with `seqshard.Trainer`, on ranks that no launcher looks after."""

import os
import resource
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import TrainerCallback

import seqshard
from seqshard.trainer.checkpoints import folders
from seqshard.trainer.faults import watch
from seqshard.trainer.output.model_files import holds_model
from tests.support.chats import byte_tokenizer
from tests.support.launchers import ZERO3, launcher
from tests.support.methods import Judge, policy, prompts, train_method
from tests.support.models import tiny
from tests.support.processes import Run
from tests.support.training import SAMPLES, Collator, make_trainer

pytestmark = pytest.mark.slow

RUN = {
    "optim": "adamw_torch_fused",
    "learning_rate": 0.02,
    "lr_scheduler_type": "cosine",
    "per_device_train_batch_size": 1,
    "max_steps": 6,
    "save_strategy": "steps",
    "save_steps": 2,
    "ddp_find_unused_parameters": False,
}
STATED_SECONDS = 15
RESUME = "The run can resume from out/checkpoint-2."


def script(fault=None, culprits=(1,), sp=2, pp=1, resume=None, impatient=(), trainer=None, **arguments):
    """The culprits call `fault` in a forward of the third step, between two collectives.

    The `impatient` ranks are those that will be stuck. They are ended sooner than a user's, to save time.
    """
    mesh, model = seqshard.init_mesh(sp=sp, pp=pp), tiny(attention_dropout=0.2)
    if dist.get_rank() in impatient:
        watch.GRACE_SECONDS = 1
    model.config.name_or_path = "my model"
    made = make_trainer(mesh, model, "out", trainer, **{**RUN, **arguments})

    def strike(*_):
        if fault and dist.get_rank() in culprits and made.state.global_step == 2:
            hook.remove()
            if dist.get_rank() == culprits[-1]:
                Path("struck").touch()
            fault(made)

    hook = model.model.layers[-1 if mesh.is_last_stage else 0].mlp.register_forward_hook(strike)
    made.train(resume)
    made.save_model()


def ending(folder, fault, ranks=2, environment=None, **options):
    """The statuses and messages, once the run has ended in time and left its last checkpoint intact."""
    with Run.forked(folder, script, fault, ranks=ranks, environment=environment, **options) as run:
        run.wait_until(lambda: (folder / "struck").exists() or None not in run.statuses)
        statuses = run.end(STATED_SECONDS)
    assert not holds_model(folder / "out")
    assert folders.complete_checkpoints(folder / "out") and not list(folder.glob("out/*.unfinished"))
    return statuses, run


def finished(folder, **options):
    folder.mkdir(exist_ok=True)
    with Run.forked(folder, script, **options) as run:
        assert not any(run.end()), run.stderr
    return (folder / "out/model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return finished(tmp_path_factory.mktemp("unbroken"))


def die(_):
    os.kill(os.getpid(), signal.SIGKILL)


def divide(_):
    return 1 / 0


def hang(_):
    time.sleep(600)


def terminate(_):
    os.killpg(0, signal.SIGTERM)


@pytest.mark.parametrize("culprit", [1, pytest.param(0, marks=pytest.mark.exhaustive)])
def test_a_killed_rank_is_named_and_takes_its_workers_along(tmp_path, unbroken, culprit):
    statuses, run = ending(tmp_path, die, culprits=[culprit], dataloader_num_workers=1)
    assert statuses[culprit] == -signal.SIGKILL and statuses[1 - culprit] == 1
    (message,) = run.messages
    assert message.startswith(f"Rank {culprit} (process {run.processes[culprit].pid}) died") and RESUME in message
    assert "RankError: Rank" in run.stderr
    assert finished(tmp_path, resume=True) == unbroken


def divide_or_wait_in_the_store(_):
    """As a rank does while a new group connects. It holds the lock of the store's client meanwhile."""
    if dist.get_rank() == 0:
        dist.group.WORLD.get_group_store().wait(["never"])
    time.sleep(0.5)
    divide(_)


def stays_after_its_error(*args, **kwargs):
    """Its connections stay open, so the others learn nothing from them, as under NCCL."""
    try:
        script(*args, **kwargs)
    except ZeroDivisionError:
        while not Path("others-ended").exists():
            time.sleep(0.1)
        sys.exit(3)


@pytest.mark.parametrize(
    ("name", "sp", "pp"),
    [
        ("fsdp2", 1, 1),
        pytest.param("ddp", 2, 2, marks=pytest.mark.exhaustive),
        pytest.param("ddp", 2, 1, marks=pytest.mark.exhaustive),
        pytest.param("zero3", 2, 1, marks=[*ZERO3.marks, pytest.mark.exhaustive]),
    ],
)
def test_a_rank_that_raises_ends_those_that_wait_for_it(tmp_path, name, sp, pp):
    options = {"sp": sp, "pp": pp, "ranks": 2 * pp, "environment": launcher(name)}
    options["impatient"] = [] if (sp, pp) == (2, 1) else [0, 2, 3]  # the long cases wait as long as a user would
    with Run.forked(tmp_path, stays_after_its_error, divide, **options) as run:
        run.wait_for("struck")
        run.wait_until(lambda: run.statuses.count(None) == 1, STATED_SECONDS)
        (tmp_path / "others-ended").touch()
        assert run.end(STATED_SECONDS) == [1, 3, 1, 1][: 2 * pp]
    cause, end, *_ = run.messages
    assert cause.startswith(f"Rank 1 raised ZeroDivisionError (division by zero) at {__file__}") and RESUME in cause
    assert " was still at " in end


def test_so_it_ends_one_that_waits_in_the_store(tmp_path):
    with Run.forked(tmp_path, stays_after_its_error, divide_or_wait_in_the_store, [0, 1], impatient=[0]) as run:
        run.wait_for("struck")
        run.wait_until(lambda: run.statuses == [1, None], STATED_SECONDS)
    assert run.messages[0].startswith("Rank 1 raised ZeroDivisionError")


def hang_or_give_up(trainer):
    """The timeout is short only from here on, or a busy machine would reach it earlier."""
    if dist.get_rank() == 1:
        hang(trainer)
    while not Path("struck").exists():
        time.sleep(0.05)
    for group in (dist.group.WORLD, trainer.mesh.sp_group):
        group.set_timeout(timedelta(seconds=1))


def test_a_hung_rank_ends_by_the_timeout_and_says_where_it_was(tmp_path):
    statuses, run = ending(tmp_path, hang_or_give_up, culprits=[0, 1], impatient=[1])
    cause, end = run.messages
    assert statuses == [1, 1] and cause.startswith("Rank 0 waited 1 s for another rank") and RESUME in cause
    assert end == f"Rank 1 was still at {__file__}:{hang.__code__.co_firstlineno + 1}, and is ended."


def with_own_handler(*args, **kwargs):
    def handle(*_):
        time.sleep(2.5)  # longer than an impatient rank has after a fault
        Path("handled").write_text(str(sorted(os.listdir("out"))))

    signal.signal(signal.SIGTERM, handle)
    script(*args, **kwargs)


def test_sigterm_on_one_rank_saves_on_all_and_the_run_goes_on_exactly(tmp_path, unbroken):
    with Run.forked(tmp_path, with_own_handler, terminate, impatient=[1], save_strategy="no") as run:
        assert run.end() == [143, 143]
    assert run.messages == ["Stopped by SIGTERM after step 3. The run can resume from out/checkpoint-3."]
    assert "Traceback" not in run.stderr and (tmp_path / "handled").read_text() == "['checkpoint-3']"
    assert finished(tmp_path, resume=True) == unbroken


@pytest.mark.parametrize(
    ("name", "sp", "pp"),
    [
        ("fsdp2", 2, 1),
        pytest.param("zero3", 2, 1, marks=[*ZERO3.marks, pytest.mark.exhaustive]),
        pytest.param("ddp", 1, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_sigterm_cuts_an_evaluation_short_under_any_sharding(tmp_path, name, sp, pp):
    evaluations = {"trainer": {"eval_dataset": SAMPLES}, "eval_strategy": "steps", "eval_steps": 3}
    options = {"sp": sp, "pp": pp, "environment": launcher(name), **evaluations}
    statuses, run = ending(tmp_path, terminate, **options)
    assert statuses == [143, 143] and "out/checkpoint-3" in run.messages[0] and "eval_loss" not in run.stdout
    assert finished(tmp_path, resume=True, **options) == finished(tmp_path / "unbroken", **options)


class TerminateInStep3(TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2 and dist.get_rank() == 1:
            terminate(None)


def grpo(folder, resume=None, callbacks=None):
    options = {"train_dataset": prompts(), "processing_class": byte_tokenizer(), "callbacks": callbacks}
    options |= {"num_samples": 2, "max_new_tokens": 3, "rewards": [Judge()], "updates": 2}
    steps = {"max_steps": 6, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}
    train_method(seqshard.init_mesh(sp=2), {}, "GRPOTrainer", policy(), folder, options, resume, **steps)


def resumed_and_unbroken():
    grpo("out", resume=True)
    grpo("unbroken")


def test_sigterm_waits_for_the_last_update_on_the_responses_at_hand(tmp_path):
    with Run.forked(tmp_path, grpo, "out", callbacks=[TerminateInStep3()]) as run:
        assert run.end() == [143, 143] and "after step 4." in run.messages[0]
    with Run.forked(tmp_path, resumed_and_unbroken) as run:
        assert run.end() == [0, 0], run.stderr
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in ("out", "unbroken")}) == 1


def terminated_in_saving():
    mesh, model = seqshard.init_mesh(), tiny()
    model.register_state_dict_pre_hook(lambda *_: Path("trained").exists() and terminate(None))
    trainer = make_trainer(mesh, model, "out", **{**RUN, "max_steps": 2})
    trainer.train()
    Path("trained").touch()
    trainer.save_model()


def test_sigterm_lets_the_model_be_saved_and_says_that_it_is(tmp_path):
    with Run.forked(tmp_path, terminated_in_saving, ranks=1) as run:
        assert run.end() == [143]
    assert run.messages == ["Stopped by SIGTERM, once the work at hand was done. The model is saved in out."]
    assert holds_model(tmp_path / "out")


def test_sigterm_to_every_process_spares_the_workers_until_the_save(tmp_path):
    endless = {"max_steps": 10**6, "trainer": {"train_dataset": SAMPLES * 1000}}
    with Run.forked(tmp_path, script, save_steps=3, dataloader_num_workers=2, **endless) as run:
        run.wait_for("out/checkpoint-3")
        everyone = run.alive()
        assert len(everyone) == 6
        for process in everyone:
            process.terminate()
        assert run.end() == [143, 143]
    assert run.messages[0].startswith("Stopped by SIGTERM after step")


def test_ctrl_c_ends_a_rank_that_is_waiting_in_a_collective(tmp_path):
    """Only rank 0 is interrupted, and it runs no Python until its collective ends."""
    with Run.forked(tmp_path, script, hang, impatient=[0, 1], dataloader_num_workers=1) as run:
        run.wait_for("struck")
        time.sleep(0.5)
        os.killpg(run.processes[0].pid, signal.SIGINT)
        assert all(run.end(STATED_SECONDS)) and 130 in run.statuses
    assert run.messages[0] == f"Interrupted. Ctrl-C does not save; SIGTERM does. {RESUME}"


class NoLastCheckpoint(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_save &= state.global_step < state.max_steps


def fill_the_disk(_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


@pytest.mark.parametrize(
    ("culprit", "arguments", "target"),
    [(1, {}, "out/checkpoint-4"), (0, {"max_steps": 3, "trainer": {"callbacks": [NoLastCheckpoint()]}}, "out")],
)
def test_a_failed_write_is_named_and_leaves_the_last_checkpoint(tmp_path, culprit, arguments, target):
    statuses, run = ending(tmp_path, fill_the_disk, culprits=[culprit], save_total_limit=1, **arguments)
    (message,) = run.messages
    assert statuses == [1, 1] and run.stderr.count(f"CheckpointError: {target} could not be written") == 2
    assert "(File too large; " in message and "Make room" in message and message.endswith(RESUME)
    # A trainer keeps the lock until its model is saved, and these processes end without running exit handlers.
    assert set(os.listdir(tmp_path / "out")) - {"_seqshard.lock"} == {"checkpoint-2"}


def fill_the_disk_after_the_commit(trainer):
    trainer.checkpointer.on_commit = fill_the_disk


def test_a_failed_export_leaves_its_checkpoint_and_the_last_stock_model(tmp_path, unbroken):
    statuses, run = ending(tmp_path, fill_the_disk_after_the_commit, culprits=[0], save_total_limit=1)
    (message,) = run.messages
    assert statuses == [1, 1] and message.startswith("The stock model in out/checkpoint-4 could not be written")
    assert message.endswith("The run can resume from out/checkpoint-4.")
    assert [holds_model(path) for path in folders.checkpoint_folders(tmp_path / "out")] == [True, False]
    assert finished(tmp_path, resume=True) == unbroken


def spoil_a_weight(trainer):
    trainer.model.model.norm.weight.data[0] = torch.nan


def test_a_loss_that_is_not_finite_ends_the_run_and_is_not_saved(tmp_path):
    statuses, run = ending(tmp_path, spoil_a_weight, save_steps=1)
    (message,) = run.messages
    assert statuses == [1, 1] and message.startswith("The loss is nan in step 3") and message.endswith(RESUME)


class Masking(Collator):
    """Hides a label on rank 1 alone, as a collator with its own randomness would."""

    def __call__(self, samples):
        batch = super().__call__(samples)
        if Path("struck").exists() and dist.get_rank() == 1:
            batch["labels"][0, -1] = 1 if batch["labels"][0, -1] == -100 else -100
        return batch


def nothing(_):
    pass


def test_ranks_with_different_batches_stop_before_the_step(tmp_path):
    statuses, run = ending(tmp_path, nothing, trainer={"data_collator": Masking("packed")})
    (message,) = run.messages
    assert statuses == [1, 1] and "ranks 0 and 1 differ in their labels" in message and message.endswith(RESUME)


def exhaust(_):
    torch.empty(2**60, dtype=torch.uint8)


def test_running_out_of_memory_points_to_the_plan(tmp_path):
    statuses, run = ending(tmp_path, exhaust, train_sampling_strategy="sequential")
    advice = "run `seqshard plan 'my model' --length 21 --gpus 2 --gpu-memory 80GB`."
    assert statuses == [1, 1] and advice in run.messages[0]
    assert any("OutOfMemoryError: " in line and line.endswith(advice) for line in run.stderr.splitlines())


def quote(_):
    raise seqshard.RewardError("A reward gave None for the response 'CUDA out of memory'.")


def test_a_sample_that_speaks_of_memory_is_not_taken_for_that(tmp_path):
    _, run = ending(tmp_path, quote, culprits=[0], ranks=1, sp=1)
    assert run.messages == [f"A reward gave None for the response 'CUDA out of memory'. {RESUME}"]


class SlowEnd(TrainerCallback):
    def on_train_end(self, args, state, control, **_):
        time.sleep(2 * (dist.get_rank() == 0))


def without_saving():
    watch.GRACE_SECONDS = 0.5
    make_trainer(seqshard.init_mesh(sp=2), tiny(), "out", {"callbacks": [SlowEnd()]}, max_steps=1).train()


def test_a_rank_that_has_finished_is_not_taken_for_dead(tmp_path):
    with Run.forked(tmp_path, without_saving) as run:
        assert run.end() == [0, 0] and not run.messages
