"""`lora.arguments`, `model.freeze` and `model.special_tokens`: which weights a recipe trains, and how."""

import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer

from seqshard.errors import RecipeError
from seqshard.recipe.data import Inputs
from tests.support.adapters import (
    RECORDS,
    assert_same_logits,
    assert_same_steps,
    attempt,
    built,
    loaded_adapter,
    new_adapter,
    prepare,
    recipe_of,
    run,
    stock,
)
from tests.support.cases import exhaustive_except
from tests.support.launchers import FSDP2, ZERO2, ZERO3

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")]
RARE = pytest.mark.exhaustive
TOKENS = "model.special_tokens=[<a>, </a>]"
TAGGED = [{**one, "chosen": [{"role": "assistant", "content": f"<a>{one['number']}</a>"}]} for one in RECORDS]


def trained_names(model):
    return {name for name, weight in model.named_parameters() if weight.requires_grad}


@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO3, "pp"], "ddp", "fsdp2"))
def test_dora_with_rank_stabilised_scaling_trains_as_in_one_process(ranks, tmp_path, name):
    prepare(tmp_path)
    keys = "lora.arguments.use_dora=true", "lora.arguments.use_rslora=true", "lora.arguments.rank_pattern.up_proj=2"
    history = run(ranks, name, recipe_of(tmp_path, "lora.rank=4", "lora.merge=true", *keys))
    start = new_adapter(stock(tmp_path / "model"), use_dora=True, use_rslora=True, rank_pattern={"up_proj": 2})
    assert_same_logits(stock(tmp_path / "out/merged"), assert_same_steps(history, start, tmp_path / "out"))


@pytest.mark.parametrize(
    ("keys", "pattern"),
    [
        ("lora.arguments.layers_to_transform=[1]", r"layers\.1\..*lora_"),
        ("lora.target_modules=q_proj lora.arguments.layers_to_transform=0", r"layers\.0\..*q_proj.lora_"),
        ("lora.arguments.exclude_modules=[up_proj,layers.0.mlp.gate_proj]", r"(attn.*|down_proj|1.mlp.gate.*)\.lora_"),
        ("lora.arguments.exclude_modules=.*mlp.*", r"self_attn.*lora_"),
        ("model.freeze=[layers.0,*_proj.bias,mlp.*.weight]", r"layers\.1\.self_attn.*lora_"),
        ("model.freeze=layers.0 lora.arguments.bias=all", r"layers\.1\..*(lora_|bias)"),
    ],
)
def test_keys_choose_the_modules_that_get_an_adapter(tmp_path, keys, pattern):
    prepare(tmp_path, model_type="qwen2", num_hidden_layers=2)
    model = built(recipe_of(tmp_path, "lora.rank=4", *keys.split()))
    every = [name for name, _ in new_adapter(stock(tmp_path / "model")).named_parameters()]
    assert trained_names(model) == set(filter(re.compile(pattern).search, every))
    model.save_pretrained(tmp_path / "out")
    assert loaded_adapter(tmp_path / "out").state_dict().keys() == model.state_dict().keys()


def test_target_parameters_reach_the_experts_that_are_not_frozen(tmp_path):
    prepare(tmp_path, model_type="qwen3_moe", num_hidden_layers=2, mlp_only_layers=[])
    keys = "lora.rank=4", "lora.arguments.target_parameters=[experts.down_proj]", "model.freeze=layers.0.mlp"
    assert built(recipe_of(tmp_path, *keys)).targeted_parameter_names == ["model.layers.1.mlp.experts.down_proj"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("lora.arguments.init_lora_weights=pissa", "rewrites the base weights"),
        ("lora.arguments.init_lora_weights=eva", "starts from data"),
        ("lora.arguments.use_qalora=true", "has use_qalora, which seqshard does not know to be exact"),
        ("lora.arguments.layers_to_transform=[0,9]", "layers_to_transform has 9, which matches no module"),
        ("lora.arguments.exclude_modules=[up_proj,upproj]", "exclude_modules has upproj, which matches no module"),
        ("lora.arguments.exclude_modules=up_proj", "write [up_proj]"),
        ("lora.arguments.exclude_modules=(", "no regular expression"),
        ("lora.target_modules=q_proj,v_proj lora.arguments.exclude_modules=[q_proj]", "leave out all such modules"),
        ("lora.arguments.rank_pattern.qproj=2", "rank_pattern has qproj, which applies to no module"),
        ("lora.arguments.rank_pattern.q_proj=0", "a number above 0"),
        ("lora.arguments.target_parameters=[experts.down_proj]", "no trained weight has that name"),
        ("lora.arguments.trainable_token_indices=[3,999]", "different ids below 259"),
        ("lora.arguments.ensure_weight_tying=true", "This run has none"),
        ("lora.arguments.lora_bias=true lora.arguments.use_dora=true", "PEFT refuses"),
        ("model.freeze=layer.0", "model.freeze has layer.0, which matches no weight"),
        ("model.freeze=*", "leaves no weight to train"),
        ("model.freeze=* lora.rank=null", "leaves no weight to train"),
        ("model.freeze=q_proj lora.target_modules=q_proj", "no trained module has that name"),
        ("model.freeze=embed_tokens model.special_tokens=<a>", "where model.special_tokens train"),
        ("lora.target_modules=lm_head model.special_tokens=<a>", "cannot also give a LoRA"),
    ],
)
def test_a_key_that_cannot_take_effect_is_refused(tmp_path, keys, message):
    prepare(tmp_path)
    with pytest.raises(RecipeError, match=re.escape(message)):
        built(recipe_of(tmp_path, "lora.rank=4", *keys.split()))


def test_spare_rows_serve_new_tokens_and_only_missing_ones_are_added(tmp_path):
    prepare(tmp_path)
    (base := stock(tmp_path / "model")).resize_token_embeddings(260, mean_resizing=False)
    base.save_pretrained(tmp_path / "model")
    assert torch.equal(built(recipe_of(tmp_path, "model.special_tokens=<a>")).lm_head.weight, base.lm_head.weight)
    grown, again, other = (
        built(recipe_of(tmp_path, TOKENS, f"train.seed={seed}")).lm_head.weight for seed in (1, 1, 2)
    )
    assert len(grown) == 261
    assert torch.equal(grown[:260], base.lm_head.weight)
    assert torch.equal(grown, again)
    assert not torch.equal(grown, other)
    assert (grown[260] - grown[:260].mean(0)).norm() < 0.2 * grown[0].norm()


def test_the_token_cache_notices_new_tokens(tmp_path):
    prepare(tmp_path, TAGGED)
    recipes = (recipe_of(tmp_path, f"data.cache_dir={tmp_path}/cache", *keys) for keys in ([], [TOKENS]))
    largest = [max(one.ids.max() for one in Inputs(recipe, False, print).documents()) for recipe in recipes]
    assert largest[0] < 259 < largest[1]


@pytest.mark.parametrize(
    ("name", "is_tied"),
    [
        ("fsdp2", False),
        pytest.param("ddp", True, marks=RARE),
        pytest.param("pp", True, marks=RARE),
        pytest.param("pp", False, marks=RARE),
        pytest.param("zero3", False, marks=[RARE, *ZERO3.marks]),
    ],
)
def test_new_tokens_start_alike_on_all_ranks_and_in_the_reference(ranks, tmp_path, name, is_tied):
    prepare(tmp_path, TAGGED, tie_word_embeddings=is_tied)
    recipe = recipe_of(tmp_path, TOKENS, "model.freeze=layers.0", method="dpo")
    history, start = run(ranks, name, recipe), built(recipe)
    assert history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert not any("layers.0" in name for name in trained_names(start))
    assert_same_steps(history, start, tmp_path / "out", "dpo", TAGGED)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").encode("<a></a>", add_special_tokens=False) == [259, 260]


@pytest.mark.parametrize(
    ("name", "is_tied"),
    [
        ("fsdp2", True),
        pytest.param("fsdp2", False, marks=RARE),
        ("ddp", False),
        pytest.param("ddp", True, marks=RARE),
        pytest.param("pp", True, marks=RARE),
        pytest.param("pp", False, marks=RARE),
        pytest.param("zero2", True, marks=[RARE, *ZERO2.marks]),
    ],
)
def test_with_lora_the_new_rows_train_and_load_and_go_on_into_dpo(ranks, tmp_path, name, is_tied):
    prepare(tmp_path, TAGGED, tie_word_embeddings=is_tied)
    history = run(ranks, name, recipe_of(tmp_path, TOKENS, "lora.rank=4", "lora.merge=true", output="sft"))
    grown = built(recipe_of(tmp_path, TOKENS))
    layers = ["embed_tokens"] if is_tied else ["embed_tokens", "lm_head"]
    start = new_adapter(grown, trainable_token_indices={layer: [259, 260] for layer in layers})
    trained = assert_same_steps(history, start, tmp_path / "sft", records=TAGGED)
    assert_same_logits(merged := stock(tmp_path / "sft/merged"), trained)
    assert max(max(one.shape) for one in load_file(tmp_path / "sft/adapter_model.safetensors").values()) < 259
    assert merged.config.tie_word_embeddings == is_tied

    history = run(ranks, name, recipe_of(tmp_path, TOKENS, method="dpo", model="sft"))
    assert_same_steps(history, loaded_adapter(tmp_path / "sft"), tmp_path / "out", "dpo", TAGGED)


@pytest.mark.extras
@pytest.mark.parametrize("name", [ZERO3])
def test_zero3_trains_new_tokens_with_lora_only_in_full_embeddings(ranks, tmp_path, name):
    prepare(tmp_path, TAGGED)
    assert "Set sharding to fsdp2" in attempt(ranks, name, recipe_of(tmp_path, TOKENS, "lora.rank=4"))
    history = run(ranks, name, recipe_of(tmp_path, TOKENS, "lora.rank=4", "lora.modules_to_save=embed_tokens,lm_head"))
    start = new_adapter(built(recipe_of(tmp_path, TOKENS)), modules_to_save=["embed_tokens", "lm_head"])
    assert_same_steps(history, start, tmp_path / "out", records=TAGGED)


@pytest.mark.slow
def test_a_merged_model_whose_adapter_keeps_the_tie_has_its_head(ranks, tmp_path):
    prepare(tmp_path, tie_word_embeddings=True)
    keys = "lora.modules_to_save=embed_tokens", "lora.arguments.ensure_weight_tying=true", "lora.merge=true"
    run(ranks, "ddp", recipe_of(tmp_path, "lora.rank=4", *keys))
    assert_same_logits(stock(tmp_path / "out/merged"), loaded_adapter(tmp_path / "out"))


def test_a_bias_that_cannot_be_merged_is_refused_before_training(tmp_path):
    prepare(tmp_path)
    with pytest.warns(match="bias"), pytest.raises(RecipeError, match="no bias to merge it into"):
        built(recipe_of(tmp_path, "lora.rank=4", "lora.arguments.lora_bias=true", "lora.merge=true"))


def tags_seen(completions, completion_ids):
    counts = [messages[-1]["content"].count("<a>") for messages in completions]
    assert counts == [ids.count(259) for ids in completion_ids]
    return counts


@pytest.mark.slow
def test_ppo_trains_new_tokens_with_lora_and_its_reward_sees_them(ranks, tmp_path):
    prepare(tmp_path)
    (tmp_path / "ppo.jsonl").write_text(json.dumps({"prompt": RECORDS[0]["prompt"]}))
    keys = f"rl.reward_functions={__name__}:tags_seen", "rl.num_samples=128", "rl.max_new_tokens=16", "rl.temperature=9"
    history = run(ranks, "ddp", recipe_of(tmp_path, TOKENS, "lora.rank=4", "train.max_steps=1", *keys, method="ppo"))
    assert history[0]["reward"] > 0
