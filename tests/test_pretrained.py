"""Loading needs no network for a local model, and names the true cause when it fails."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import seqshard
from seqshard.errors import RecipeError
from seqshard.recipe.architecture import load_pretrained
from seqshard.verification.subject import Subject
from tests.data.files.hub_stand_in import CAUSES, environment_for, serve
from tests.support.commands import free_port, run_python
from tests.support.recipes import recipe_in, save_tiny


@pytest.fixture
def recipe(tmp_path):
    save_tiny(tmp_path, "qwen3")
    return recipe_in(tmp_path, "smollm2-135m")


def test_no_load_turns_hub_kernels_on(recipe):
    name, mesh = recipe.model.name, seqshard.init_mesh()
    subject = Subject(load_pretrained(AutoConfig, recipe), recipe.model, length=48, has_weights=True)
    models = [
        load_pretrained(AutoModelForCausalLM, recipe),
        seqshard.load_stage(AutoModelForCausalLM.from_pretrained, name, mesh=mesh),
        subject.stock_model(mesh.device, torch.float32),
    ]
    assert [model.use_kernels for model in models] == [False] * 3


def test_only_a_models_own_code_is_called_so(recipe, tmp_path):
    class WithUntrustedKernel:
        def from_pretrained(*_, **__):
            raise ValueError("Could not verify the kernel's publisher. Set trust_remote_code=True to skip this check.")

    with pytest.raises(RecipeError, match=r"cannot be loaded \(Could not verify the kernel's publisher"):
        load_pretrained(WithUntrustedKernel, recipe)
    (tmp_path / "model/config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}))
    with pytest.raises(RecipeError, match=r"needs its own Python code .* set model\.trust_remote_code to true"):
        load_pretrained(AutoConfig, recipe)


def test_damaged_weights_and_a_missing_folder_are_called_so(recipe, tmp_path):
    weights = tmp_path / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(RecipeError, match="a file of its weights is damaged"):
        load_pretrained(AutoModelForCausalLM, recipe)
    with pytest.raises(RecipeError, match=r"rl\.reward_models .* \(there is no such folder\)"):
        load_pretrained(AutoConfig, recipe, str(tmp_path / "absent"))


_SHOW = """
    import sys, time
    from transformers import AutoConfig, AutoModelForCausalLM
    from seqshard.pretrained import LoadError, from_pretrained

    time.sleep = lambda seconds: None  # between the tries of a request
    def load(auto_class, name):
        return from_pretrained(auto_class, name, trust_remote_code=False, how_to_trust="", expected="")
    def show(name, auto_class=AutoConfig):
        try:
            load(auto_class, name)
        except LoadError as error:
            print(error)
"""


@pytest.mark.slow
def test_the_hubs_refusals_are_told_apart(recipe, tmp_path):
    source = f"""{_SHOW}
    for name in {list(CAUSES)}:
        show(f"someone/{{name}}")
    """
    with serve(tmp_path / "model") as endpoint:
        messages = run_python(source, **environment_for(endpoint, tmp_path)).stdout.splitlines()
    for message, cause in zip(messages, CAUSES.values(), strict=True):
        assert cause in message


@pytest.mark.slow
def test_without_a_network_a_local_model_loads_and_a_hub_name_is_told_why_not(recipe, tmp_path):
    path = tmp_path / "model/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"attn_implementation": "flash_attention_2"}))
    source = f"""{_SHOW}
    load(AutoModelForCausalLM, {recipe.model.name!r})
    AutoModelForCausalLM.from_config(load(AutoConfig, {recipe.model.name!r}))
    show("someone/model")
    sys.modules["huggingface_hub.constants"].HF_HUB_OFFLINE = True
    show("someone/model")
    """
    endpoint = f"http://127.0.0.1:{free_port()}"
    unreachable, offline = run_python(source, **environment_for(endpoint, tmp_path)).stdout.splitlines()
    assert f"the Hub at {endpoint} cannot be reached" in unreachable
    assert "offline mode is on" in offline
