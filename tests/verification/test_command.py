"""`seqshard verify` and `seqshard.verify`, as a user calls them."""

import json

import psutil
import pytest
import torch
import yaml
from transformers import AutoConfig
from typer.testing import CliRunner

import seqshard
from seqshard.cli.main import app
from seqshard.patches.families.base import FAMILIES
from seqshard.recipe.schema import make_recipe
from seqshard.verification.subject import Subject
from tests.support.models import REAL_MODEL, tiny, tiny_config

LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8}


def verify(*arguments):
    result = CliRunner().invoke(app, ["verify", *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, " ".join(result.output.split())


@pytest.fixture
def large(tmp_path):
    AutoConfig.for_model("llama", **LLAMA_70B).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.slow
def test_a_folders_own_weights_are_checked_and_no_rank_is_left(tmp_path):
    tiny(attention_dropout=0.1).save_pretrained(tmp_path)
    before = set(psutil.Process().children(recursive=True))
    status, output = verify(tmp_path, "--sp", 3)
    assert status == 0, output
    for words in ("at sp=3", "weights of its own", "Worst parameter", "packed 48", "padded", "empty shard 2", "Exact:"):
        assert words in output
    assert "Tokens Shared" in output and "forks 188 123" in output
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.slow
def test_a_70b_model_is_checked_from_its_config_alone(large):
    status, output = verify(large, "--tiny")
    assert status == 0 and "random weights" in output, output


def test_weights_that_do_not_fit_are_not_read(large):
    status, output = verify(large, "--sp", 64)
    assert status == 1 and "Not checkable: Its 70,553,706,496 weights need" in output and "--tiny" in output


@pytest.mark.slow
@pytest.mark.extras
def test_a_recipes_sp_adapter_and_memory_options_are_used(large):
    model = {"name": str(large), "activation_checkpointing": True, "tile_tokens": 4096, "keep_attention": True}
    recipe = {"version": 1, "sp": 3, "output_dir": "out", "model": model, "data": {"train": "a"}}
    recipe["lora"] = {"rank": 4, "dropout": 0.1}
    (path := large / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    verdict = seqshard.verify(path, tiny=True)
    assert verdict.passed and "sp=3" in verdict.subject, str(verdict)
    assert all(".lora_" in one.parameter for one in verdict.comparisons)
    assert verdict.comparisons[-1].shared


@pytest.mark.extras
@pytest.mark.parametrize("is_frozen", [False, True])
def test_the_adapters_that_are_checked_are_those_that_the_recipe_trains(is_frozen):
    settings = {"output_dir": "out", "model": {"name": "m"}, "data": {"train": "a"}, "lora": {"rank": 4}}
    recipe = make_recipe(settings, [f"vision.freeze_tower={is_frozen}"], "recipe")
    subject = Subject(tiny_config("qwen2_vl"), recipe.model, length=48, recipe=recipe)
    model = subject.stock_model(torch.device("cpu"), torch.float32)
    in_encoder = {".visual." in name for name, weight in model.named_parameters() if weight.requires_grad}
    assert in_encoder == ({False} if is_frozen else {False, True})


def test_a_refusal_names_the_module(tmp_path):
    AutoConfig.for_model("rwkv").save_pretrained(tmp_path)
    status, output = verify(tmp_path)
    assert status == 1 and "Refused: rwkv.blocks.0.attention (RwkvSelfAttention)" in output


class WithoutPositions(seqshard.Family):
    def shard_inputs(self, inputs, layout):
        shards = super().shard_inputs(inputs, layout)
        return shards | {"position_ids": shards["position_ids"] * 0}


@pytest.mark.slow
def test_a_users_own_wrong_family_is_a_mismatch(tmp_path, monkeypatch):
    monkeypatch.setitem(FAMILIES, "llama", WithoutPositions)
    tiny_config("llama").save_pretrained(tmp_path)
    status, output = verify(tmp_path, "--tiny")
    assert status == 1 and "Mismatch:" in output and "MISMATCH model.layers." in output


def test_a_models_own_code_does_not_run_unasked(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    status, output = verify(tmp_path, "--tiny")
    assert status != 0 and "--trust-remote-code" in output
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["{}/nothing"], "cannot be loaded"),
        (["{}/nothing.yaml"], "nothing.yaml"),
        (["{}", "--sp", "4", "--length", "20"], "at least 32 at sp=4"),
    ],
)
def test_bad_arguments_are_named(large, arguments, message):
    status, output = verify(*(argument.format(large) for argument in arguments))
    assert status != 0 and message in output


def test_a_model_in_place_of_its_name_is_refused():
    with pytest.raises(TypeError, match=r"model\.config"):
        seqshard.verify(tiny())


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("arguments", ["--tiny --sp 4", pytest.param("--sp 2", marks=pytest.mark.exhaustive)])
def test_the_real_model_passes(arguments):
    status, output = verify(REAL_MODEL, *arguments.split())
    assert status == 0, output
