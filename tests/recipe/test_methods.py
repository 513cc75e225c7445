"""The recipes of the other methods, with a tiny model in the place of the named one."""

import json
import re
from typing import get_args

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from seqshard.errors import RecipeError
from seqshard.loss.objectives import AGGREGATIONS
from seqshard.recipe.schema import load_recipe
from seqshard.trainer.methods.settings import Aggregation
from tests.support.cases import exhaustive_except
from tests.support.commands import ROOT
from tests.support.launchers import FSDP2, ZERO3, launcher
from tests.support.methods import pairs, prompts, steps_of
from tests.support.recipes import fine_tune, recipe_in, save_tiny

SHORT = ("train.max_steps=2", "train.batch_size=1", "train.learning_rate=0.003", "data.eval=null")


def recipe_for(folder, method, *overrides):
    return recipe_in(folder, f"smollm2-135m-{method}", *SHORT, *overrides)


def release_at_once(trainer):
    """After an evaluation, ZeRO-3 would keep a tiny model gathered for the backward that it expects."""
    if trainer.is_deepspeed_enabled:
        zero = trainer.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
        zero.update(stage3_max_reuse_distance=0, stage3_prefetch_bucket_size=0)


def run(ranks, recipe, name=None, dp=1):
    assert ranks(2, dp).run(fine_tune, [recipe] * dp, name and launcher(name), release_at_once) == [None] * 2 * dp
    return json.loads((recipe.output_dir / "trainer_state.json").read_text())["log_history"]


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO3], "fsdp2"))
def test_a_reward_model_from_one_recipe_judges_the_next(ranks, tmp_path, name):
    save_tiny(tmp_path, "llama", tie_word_embeddings=True)
    judge = tmp_path / "judge"
    lora = ["lora.rank=2", "lora.merge=true"] if name == "fsdp2" else []
    run(ranks, recipe_for(tmp_path, "reward", f"output_dir={judge}", *lora), name)
    judge = judge / "merged" if lora else judge
    model, report = AutoModelForSequenceClassification.from_pretrained(judge, output_loading_info=True)
    assert model.num_labels == 1
    assert not any(report.values())

    # With one token to choose from, the stock models tell what the response and its score must be.
    keys = [f"rl.reward_models={judge}", "rl.reward_weights=[0, 0, 2]", "rl.top_k=1", "rl.max_new_tokens=1"]
    recipe = recipe_for(
        tmp_path, "ppo", *keys, "lora.rank=null", "rl.entropy_coefficient=1", f"data.train={tmp_path}/one.jsonl"
    )
    (tmp_path / "one.jsonl").write_text(json.dumps({**prompts()[1], "answer": 1}))
    first, second = steps_of(run(ranks, recipe, name))
    tokenizer, chat = AutoTokenizer.from_pretrained(judge), prompts()[1]["prompt"]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    text = tokenizer.decode(AutoModelForCausalLM.from_pretrained(tmp_path / "model")(**ids).logits[0, -1].argmax())
    ids = tokenizer.apply_chat_template([*chat, {"role": "assistant", "content": text}], return_tensors="pt")
    assert first["reward"] == pytest.approx(2 * model(**ids).logits.item(), abs=1e-5)
    assert first["kl"] == pytest.approx(0, abs=1e-5)
    assert abs(second["kl"]) > 1e-3
    assert not any(AutoModelForCausalLM.from_pretrained(recipe.output_dir, output_loading_info=True)[1].values())


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO3], "zero3"))
def test_in_bf16_the_reference_starts_equal_to_the_model(ranks, tmp_path, name):
    save_tiny(tmp_path, "llama")
    held_out = f"data.eval={ROOT}/recipes/data/sums/pairs-eval.jsonl"
    history = run(ranks, recipe_for(tmp_path, "dpo", "train.mixed_precision=bf16", held_out), name)
    before, after = (entry for entry in history if "eval_loss" in entry)
    assert before["eval_margin"] == steps_of(history)[0]["margin"] == 0
    assert after["eval_loss"] < before["eval_loss"] - 0.1


@pytest.mark.slow
@pytest.mark.parametrize("method", exhaustive_except(["dpo", "grpo"], "grpo"))
def test_images_come_from_files_and_a_stream(ranks, tmp_path, method):
    save_tiny(tmp_path, "qwen2_5_vl")
    records = (pairs if method == "dpo" else prompts)(images=True)[:4]
    for record in records:
        record["answer"] = 1
        for image in record.pop("images", ()):
            image.save(path := tmp_path / f"{record['number']}.png")
            record["images"] = [path.name]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    online = ["rl.updates=2", "rl.max_new_tokens=40", "rl.entropy_coefficient=0.1"] if method == "grpo" else []
    keys = [f"data.train={tmp_path}/data.jsonl", "data.streaming=true", "lora.rank=2", "train.max_steps=4", *online]
    assert len(steps_of(run(ranks, recipe_for(tmp_path, method, *keys), dp=2))) == 4
    adapter = load_file(tmp_path / "out/adapter_model.safetensors")
    assert all(values.any() for name, values in adapter.items() if "visual" in name and "lora_B" in name)
    assert any("visual" in name for name in adapter)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "override", "message"),
    [
        ("grpo", "rl.reward_functions=[recipes.rewards:corect, json:loads]", "corect cannot be imported"),
        ("grpo", "rl.reward_models={folder}/model", "is not a sequence classifier with one label"),
        ("grpo", "rl.reward_models={folder}/nothing", "rl.reward_models '{folder}/nothing' cannot be loaded"),
        ("dpo", f"data.train={ROOT}/recipes/data/sample.jsonl", "it is a sample for method: sft"),
    ],
)
def test_a_mistake_stops_every_rank_before_training(ranks, tmp_path, method, override, message):
    save_tiny(tmp_path, "llama")
    weights = ["rl.reward_weights=null"] if method == "grpo" else []
    for error in ranks(2).run(fine_tune, [recipe_for(tmp_path, method, override.format(folder=tmp_path), *weights)]):
        assert message.format(folder=tmp_path) in error


@pytest.mark.parametrize(
    ("method", "overrides", "message"),
    [
        ("grpo", "method=sft", "rl.max_new_tokens is set, but method is sft. Set method to grpo or ppo"),
        ("grpo", "ppo.gamma=0.9", "ppo.gamma is set, but method is grpo"),
        ("grpo", "rl.num_samples=1", "rl.num_samples is 1"),
        ("grpo", "rl.reward_functions=null", "grpo needs a reward"),
        ("grpo", "rl.reward_weights=1", "rl.reward_weights has 1 numbers for 2 rewards"),
        ("grpo", "rl.reward_weights=[1,nan]", "finite number"),
        ("grpo", "rl.max_new_tokens=1024", "data.max_length must hold a prompt and rl.max_new_tokens"),
        ("grpo", "rl.top_p=1.5", "less than or equal to 1"),
        ("grpo", "data.overlong=truncate", "Set it to drop"),
        ("grpo", "rl.beta=0.1", "Did you mean dpo.beta?"),
        ("dpo", "data.packing=true", "train.batch_size counts pairs"),
        ("dpo", "data.overlong=split", "Set it to drop"),
        ("reward", "moe.balance_coefficient=0.1", "has no load-balancing loss"),
    ],
)
def test_a_mistaken_key_is_named(method, overrides, message):
    with pytest.raises(RecipeError, match=re.escape(message)):
        load_recipe(ROOT / f"recipes/smollm2-135m-{method}.yaml", overrides.split())


def test_a_recipe_offers_every_aggregation():
    assert get_args(Aggregation) == AGGREGATIONS
