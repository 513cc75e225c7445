"""The scripts in examples/, on real ranks."""

import runpy
import sys
from unittest.mock import patch

import pytest
import torch
from accelerate.state import GradientState
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.batches import Document
from tests.support.commands import ROOT, free_port, run
from tests.support.launchers import launched, launcher
from tests.support.reference import mean_loss

pytestmark = [pytest.mark.slow, pytest.mark.extras]


def run_example(mesh, name, project, environment=None):
    arguments = [str(project / part) for part in ("model", "train.jsonl", "out")]
    environment = (environment or {}) | ({"ACCELERATE_USE_CPU": "1"} if mesh.device.type == "cpu" else {})
    GradientState._reset_state()  # an earlier test's run may have ended within a step
    with launched(environment), patch.object(sys, "argv", [name, *arguments]):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def assert_learned(project):
    chat = [{"role": "user", "content": "Count to 3"}, {"role": "assistant", "content": "123"}]
    ids = torch.tensor(AutoTokenizer.from_pretrained(project / "out").apply_chat_template(chat)["input_ids"])
    before, after = (
        mean_loss(AutoModelForCausalLM.from_pretrained(project / folder), [Document(ids, ids)])
        for folder in ("model", "out")
    )
    assert after < before - 1e-3


@pytest.mark.parametrize("name", sorted({path.name for path in ROOT.glob("examples/*.py")} - {"with_tools.py"}))
def test_an_example_trains_on_two_replicas(ranks, project, name):
    ranks(2, 2).run(run_example, name, project)
    assert_learned(project)


def test_the_trainer_example_runs_unchanged_under_the_fsdp2_config(ranks, project):
    ranks(sp=2).run(run_example, "with_trainer.py", project, launcher("fsdp2"))
    assert_learned(project)


def test_accelerate_launches_the_trainer_example(project):
    config = f"--config_file={ROOT}/recipes/accelerate/fsdp2.yaml", f"--main_process_port={free_port()}"
    script = ROOT / "examples/with_trainer.py", "model", "train.jsonl", "out"
    launch = sys.executable, "-m", "accelerate.commands.launch", *config, "--num_processes=2"
    result = run(*launch, *script, cwd=project, ACCELERATE_USE_CPU=1, PYTHONPATH=ROOT)
    assert "grad_norm" in result.stdout
    assert_learned(project)
