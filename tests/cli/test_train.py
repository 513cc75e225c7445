"""`seqshard train`, in real processes, on the CPU so that any machine has the ranks."""

import re
import sys

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.commands import ROOT, free_port, run
from tests.support.processes import Run, seqshard_command
from tests.support.reference import assert_same_gradients

TRAIN = ("-m", "seqshard", "train", "recipe.yaml")


def python(project, *arguments, **options):
    return run(sys.executable, *arguments, cwd=project, ACCELERATE_USE_CPU=1, PYTHONPATH=ROOT, **options)


def forked(project, *arguments, ranks=1):
    """The command, in processes that need not import torch again."""
    with Run.forked(project, seqshard_command, *TRAIN[2:], *arguments, ranks=ranks) as ended:
        ended.end()
    return ended


def accelerate_launch():
    config = ROOT / "recipes/accelerate/cpu.yaml"
    return "-m", "accelerate.commands.launch", "--config_file", config, "--main_process_port", free_port()


def weight_changes(project, folder):
    start, end = (AutoModelForCausalLM.from_pretrained(project / name).state_dict() for name in ("model", folder))
    return {name: end[name] - start[name] for name in start}


@pytest.mark.slow
def test_every_way_to_launch_trains_the_same_stock_model(project):
    """`--ranks` is in the test of an install."""
    alone = forked(project, "sp=1", "output_dir=one", "train.batch_size=2")
    ours = forked(project, "output_dir=ranks", "model.activation_checkpointing=true", ranks=4)
    theirs = python(project, *accelerate_launch(), *TRAIN, "output_dir=accelerate", "train.batch_size=2")

    assert not any(ours.statuses), ours.stderr
    assert "dp=2, sp=2" in ours.stdout and "dp=1, sp=2" in theirs.stdout
    steps = re.findall(r"^step (\d)/(\d) \| loss [\d.]+ \| .* tokens/s .* GiB \| \d+s left$", ours.stdout, re.MULTILINE)
    assert [int(step) for step, _ in steps] == list(range(1, int(steps[0][1]) + 1))
    assert "torch.distributed" not in alone.stderr and "{'" not in ours.stdout
    ((before, after),) = re.findall(r"Held-out loss: (\S+) before, (\S+) after", ours.stdout)
    assert float(after) < float(before)
    for folder in ("ranks", "accelerate"):
        assert_same_gradients(weight_changes(project, folder), weight_changes(project, "one"))
        assert (project / folder / "config.json").read_text() == (project / "model/config.json").read_text()
        assert AutoTokenizer.from_pretrained(project / folder).chat_template


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks", 2, "train.learnig_rate=1"], "'train.learnig_rate' is no recipe key"),
        (["--ranks", 2, "train.arguments.lr_scheduler_kwargs.floor=1"], "cannot make the cosine schedule"),
        (["--ranks", 3], "The world size is 3, which sp=2 does not divide"),
        ([], "--ranks 2"),
        pytest.param(["--ranks", 2, "data.train=recipe.yaml"], "its name does not say", marks=pytest.mark.exhaustive),
        (["sp=1", "output_dir=model"], "output_dir is model, where the model is read from"),
        (["sp=1", "output_dir=train.jsonl/out"], "cannot be written"),
        (["sp=1", "model.name=./absent"], "cannot be loaded"),
    ],
)
def test_a_mistake_gets_one_line_before_training(project, arguments, message):
    result = forked(project, *arguments)
    assert result.statuses == [2]
    (line,) = result.stderr.splitlines()
    assert message in line
    assert not (project / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("key", "message"),
    [("data.train=recipe.yaml", "recipe.yaml: its name does not say what it holds"), ("sp=3", "The world size is 2")],
)
def test_several_ranks_print_a_mistake_once(project, key, message):
    result = forked(project, key, ranks=2)
    assert len(result.stderr.splitlines()) == 1, result.stderr
    assert result.statuses == [2, 2] and message in result.stderr


@pytest.mark.slow
def test_under_accelerate_a_mistake_is_printed_once(project):
    result = python(project, *accelerate_launch(), *TRAIN, "sp=3", check=False)
    assert result.returncode != 0
    assert result.stderr.count("seqshard: The world size is 2, which sp=3 does not divide") == 1
