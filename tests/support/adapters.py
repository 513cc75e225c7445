"""Recipes whose every step takes all of four records, and the same steps with stock PEFT in one process."""

import copy
import json
import re

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from seqshard.recipe.adapter import freeze_and_adapt
from seqshard.recipe.architecture import load_pretrained
from seqshard.recipe.saved_adapter import resolve_adapter
from seqshard.recipe.schema import make_recipe
from seqshard.recipe.vocabulary import fit_vocabulary
from tests.support.launchers import launcher
from tests.support.methods import answered, dpo_loss, pair_documents, pairs, steps_of
from tests.support.recipes import fine_tune, save_tiny
from tests.support.reference import mean_loss
from tests.support.training import LEARNING_RATE, MAX_NORM, assert_same_run, sgd_step

STEPS = 3
RECORDS = [pairs()[index] for index in (2, 3, 5, 6)]


def prepare(folder, records=RECORDS, model_type="llama", **config):
    save_tiny(folder, model_type, **config)
    chats = [{"messages": record["prompt"] + record["chosen"]} for record in records]
    for method, lines in (("sft", chats), ("dpo", records)):
        (folder / f"{method}.jsonl").write_text("\n".join(map(json.dumps, lines)))


def recipe_of(folder, *overrides, method="sft", model="model", output="out"):
    train = {"max_steps": STEPS, "batch_size": len(RECORDS), "optimizer": "sgd", "schedule": "constant"}
    settings = {
        "method": method,
        "sp": 2,
        "output_dir": str(folder / output),
        "model": {"name": str(folder / model)},
        "data": {"train": str(folder / f"{method}.jsonl"), "max_length": 128, "packing": False},
        "train": train | {"learning_rate": LEARNING_RATE, "max_grad_norm": MAX_NORM, "save_steps": 0},
    }
    return make_recipe(settings, overrides, "the recipe")


def attempt(ranks, name, recipe, prepare=None):
    """`name` is a sharding, or "pp". Gives the message of the mistake, which is the same on all ranks."""
    if name == "pp":
        pool, environment, recipe = ranks(pp=2), None, recipe.model_copy(update={"sp": 1, "pp": 2})
    else:
        pool, environment = ranks(2), launcher(name)
    (message,) = set(pool.run(fine_tune, [recipe], environment, prepare))
    return message


def run(ranks, name, recipe):
    assert attempt(ranks, name, recipe) is None
    return steps_of(json.loads((recipe.output_dir / "trainer_state.json").read_text())["log_history"])


def built(recipe):
    """The model that a recipe would train, in this process."""
    recipe = resolve_adapter(recipe)
    fit_vocabulary(model := load_pretrained(AutoModelForCausalLM, recipe), recipe)
    return freeze_and_adapt(model, recipe)


def stock(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def new_adapter(model, **settings):
    """As a recipe with `lora.rank: 4` and the default seed draws it."""
    from peft import LoraConfig, get_peft_model

    set_seed(42)
    settings = {"task_type": "CAUSAL_LM", "r": 4, "lora_alpha": 8, "target_modules": "all-linear", **settings}
    return get_peft_model(model, LoraConfig(**settings))


def loaded_adapter(folder):
    from peft import AutoPeftModelForCausalLM

    return AutoPeftModelForCausalLM.from_pretrained(folder, is_trainable=True, attn_implementation="eager")


def assert_same_steps(history, start, output, method="sft", records=RECORDS):
    """`start` is the stock model as the run began, and DPO's reference. Gives it as one process has trained it."""
    model, tokenizer = copy.deepcopy(start), AutoTokenizer.from_pretrained(output)
    chats = [answered(tokenizer, record, record["chosen"]) for record in records]

    def loss():
        if method == "sft":
            return mean_loss(model, chats)
        return dpo_loss(model, start, pair_documents(tokenizer, records))[0]

    logs = [sgd_step(model, loss()) for _ in range(STEPS)]
    saved = loaded_adapter(output) if hasattr(start, "peft_config") else stock(output)
    assert_same_logits(saved, model)
    # An adapter has its own rows in the place of some of these, which loading draws anew.
    unread = re.compile(r"token_adapter\.(base_layer|trainable_tokens_original)|original_module")
    trained = {
        name: one if unread.search(name) else saved.state_dict()[name] for name, one in start.state_dict().items()
    }
    assert_same_run([(history, trained)], start, (logs, model.state_dict()))
    return model


@torch.no_grad()
def assert_same_logits(model, expected):
    ids = torch.arange(expected.config.vocab_size)[None, -40:]
    assert model(input_ids=ids).logits == pytest.approx(expected(input_ids=ids).logits, abs=1e-4)
