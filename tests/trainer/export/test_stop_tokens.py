"""A base model that is tuned on chats stops at the end of its turn, in rollouts and once it is saved."""

import json
import shutil
from functools import partial

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import seqshard
from tests.support.chats import CHATML, byte_tokenizer, chat, turns
from tests.support.launchers import FSDP2, launcher
from tests.support.models import tiny, with_lora
from tests.support.recipes import fine_tune, recipe_in
from tests.support.training import make_trainer

pytestmark = pytest.mark.slow

END_OF_TURN, END_OF_TEXT, OWN_STOP = 2, 259, 7
OLD_STOPS = [END_OF_TEXT, OWN_STOP]
QUESTION = turns("Hi")


def base_tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"})
    return tokenizer


def base_model():
    model = tiny(vocab_size=260, bos_token_id=0, eos_token_id=END_OF_TEXT, pad_token_id=END_OF_TEXT)
    model.generation_config.eos_token_id = list(OLD_STOPS)
    return model


@torch.no_grad()
def always_ending_its_turn(model):
    """As a model that has learned the token, and was saved without it."""
    model.model.embed_tokens.weight[:, 0] = 1000
    model.model.norm.weight[0] = 1
    model.lm_head.weight[:, 0] = 0
    model.lm_head.weight[END_OF_TURN, 0] = 10
    return model


def save_base(folder, model):
    model.save_pretrained(folder / "model")
    base_tokenizer().save_pretrained(folder / "model")


def data(folder, lines):
    (folder / "train.jsonl").write_text(
        "\n".join(line if isinstance(line, str) else json.dumps(line) for line in lines)
    )
    return f"data.train={folder}/train.jsonl", "data.eval=null"


def stops(folder):
    return AutoModelForCausalLM.from_pretrained(folder).generation_config.eos_token_id


def answer(model):
    prompt = base_tokenizer().apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    return model.generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :].tolist()


def test_a_base_model_that_is_tuned_on_chats_answers_and_stops(ranks, tmp_path):
    save_base(tmp_path, base_model())
    steps = "train.max_steps=30", "train.save_steps=20", "train.learning_rate=0.01"
    recipe = recipe_in(tmp_path, "smollm2-135m", *data(tmp_path, [chat("Hi", "ok", "Hi", "ok")]), *steps)
    assert ranks(2).run(fine_tune, [recipe]) == [None] * 2

    out = tmp_path / "out"
    assert stops(out) == stops(out / "checkpoint-20") == [*OLD_STOPS, END_OF_TURN]
    assert AutoTokenizer.from_pretrained(out).decode(answer(AutoModelForCausalLM.from_pretrained(out))) == "ok<|end|>"
    (result,) = pipeline("text-generation", str(out), device="cpu")(QUESTION, max_new_tokens=8, do_sample=False)
    assert result["generated_text"][-1]["content"] == "ok"


@pytest.mark.extras
def test_an_adapter_and_the_merged_model_stop(ranks, tmp_path):
    from peft import AutoPeftModelForCausalLM

    save_base(tmp_path, always_ending_its_turn(base_model()))
    keys = "lora.rank=2", "lora.merge=true", "train.max_steps=2", "train.save_steps=1", "train.learning_rate=1e-4"
    recipe = recipe_in(tmp_path, "smollm2-135m", *data(tmp_path, [chat("Hi", "ok")]), *keys)
    assert ranks(2).run(fine_tune, [recipe]) == [None] * 2

    out = tmp_path / "out"
    assert len(answer(AutoModelForCausalLM.from_pretrained(tmp_path / "model"))) == 8
    for folder in (out, out / "merged", out / "checkpoint-1"):
        assert stops(folder) == [*OLD_STOPS, END_OF_TURN]
    assert answer(AutoPeftModelForCausalLM.from_pretrained(out)) == [END_OF_TURN]
    generator = pipeline("text-generation", str(out), device="cpu")
    (result,) = generator(QUESTION, max_new_tokens=8, do_sample=False, return_tensors=True)
    assert result["generated_token_ids"].count(END_OF_TURN) == 2, "the question's and the answer's"
    assert next(out.glob("_base-*/model.safetensors")).samefile(tmp_path / "model/model.safetensors")


@pytest.mark.parametrize("keys", [(), pytest.param(("lora.rank=2",), marks=pytest.mark.extras)])
def test_a_run_on_plain_text_changes_nothing(ranks, tmp_path, keys):
    save_base(tmp_path, base_model())
    recipe = recipe_in(tmp_path, "smollm2-135m", *data(tmp_path, [{"text": "Plain text"}]), *keys)
    assert ranks(2).run(fine_tune, [recipe]) == [None] * 2
    assert stops(tmp_path / "out") == OLD_STOPS and not list(tmp_path.glob("out/_base*"))


@pytest.mark.parametrize(("line", "is_refused"), [(chat("Hi", "ok"), True), ({"text": "Plain text"}, False)])
def test_a_template_whose_end_of_turn_is_no_token_is_refused(ranks, tmp_path, line, is_refused):
    save_base(tmp_path, base_model())
    (tmp_path / "chatml.jinja").write_text(CHATML.replace("<|start|>", "<|im_start|>").replace("<|end|>", "<|im_end|>"))
    recipe = recipe_in(tmp_path, "smollm2-135m", *data(tmp_path, [line]), f"data.chat_template={tmp_path}/chatml.jinja")
    for message in ranks(2).run(fine_tune, [recipe]):
        assert "so the trained model would never stop" in message if is_refused else message is None


def test_dpo_saves_the_stop_token(ranks, tmp_path):
    save_base(tmp_path, base_model())
    pair = {"prompt": QUESTION, "chosen": turns("", "ok")[1:], "rejected": turns("", "no")[1:]}
    recipe = recipe_in(tmp_path, "smollm2-135m-dpo", *data(tmp_path, [pair]), "lora.rank=null", "sp=1", "pp=2")
    assert ranks(pp=2).run(fine_tune, [recipe]) == [None] * 2
    assert stops(tmp_path / "out") == [*OLD_STOPS, END_OF_TURN]


def run_script(mesh, folder, samples, adapter=False, resume=None, **arguments):
    model = AutoModelForCausalLM.from_pretrained(folder / "model")
    options = {"train_dataset": samples, "processing_class": base_tokenizer()}
    arguments |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1, "num_train_epochs": 1}
    arguments["train_sampling_strategy"] = "sequential"
    trainer = make_trainer(mesh, with_lora(model) if adapter else model, folder / "out", options, **arguments)
    trainer.train(resume)
    trainer.save_model()
    return model.generation_config.eos_token_id


def sample(*ids):
    return {"input_ids": list(ids), "labels": list(ids)}


def test_a_script_saves_what_any_replica_has_seen_also_before_it_resumed(ranks, tmp_path):
    save_base(tmp_path, base_model())
    text = sample(10, 11, END_OF_TEXT)
    run = partial(ranks(dp=2).run, run_script, tmp_path, [text, sample(1, 10, END_OF_TURN), text, text])
    expected = [*OLD_STOPS, END_OF_TURN]
    assert run(save_strategy="steps", save_steps=1) == [expected] * 2
    assert stops(tmp_path / "out") == expected

    shutil.move(tmp_path / "out", tmp_path / "first")
    assert run(resume=str(tmp_path / "first/checkpoint-1")) == [expected] * 2
    assert stops(tmp_path / "out") == expected


@pytest.mark.extras
def test_a_scripts_adapter_stops(ranks, tmp_path):
    save_base(tmp_path, base_model())
    ranks(2).run(run_script, tmp_path, [sample(1, 10, END_OF_TURN)], adapter=True)
    assert stops(tmp_path / "out") == [*OLD_STOPS, END_OF_TURN]


def stops_in_time(prompts, completion_ids):
    """Only a chat's response ends at the end of a turn."""
    lengths = [4 if prompt == "Plain text" else 1 for prompt in prompts]
    return [float(ids == [END_OF_TURN] * length) for ids, length in zip(completion_ids, lengths, strict=True)]


@pytest.mark.parametrize(("method", "sharding"), [("ppo", "ddp"), pytest.param("grpo", "fsdp2", marks=FSDP2.marks)])
def test_a_recipes_rollouts_stop_at_the_end_of_a_turn(ranks, tmp_path, method, sharding):
    """Under FSDP2 only the first rank has read the generation config."""
    save_base(tmp_path, always_ending_its_turn(base_model()))
    keys = f"rl.reward_functions={__name__}:stops_in_time", "rl.reward_weights=1", "rl.max_new_tokens=4"
    keys += "rl.num_samples=2", "lora.rank=null", "train.learning_rate=0", "train.max_steps=1"
    recipe = recipe_in(tmp_path, f"smollm2-135m-{method}", *data(tmp_path, [{"prompt": QUESTION}] * 4), *keys)
    assert ranks(2).run(fine_tune, [recipe], launcher(sharding)) == [None] * 2

    log = json.loads((tmp_path / "out/trainer_state.json").read_text())["log_history"][0]
    assert (log["reward"], log["stopped"]) == (1, 1)
    assert stops(tmp_path / "out") == [*OLD_STOPS, END_OF_TURN]


def first_reward(mesh, folder, prompts):
    options = {"train_dataset": [{"prompt": one} for one in prompts], "processing_class": base_tokenizer()}
    options |= {"data_collator": None, "rewards": [stops_in_time], "num_samples": 2, "max_new_tokens": 4}
    model, steps = always_ending_its_turn(base_model()), {"max_steps": 1, "train_sampling_strategy": "sequential"}
    trainer = make_trainer(mesh, model, folder, options, seqshard.GRPOTrainer, **steps, gradient_accumulation_steps=1)
    trainer.train()
    return trainer.state.log_history[0]["reward"]


def test_each_prompt_of_a_script_stops_as_its_kind_does(ranks, tmp_path):
    """One replica has both kinds, and the other only chats."""
    written = base_tokenizer().apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    assert ranks(dp=2).run(first_reward, tmp_path, [QUESTION, "Plain text", written, QUESTION]) == [1] * 2


def stops_after_each_train(mesh, folder):
    model, tokenizer = base_model(), base_tokenizer()
    options = {"train_dataset": [sample(1, 10, END_OF_TURN)], "processing_class": tokenizer}
    trainer, found = make_trainer(mesh, model, folder, options, max_steps=1), []
    for template in (None, tokenizer.chat_template):
        tokenizer.chat_template = template
        trainer.train()
        found.append(list(model.generation_config.eos_token_id))
    return found


def test_a_template_that_is_set_between_two_trains_gives_its_stop_token(ranks, tmp_path):
    assert ranks(2).run(stops_after_each_train, tmp_path) == [[OLD_STOPS, [*OLD_STOPS, END_OF_TURN]]] * 2
