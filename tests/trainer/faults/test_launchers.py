"""Faults in `seqshard train`, under the launchers that users have."""

import os
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from transformers import LlamaForCausalLM

from seqshard.trainer.checkpoints import folders
from seqshard.trainer.faults import watch
from seqshard.trainer.output.model_files import holds_model
from tests.support.commands import ROOT, free_port
from tests.support.processes import Run, seqshard_command

pytestmark = pytest.mark.slow

TRAIN = ("train", "recipe.yaml", "data.eval=null", "train.schedule=constant", "train.learning_rate=0.01")
ENDLESS = (*TRAIN, "train.max_steps=100000", "train.save_steps=5", "train.keep_checkpoints=9", "data.workers=1")
STATED_SECONDS = 15


def command(launcher):
    accelerate = "--config_file", ROOT / "recipes/accelerate/cpu.yaml", "--main_process_port", free_port()
    torchrun = "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    return {
        "ranks": (sys.executable, "-m", "seqshard", *ENDLESS, "--ranks", 2),
        "accelerate": (sys.executable, "-m", "accelerate.commands.launch", *accelerate, "-m", "seqshard", *ENDLESS),
        "torchrun": (sys.executable, "-m", "torch.distributed.run", *torchrun, "-m", "seqshard", *ENDLESS),
    }[launcher]


FAULTS = {
    "sigterm": (lambda run: run.processes[0].terminate(), 143, "Stopped by SIGTERM after step"),
    "sigterm to a rank": (lambda run: run.rank(1).terminate(), 143, "Stopped by SIGTERM after step"),
    "ctrl-c": (lambda run: os.killpg(run.processes[0].pid, signal.SIGINT), 130, "Interrupted."),
    "killed rank": (lambda run: run.rank(1).kill(), 1, "Rank 1 (process"),
    "killed launcher": (lambda run: run.processes[0].kill(), -9, "Rank"),
}
CASES = [("ranks", fault) for fault in FAULTS]
CASES += [("accelerate", "sigterm"), ("accelerate", "killed rank"), ("torchrun", "ctrl-c")]


@pytest.mark.parametrize(
    ("launcher", "fault"), [CASES[0], *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in CASES[1:])]
)
def test_a_launched_run_ends_in_time_with_a_message_and_can_resume(project, launcher, fault):
    strike, status, start = FAULTS[fault]
    with Run.commands(project, command(launcher)) as run:
        run.wait_for("out/checkpoint-5")
        strike(run)
        run.wait_until(lambda: not run.alive(), STATED_SECONDS)
        assert run.end() == [1 if launcher == "torchrun" else status]
    last = folders.complete_checkpoints(project / "out")[-1].path.name
    assert run.messages[0].startswith(start) and "The run can resume from out/checkpoint-" in " ".join(run.messages)
    assert launcher != "ranks" or "Traceback" not in run.stderr
    step = int(last.partition("-")[2])
    assert "sigterm" not in fault or f"after step {step}." in run.messages[0]
    with Run.forked(project, seqshard_command, *TRAIN, f"train.max_steps={step + 1}") as resumed:
        assert resumed.end() == [0, 0] and f"Resuming from out/{last}" in resumed.stdout


def short_of_memory_in_loading(*arguments):
    if os.environ["RANK"] == "1":
        LlamaForCausalLM.post_init = lambda _: torch.empty(2**60, dtype=torch.uint8, device="cpu")
    else:  # ZeRO-3 loads in collectives, and here the others never come to the ranks' meeting
        LlamaForCausalLM.post_init = lambda _: dist.recv(torch.zeros(1), 1)
    watch.GRACE_SECONDS = 1
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    seqshard_command(*arguments)


def test_running_out_of_memory_in_loading_points_to_the_plan(project):
    with Run.forked(project, short_of_memory_in_loading, *TRAIN[:3], "sp=2", "data.max_length=64") as run:
        assert run.end() == [1, 1]
    assert run.messages[0].endswith(
        "`seqshard plan recipe.yaml data.eval=null --length 64 --gpus 2 --gpu-memory 80GB --gpus-per-node 1`."
    )


def test_a_loss_that_is_not_finite_gets_one_line(project):
    with Run.forked(project, seqshard_command, *TRAIN, "train.learning_rate=1e30", "train.max_steps=9") as run:
        assert run.end() == [1, 1]
    (message,) = run.messages
    assert "so the step was not taken" in message and "Traceback" not in run.stderr
    assert not holds_model(project / "out")


# The mount is private to this command, so what it held is copied out before it goes.
ON_A_SMALL_DISK = 'mount -t tmpfs -o size=1m tmpfs out && { "$@"; status=$?; cp -r out kept; exit $status; }'


def test_a_disk_that_fills_up_keeps_its_complete_checkpoints(project):
    (project / "out").mkdir()
    train = sys.executable, "-m", "seqshard", *ENDLESS, "train.keep_checkpoints=999", "--ranks", 2
    with Run.commands(project, ("unshare", "-rm", "sh", "-c", ON_A_SMALL_DISK, "sh", *train)) as run:
        assert run.end() == [2], run.stderr
    (message,) = run.messages
    kept = [checkpoint.path.name for checkpoint in folders.complete_checkpoints(project / "kept")]
    assert "(No space left on device; " in message and message.endswith(f"resume from out/{kept[-1]}.")
    assert sorted(os.listdir(project / "kept")) == sorted(kept) and "Traceback" not in run.stderr
