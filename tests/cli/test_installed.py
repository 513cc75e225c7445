"""seqshard as a user installs it, with no file of the checkout at hand."""

import os
import shutil
import site
import sys

import pytest

from tests.cuda.common import saved_weights
from tests.support.commands import ROOT, run
from tests.support.processes import Run, seqshard_command
from tests.support.reference import assert_same_gradients

EXACT = "model.dtype=float32", "train.mixed_precision=none", "train.optimizer=sgd", "train.learning_rate=0.2"


def install(folder, source):
    """Gives the folder of the new environment's programs."""
    copy, environment = folder / "source", folder / "environment"
    shutil.copytree(ROOT / "seqshard", copy / "seqshard", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", cwd=copy)
        (requirement,) = copy.glob("dist/*.whl")
    else:
        for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
            run("git", *command.split(), cwd=copy)
        requirement = f"git+{copy.as_uri()}"

    run(sys.executable, "-m", "venv", environment)
    run(environment / "bin/pip", "install", "--no-deps", requirement, cwd=folder)
    shutil.rmtree(copy)
    # The dependencies are borrowed. A folder named in a .pth file does not bring its editable installs along.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    found = run(environment / "bin/python", "-c", "import seqshard; print(seqshard)", cwd=folder, PYTHONPATH=None)
    assert str(packages) in found.stdout
    return environment / "bin"


@pytest.mark.slow
@pytest.mark.extras
@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def test_in_an_empty_folder_the_command_that_plan_prints_trains_under_fsdp2(project, source):
    (empty := project / "empty").mkdir()
    path = f"{install(project, source)}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": empty, "PATH": path, "PYTHONPATH": None, "ACCELERATE_USE_CPU": 1}

    question = "../model --length 128 --gpus 2 --sp 2 --sharding fsdp2 data.train=../train.jsonl --write my.yaml"
    command = run("seqshard", "plan", *question.split(), *EXACT, **options).stdout.splitlines()[-1].strip()
    assert command == "seqshard train my.yaml --ranks 2"
    assert "with FSDP2" in run("sh", "-c", command, **options).stdout

    alone = "train", "my.yaml", "sp=1", "sharding=ddp", "output_dir=one"
    with Run.forked(empty, seqshard_command, *alone, ranks=1) as reference:
        assert reference.end() == [0]
    start, *ends = (saved_weights(empty / name) for name in ("../model", "outputs/my", "one"))
    assert_same_gradients(*({name: end[name] - start[name] for name in start} for end in ends))
