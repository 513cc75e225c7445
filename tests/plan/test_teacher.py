"""A plan counts a distillation's teacher."""

import json

import pytest
from transformers import AutoModelForCausalLM

from tests.plan.real_runs import weights_size
from tests.support.models import tiny
from tests.support.recipes import save_tiny

pytestmark = pytest.mark.slow
DISTIL = "method=distill distill.teacher=teacher"


@pytest.fixture
def found(plan, tmp_path):
    save_tiny(tmp_path, "llama")
    tiny("mixtral", vocab_size=264, hidden_size=96, num_hidden_layers=4).save_pretrained("teacher")

    def planned(arguments):
        result = plan(f"model {arguments} --length 64 model.dtype=float32 train.mixed_precision=none --json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)["found"]

    return planned


def test_the_teachers_weights_and_logits_come_on_top_of_fine_tuning(found):
    alone, taught = (found(f"--gpus 1 --sharding ddp {keys}")["memory"] for keys in ("", DISTIL))
    assert taught["weights"] - alone["weights"] == weights_size(AutoModelForCausalLM.from_pretrained("teacher"))
    assert (taught["gradients"], taught["optimizer"]) == (alone["gradients"], alone["optimizer"])
    assert taught["head"] - alone["head"] == 64 * (264 + 96) * 4


def test_ep_and_stages_split_the_teacher_of_a_dense_student(found):
    whole, split, staged = (
        found(f"--gpus 2 --sp 1 --sharding ddp {mesh} {DISTIL}")["memory"]["weights"]
        for mesh in ("--pp 1 --ep 1", "--pp 1 --ep 2", "--pp 2 --ep 1")
    )
    teacher = AutoModelForCausalLM.from_pretrained("teacher")
    assert whole - split == sum(one.nbytes for name, one in teacher.named_parameters() if ".experts." in name) // 2
    assert staged < 0.6 * whole
