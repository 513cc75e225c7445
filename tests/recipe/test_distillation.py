"""`method: distill`, with tiny models in the places of the named ones."""

import json
import re
from functools import partial

import pytest
from transformers import AutoModelForCausalLM

from seqshard.errors import RecipeError
from seqshard.recipe.schema import load_recipe
from tests.recipe.test_methods import run
from tests.support.cases import exhaustive_except
from tests.support.chats import byte_tokenizer
from tests.support.commands import ROOT
from tests.support.distillation import distillation_loss
from tests.support.launchers import FSDP2, ZERO3
from tests.support.methods import ANSWERS, answered, classifier, prompts, steps_of
from tests.support.models import tiny
from tests.support.quantized import stock_quantized
from tests.support.recipes import fine_tune, recipe_in, save_tiny
from tests.support.reference import LOSS_TOLERANCE
from tests.support.training import LEARNING_RATE, MAX_NORM, assert_same_run, sgd_step

ON_POLICY = ("distill.on_policy=true", "rl.max_new_tokens=4")


def recipe_for(folder, *overrides, **teacher):
    """The teacher is wider and deeper, and has rows of padding."""
    save_tiny(folder, "llama")
    sizes = {"vocab_size": 264, "hidden_size": 72, "num_hidden_layers": 3, "max_position_embeddings": 4096}
    tiny("llama", **sizes | teacher).save_pretrained(folder / "teacher")
    byte_tokenizer().save_pretrained(folder / "teacher")
    return recipe_in(folder, "smollm2-135m-distill", f"distill.teacher={folder}/teacher", "data.eval=null", *overrides)


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_except(["ddp", FSDP2, ZERO3, "stages"], "ddp"))
def test_packed_chats_take_one_processs_step(ranks, tmp_path, name):
    answers = [[{"role": "assistant", "content": f"{text}."}] for text in ANSWERS]
    chats = list(zip(prompts(), answers, strict=False))
    lines = (json.dumps({"messages": record["prompt"] + answer}) for record, answer in chats)
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    keys = [f"data.train={tmp_path}/chats.jsonl", "data.max_length=128", "train.batch_size=9", "train.optimizer=sgd"]
    keys += [f"train.learning_rate={LEARNING_RATE}", f"train.max_grad_norm={MAX_NORM}", "distill.temperature=2"]
    if name == "stages":
        recipe = recipe_for(tmp_path, *keys, "pp=2", "layer_ranges=[[0, 1], [1, 2]]")
        assert ranks(2, 1, 2).run(fine_tune, [recipe]) == [None] * 4
        history = json.loads((recipe.output_dir / "trainer_state.json").read_text())["log_history"]
    else:
        history = run(ranks, recipe_for(tmp_path, *keys), name)

    start, model, teacher, saved = (
        AutoModelForCausalLM.from_pretrained(tmp_path / one) for one in ("model", "model", "teacher", "out")
    )
    documents = [answered(byte_tokenizer(), *chat) for chat in chats]
    log = sgd_step(model, distillation_loss(model, teacher, documents, temperature=2))
    assert_same_run([(steps_of(history), saved.state_dict())], start, ([log], model.state_dict()))


@pytest.mark.slow
@pytest.mark.parametrize("packed", [False, pytest.param(True, marks=[pytest.mark.extras, pytest.mark.exhaustive])])
def test_on_policy_an_adapter_comes_nearer_to_its_teacher(ranks, tmp_path, packed):
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, prompts()[:4])))
    keys = [f"data.{part}={tmp_path}/prompts.jsonl" for part in ("train", "eval")]
    keys += [
        "lora.rank=8",
        "train.batch_size=4",
        "train.max_steps=3",
        "train.learning_rate=0.02",
        "rl.max_new_tokens=1",
    ]
    history = run(ranks, recipe_for(tmp_path, *ON_POLICY, *keys, *["model.quantization=nf4"] * packed), "fsdp2")
    before, after = (entry["eval_loss"] for entry in history if "eval_loss" in entry)
    # The loss of a response's first token does not depend on which one was sampled.
    load = partial(stock_quantized, kind="nf4") if packed else AutoModelForCausalLM.from_pretrained
    model, teacher = (load(tmp_path / one) for one in ("model", "teacher"))
    documents = [answered(byte_tokenizer(), record, [{"content": ""}]) for record in prompts()[:4]]
    assert before == pytest.approx(distillation_loss(model, teacher, documents, beta=1).item(), abs=LOSS_TOLERANCE)
    assert after < 0.9 * before


@pytest.mark.slow
def test_a_mistaken_teacher_stops_every_rank_before_any_weight_is_read(ranks, tmp_path):
    classifier().save_pretrained(tmp_path / "judge")
    for message, overrides, teacher in [
        ("'<tool>' has no id in the teacher's tokenizer", ["model.special_tokens=<tool>"], {}),
        ("but the context of distill.teacher", [], {"max_position_embeddings": 128}),
        ("is a classifier", [f"distill.teacher={tmp_path}/judge"], {}),
        (f"distill.teacher '{tmp_path}/nothing' cannot be loaded", [f"distill.teacher={tmp_path}/nothing"], {}),
        ("distill.teacher", [f"output_dir={tmp_path}/teacher", "overwrite=true"], {}),
    ]:
        recipe = recipe_for(tmp_path, *overrides, **teacher)
        (tmp_path / "model/model.safetensors").unlink()
        assert all(message in error for error in ranks(2).run(fine_tune, [recipe]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["distill.teacher=null"], "distill needs a teacher"),
        (["method=sft"], "distill.teacher is set, but method is sft"),
        (["distill.beta=1.5"], "less than or equal to 1"),
        (["model.loss_backend=liger"], "cannot distil"),
        (["rl.top_k=5"], "rl.top_k is set, but method is distill. Set distill.on_policy to true"),
        ([*ON_POLICY, "rl.kl_coefficient=0.1"], "rl.kl_coefficient is for grpo and ppo"),
        ([*ON_POLICY, "rl.reward_functions=a:b"], "rl.reward_functions is for grpo and ppo"),
        ([*ON_POLICY, "rl.temperature=0.5"], "Set distill.temperature"),
        ([*ON_POLICY, "grpo.weighted_kl=true"], "grpo.weighted_kl is set, but method is distill"),
        ([*ON_POLICY, "distill.cross_entropy_weight=0.5"], "distill.cross_entropy_weight is for a dataset's labels"),
        ([*ON_POLICY, "pp=2"], "distill samples responses"),
    ],
)
def test_a_mistaken_key_is_named(overrides, message):
    with pytest.raises(RecipeError, match=re.escape(message)):
        load_recipe(ROOT / "recipes/smollm2-135m-distill.yaml", overrides)


def test_on_policy_the_log_of_completions_can_be_turned_off():
    recipe = load_recipe(ROOT / "recipes/smollm2-135m-distill.yaml", [*ON_POLICY, "rl.log_prompts=0"])
    assert recipe.rl.log_prompts == 0
