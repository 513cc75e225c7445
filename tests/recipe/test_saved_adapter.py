"""A `model.name` that is an adapter."""

import json
import math
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from seqshard.errors import RecipeError
from seqshard.recipe.architecture import load_pretrained, read_architecture
from seqshard.recipe.saved_adapter import resolve_adapter
from tests.support.adapters import (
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
from tests.support.chats import CHATML, byte_tokenizer
from tests.support.launchers import FSDP2, ZERO2, ZERO3
from tests.support.models import randomise
from tests.support.runs import StopAfter, contents

pytestmark = pytest.mark.slow
WEIGHTS = "adapter_model.safetensors"


def save_adapter(folder, **settings):
    """As a script with stock PEFT leaves it."""
    model = randomise(new_adapter(stock(folder / "model"), **settings), only="lora_")
    model.save_pretrained(folder / "adapter")
    return model


def edit_config(folder, **changes):
    path = folder / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stop_after_two(trainer):
    trainer.add_callback(StopAfter(2))


@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO2, ZERO3, "pp"], "fsdp2", "pp"))
def test_dpo_goes_on_from_the_sft_adapter_and_keeps_it_as_the_reference(ranks, tmp_path, name):
    prepare(tmp_path, tie_word_embeddings=True)
    run(ranks, name, recipe_of(tmp_path, "lora.rank=4", "lora.modules_to_save=norm", output="sft"))
    before = contents(tmp_path / "sft")
    recipe = recipe_of(tmp_path, "lora.merge=true", "train.save_steps=1", method="dpo", model="sft")
    assert attempt(ranks, name, recipe, stop_after_two) == "stopped"
    history = run(ranks, name, recipe)

    assert history[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    trained = assert_same_steps(history, loaded_adapter(tmp_path / "sft"), tmp_path / "out", "dpo")
    assert_same_logits(stock(tmp_path / "out/merged"), trained)
    adapters = sorted(path.parent for path in (tmp_path / "out").rglob(WEIGHTS))
    assert adapters == [tmp_path / "out", tmp_path / "out/checkpoint-1", tmp_path / "out/checkpoint-2"]
    assert all(load_file(one / WEIGHTS).keys() == load_file(tmp_path / "sft" / WEIGHTS).keys() for one in adapters)
    assert contents(tmp_path / "sft") == before


def test_a_run_neither_replaces_its_adapter_nor_resumes_from_another(ranks, tmp_path):
    prepare(tmp_path)
    save_adapter(tmp_path)
    over = recipe_of(tmp_path, "overwrite=true", model="adapter", output="adapter")
    assert "where the adapter is read from" in attempt(ranks, "ddp", over)
    recipe = recipe_of(tmp_path, "train.save_steps=1", model="adapter")
    assert attempt(ranks, "ddp", recipe, stop_after_two) == "stopped"
    anew = recipe_of(tmp_path, "overwrite=true", "resume=false", model="out/checkpoint-2")
    assert "checkpoint-2, which this run would replace or remove" in attempt(ranks, "ddp", anew)
    weights = load_file(path := tmp_path / "adapter" / WEIGHTS)
    weights[max(weights)][-1, -1] += 1e-3
    save_file(weights, path)
    assert "cannot be resumed: the fingerprint of the adapter in model.name" in attempt(ranks, "ddp", recipe)


def test_an_adapter_that_has_been_moved_keeps_its_own_config_and_chat_template(ranks, tmp_path):
    prepare(tmp_path)
    (tmp_path / "template.jinja").write_text(template := "{# its own #}" + CHATML)
    keys = "lora.rank=4", "model.config.rms_norm_eps=0.5", f"data.chat_template={tmp_path}/template.jinja"
    run(ranks, "ddp", recipe_of(tmp_path, *keys, output="first"))
    start = loaded_adapter(tmp_path / "first")
    (tmp_path / "first").rename(tmp_path / "moved")
    history = run(ranks, "ddp", recipe_of(tmp_path, model="moved"))
    shutil.rmtree(tmp_path / "moved")
    assert assert_same_steps(history, start, tmp_path / "out").config.rms_norm_eps == 0.5
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template


@pytest.mark.extras
def test_a_qlora_adapter_goes_on_with_its_base_in_4_bits_unless_the_recipe_says_otherwise(ranks, tmp_path):
    prepare(tmp_path)
    run(ranks, "ddp", recipe_of(tmp_path, "lora.rank=4", "model.quantization=nf4", output="sft"))
    recipe = recipe_of(tmp_path, method="dpo", model="sft")
    assert resolve_adapter(recipe).model.quantization == "nf4"
    assert run(ranks, "ddp", recipe)[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert resolve_adapter(recipe_of(tmp_path, model="out")).model.quantization == "nf4"
    run(ranks, "ddp", recipe_of(tmp_path, "model.quantization=null", "overwrite=true", model="sft"))
    assert resolve_adapter(recipe_of(tmp_path, model="out")).model.quantization is None


def test_keys_may_repeat_the_adapters_and_frozen_parts_of_it_stay(tmp_path):
    prepare(tmp_path)
    saved = save_adapter(tmp_path, use_rslora=True, lora_dropout=0.25).eval()
    keys = "lora.rank=4", "lora.alpha=8", "lora.target_modules=all-linear", "lora.arguments.use_rslora=true"
    recipe = resolve_adapter(recipe_of(tmp_path, *keys, "model.freeze=layers.0", model="adapter"))
    assert resolve_adapter(recipe) is recipe
    assert (recipe.model.name, recipe.lora.dropout) == (str(tmp_path / "model"), 0.25)
    assert resolve_adapter(recipe_of(tmp_path, method="dpo", model="adapter")).lora.dropout == 0
    model = built(recipe).eval()
    assert_same_logits(model, saved)
    trains = {name for name, weight in model.named_parameters() if weight.requires_grad}
    assert trains == {name for name, _ in saved.named_parameters() if "lora_" in name and "layers.0" not in name}
    undropped = built(recipe_of(tmp_path, "lora.dropout=0", model="adapter"))
    assert_same_logits(undropped.train(), saved)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (250, {}),
        (270, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (270, {"trainable_token_indices": [265]}),
    ],
)
def test_an_adapter_brings_the_embeddings_that_a_script_has_resized(tmp_path, rows, settings):
    prepare(tmp_path, tie_word_embeddings="modules_to_save" not in settings)
    base = stock(tmp_path / "model")
    base.resize_token_embeddings(rows, mean_resizing=False)
    (saved := randomise(new_adapter(base, **settings), only="default")).save_pretrained(tmp_path / "adapter")
    built(recipe_of(tmp_path, model="adapter")).save_pretrained(tmp_path / "out")
    assert_same_logits(built(recipe_of(tmp_path, model="out")), saved)


def test_frozen_embeddings_that_would_be_lost_are_refused(tmp_path):
    prepare(tmp_path)
    (saved := save_adapter(tmp_path)).save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    assert_same_logits(built(recipe := recipe_of(tmp_path, model="adapter")), saved)
    saved.get_input_embeddings().weight[5] += 1
    saved.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    with pytest.raises(RecipeError, match="PEFT would not save again"):
        built(recipe)


def test_the_tokenizer_is_the_bases_unless_the_adapter_has_one(tmp_path):
    prepare(tmp_path)
    save_adapter(tmp_path)
    recipe = resolve_adapter(recipe_of(tmp_path, model="adapter"))
    assert load_pretrained(AutoTokenizer, recipe).chat_template == CHATML
    byte_tokenizer("another").save_pretrained(tmp_path / "adapter")
    assert load_pretrained(AutoTokenizer, recipe).chat_template == "another"


@pytest.mark.parametrize(
    ("key", "changes", "message"),
    [
        ("lora.rank=8", {}, "lora.rank is 8, but model.name '{adapter}' is an adapter with 4."),
        ("lora.alpha=16", {}, "lora.alpha is 16.0, but"),
        ("lora.arguments.use_dora=true", {}, "lora.arguments.use_dora is True, but"),
        ("lora.target_modules=q_proj", {}, "is an adapter with q_proj, v_proj."),
        ("lora.target_modules=all-linear", {}, "lora.target_modules is all-linear, but"),
        ("lora.modules_to_save=norm", {}, "is an adapter with none."),
        ("model.special_tokens=<new>", {}, "does not train"),
        ("model.revision=main", {}, "model.revision is for a model on the Hub"),
        ("model.freeze=self_attn", {}, "leaves no weight to train"),
        ("sp=2", {"task_type": "SEQ_CLS"}, "is an adapter for SEQ_CLS, but method sft"),
        ("sp=2", {"peft_type": "IA3"}, "trains only LoRA"),
        ("sp=2", {"init_lora_weights": "pissa"}, "rewrites the base weights"),
        ("sp=2", {"layer_replication": [[0, 1]]}, "is an adapter with layer_replication"),
        ("sp=2", {"base_model_name_or_path": None}, "names no base model"),
        ("sp=2", {"base_model_name_or_path": "/no/such/folder"}, "whose base model '/no/such/folder' cannot be loaded"),
        ("sp=2", {"r": 2}, "has another shape"),
        ("sp=2", {"target_modules": ["q_proj", "v_proj", "k_proj"]}, "it lacks"),
        ("sp=2", {"target_modules": ["q_proj"]}, "the model has no place for"),
    ],
)
def test_what_does_not_fit_the_adapter_is_named(tmp_path, key, changes, message):
    prepare(tmp_path)
    save_adapter(tmp_path, target_modules=["q_proj", "v_proj"])
    edit_config(tmp_path, **changes)
    with pytest.raises(RecipeError, match=re.escape(message.format(adapter=tmp_path / "adapter"))):
        read_architecture(recipe := resolve_adapter(recipe_of(tmp_path, key, model="adapter")))
        built(recipe)


def test_damaged_files_are_named(tmp_path):
    prepare(tmp_path)
    save_adapter(tmp_path)
    recipe, folder = recipe_of(tmp_path, model="adapter"), tmp_path / "adapter"
    for damage, message in [
        (lambda: (folder / WEIGHTS).write_bytes(b"cut short"), "is damaged"),
        ((folder / WEIGHTS).unlink, f"is an adapter without {WEIGHTS}"),
        (lambda: (folder / "adapter_config.json").write_text("{"), "cannot be read"),
        (lambda: save_file({"a": torch.zeros(1)}, folder / "model.safetensors"), "holds both a model and an adapter"),
    ]:
        damage()
        with pytest.raises(RecipeError, match=message):
            built(recipe)
