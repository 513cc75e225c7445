"""A model's own code runs only when the recipe allows it. That code leaves a mark when it is imported."""

import json
import shutil

import pytest

from tests.support.launchers import launcher
from tests.support.methods import classifier
from tests.support.processes import Run, seqshard_command

pytestmark = pytest.mark.slow

CODE = """
from pathlib import Path

import transformers

Path("imported").touch()


class OwnConfig(transformers.LlamaConfig):
    model_type = "own"


class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig


class Lookalike(transformers.LlamaForCausalLM):
    pass


class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    pass
"""
FAMILY = """
import seqshard

seqshard.register("own")(seqshard.Family)
"""
OWN_TYPE = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
LOOKALIKE = {"auto_map": {"AutoModelForCausalLM": "own.Lookalike"}}
OWN_TOKENIZER = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}}
TRUST = "model.trust_remote_code=true"


def add_code(folder, file, keys, code=CODE):
    (folder / "own.py").write_text(code)
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | keys))


def with_modules_in(folder, *arguments):
    import transformers.dynamic_module_utils as modules

    modules.HF_MODULES_CACHE = str(folder)
    seqshard_command(*arguments)


def train(project, *keys, name=None):
    """The status, the messages, and whether the code ran."""
    arguments = project / "modules", "train", "recipe.yaml", "train.max_steps=1", "data.eval=null", *keys
    options = {"environment": launcher(name)} if name else {"ranks": 1}
    with Run.forked(project, with_modules_in, *arguments, f"sp={2 if name else 1}", **options) as run:
        status = max(run.end())
    assert "[y/N]" not in run.stdout
    return status, " ".join(run.messages), (project / "imported").exists()


def test_a_model_of_its_own_needs_the_key_and_a_family(project):
    add_code(project / "model", "config.json", OWN_TYPE)
    status, message, ran = train(project)
    assert (status, ran) == (2, False) and "set model.trust_remote_code to true" in message
    status, message, ran = train(project, TRUST)
    assert (status, ran) == (2, True) and "belongs to no registered family" in message
    add_code(project / "model", "config.json", OWN_TYPE, CODE + FAMILY)
    assert train(project, TRUST, name="fsdp2") == (0, "", True)
    assert (project / "out/own.py").exists()


def test_code_that_stands_in_for_a_stock_class_is_not_run_unasked_nor_taken_for_it(project):
    add_code(project / "model", "config.json", LOOKALIKE)
    assert train(project) == (0, "", False)
    status, message, ran = train(project, TRUST, "overwrite=true")
    assert (status, ran) == (2, True) and "brings its own Lookalike" in message


@pytest.mark.parametrize("owner", ["model", "judge"])
def test_the_key_reaches_the_tokenizers_of_the_model_and_of_a_reward_model(project, owner):
    shutil.copytree(project / "model", project / "judge")
    classifier().save_pretrained(project / "judge")
    add_code(project / owner, "tokenizer_config.json", OWN_TOKENIZER)
    keys = "method=grpo", "rl.reward_models=judge", "rl.max_new_tokens=2", "rl.num_samples=2", "rl.kl_coefficient=0.1"
    (project / "prompts.jsonl").write_text('{"prompt": "Count"}')
    keys = (*keys, "data.train=prompts.jsonl") if owner == "judge" else ()
    assert not train(project, *keys)[2]
    assert train(project, *keys, TRUST, "overwrite=true") == (0, "", True)
