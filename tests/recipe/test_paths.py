"""A chat whose template drops earlier thinking trains as its turns would, one by one, at the cost of its tree."""

import json

import pytest
import torch
from transformers import AutoProcessor, AutoTokenizer, GenerationConfig

from seqshard.recipe.data import Inputs
from seqshard.recipe.run import FineTuning
from seqshard.recipe.schema import make_recipe
from tests.support.batches import Document
from tests.support.cases import exhaustive_except
from tests.support.chats import turns
from tests.support.launchers import launched
from tests.support.media import image, write_image
from tests.support.models import auto_class
from tests.support.reasoning import DROPS_THINKING, reasoning_chat
from tests.support.recipes import save_tiny
from tests.support.reference import LOSS_TOLERANCE, assert_same_gradients, reference_step
from tests.support.seen import STREAM, run_steps
from tests.support.trees import distinct_tokens
from tests.support.vision import picture

pytestmark = pytest.mark.slow

MAX_LENGTH = 300
UNSHARED, DROPOUT = "model.share_prefixes=false", "model.config.attention_dropout=0.1"


CHATS = [reasoning_chat(number, rounds) for number, rounds in enumerate([4, 1, 3, 4, 2])]


def recipe_for(folder, *overrides, chats=CHATS, data=None):
    """By default a single step takes all of the data."""
    (folder / "data.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    (folder / "template.jinja").write_text(DROPS_THINKING)
    files = {"train": folder / "data.jsonl", "cache_dir": folder / "cache", "chat_template": folder / "template.jinja"}
    settings = {
        "output_dir": folder / "out",
        "model": {"name": str(folder / "model")},
        "data": files | {"max_length": MAX_LENGTH} | (data or {}),
        "train": {"accumulation_steps": 8, "max_steps": 1, "optimizer": "sgd", "learning_rate": 1, "max_grad_norm": 0},
    }
    return make_recipe(settings, overrides, "recipe")


def separate_turns(folder, chats=CHATS):
    """Each answer as it is generated, after the prompt that transformers gives it."""
    tokenizer, documents = AutoTokenizer.from_pretrained(folder / "model"), []
    for chat in chats:
        for at in range(1, len(chat), 2):
            prompt = tokenizer.apply_chat_template(chat[:at], chat_template=DROPS_THINKING, add_generation_prompt=True)
            answer = tokenizer.encode(chat[at]["content"] + "<|end|>", add_special_tokens=False)
            ids = prompt["input_ids"]
            documents.append(Document(torch.tensor(ids + answer), torch.tensor([-100] * len(ids) + answer)))
    return documents


def train(mesh, recipe):
    """The logs, the tokens that this rank embedded in each forward of training and of evaluation, and what it said."""
    held, said = {True: [], False: []}, []
    with launched({}), pytest.MonkeyPatch.context() as patch:
        patch.setattr(FineTuning, "_say", lambda _, message: said.append(message))
        patch.setattr("seqshard.notices.logger.warning", lambda _, message: said.append(message))
        job = FineTuning(recipe, mesh)
        job.model.get_input_embeddings().register_forward_hook(
            lambda module, inputs, _: held[module.training].append(inputs[0].numel())
        )
        job.run()
    logs = {name: value for entry in reversed(job.trainer.state.log_history) for name, value in entry.items()}
    return logs, held[True], held[False], said


CASES = {
    "dp": ("llama", (2, 1, 1), {}),
    "sp, streamed": ("llama", (1, 2, 1), STREAM),
    "sp, unshared": ("llama", (1, 2, 1), {}, UNSHARED),
    "dp, streamed, unshared": ("llama", (2, 1, 1), STREAM, UNSHARED),
    "alone": ("llama", (1, 1, 1), {}, "train.accumulation_steps=2", "train.batch_size=2"),
    "2x2": ("llama", (2, 2, 1), {}),
    "pipeline": ("llama", (1, 1, 2), {}),
    "pipeline, unshared": ("llama", (1, 1, 2), STREAM, UNSHARED, "train.accumulation_steps=12"),
    "unpacked": ("llama", (2, 1, 1), {"packing": False}),
    "unpacked, unshared": ("llama", (2, 1, 1), {"packing": False}, UNSHARED),
    "hybrid": ("qwen3_5_text", (1, 2, 1), {}),
}


@pytest.mark.parametrize("case", exhaustive_except(list(CASES), "dp", "sp, streamed", "dp, streamed, unshared"))
def test_a_step_equals_that_of_the_separate_turns_and_computes_the_distinct_tokens(ranks, tmp_path, case):
    model_type, (dp, sp, pp), data, *keys = CASES[case]
    save_tiny(tmp_path, model_type)
    recipe = recipe_for(tmp_path, f"sp={sp}", f"pp={pp}", f"data.eval={tmp_path}/data.jsonl", *keys, data=data)
    results = ranks(dp=dp, sp=sp, pp=pp).run(train, recipe)

    documents = separate_turns(tmp_path)
    start, end = (auto_class(model_type).from_pretrained(tmp_path / part) for part in ("model", "out"))
    changes = {key: (weight - end.get_parameter(key)).detach() for key, weight in start.named_parameters()}
    loss, gradients = reference_step(start, documents)
    assert_same_gradients(changes, gradients)
    logs = results[0][0]
    assert [logs["loss"], logs["eval_loss"]] == pytest.approx([loss, loss], abs=LOSS_TOLERANCE)

    # A rank without a token embeds one filler.
    forwards = [count for _, held, *_ in results[: 1 if pp > 1 else None] for count in held if count > 1]
    real, distinct = sum(len(one.ids) for one in documents), distinct_tokens(documents)
    assert distinct < 0.7 * real and max(forwards) <= recipe.train.batch_size * MAX_LENGTH / sp
    # The chats' first 7 tokens are equal too, which is too few to share.
    assert sum(forwards) == (real if UNSHARED in keys else distinct)
    assert logs["tokens_saved"] == pytest.approx(1 - sum(forwards) / real, abs=1e-4)
    room = len(forwards) / sp * recipe.train.batch_size * MAX_LENGTH
    assert logs["packing_efficiency"] == pytest.approx(sum(forwards) / room, abs=1e-4)


@pytest.mark.parametrize("case", exhaustive_except([(DROPOUT, {}), (UNSHARED, {}), (DROPOUT, STREAM)], (DROPOUT, {})))
def test_no_forward_swells_where_nothing_is_shared_and_that_is_said_once(ranks, tmp_path, case):
    key, data = case
    save_tiny(tmp_path, "llama")
    recipe = recipe_for(tmp_path, key, f"data.eval={tmp_path}/data.jsonl", "train.accumulation_steps=12", data=data)
    ((_, training, evaluation, said),) = ranks(1).run(train, recipe)
    documents = separate_turns(tmp_path)
    real = sum(len(one.ids) for one in documents)
    assert max(training + evaluation) <= MAX_LENGTH and sum(count for count in training if count > 1) == real
    # It evaluates before and after, with no dropout.
    assert sum(evaluation) == 2 * (real if key == UNSHARED else distinct_tokens(documents))
    assert sum("each path of a sample is a document of its own" in line for line in said) == 1


def test_paths_with_images_learn_the_same_in_a_tree_as_apart(ranks, tmp_path):
    save_tiny(tmp_path, "qwen2_vl")
    chat, template = reasoning_chat(0, 3), AutoProcessor.from_pretrained(tmp_path / "model").chat_template
    for at in (0, 2):
        write_image(tmp_path / f"{at}.png", picture(2, 3, seed=at))
        chat[at]["content"] = [image(f"{at}.png"), {"type": "text", "text": chat[at]["content"]}]
    for text in ("m.content", "part.text"):
        last = "m is sameas messages[-1]"
        template = template.replace(
            f"{{{{ {text} }}}}", f"{{{{ {text} if {last} else {text}.split('</think>')[-1] }}}}"
        )
    (tmp_path / "vision.jinja").write_text(template)
    changes, start = {}, auto_class("qwen2_vl").from_pretrained(tmp_path / "model")
    for share in (True, False):
        keys = f"data.chat_template={tmp_path}/vision.jinja", f"model.share_prefixes={share}"
        ((logs, *_),) = ranks(1).run(train, recipe_for(tmp_path, *keys, f"output_dir={tmp_path}/{share}", chats=[chat]))
        assert (logs["tokens_saved"] > 0.25) == share
        end = auto_class("qwen2_vl").from_pretrained(tmp_path / str(share))
        changes[share] = {key: (weight - end.get_parameter(key)).detach() for key, weight in start.named_parameters()}
    assert_same_gradients(changes[True], changes[False])


def test_a_steps_cached_rows_are_ordered_by_the_cost_of_their_trees(tmp_path):
    save_tiny(tmp_path, "llama", num_hidden_layers=1)
    chats = [reasoning_chat(0, 4), turns("Why?", "So. " * 48)]
    inputs = Inputs(recipe_for(tmp_path, chats=chats), False, print)
    (plain,), (tree,) = (inputs.train_rows[row] for row in inputs.train_order(8))
    assert tree.forks and len(tree) > len(plain)


def failure(mesh, recipe):
    with pytest.raises(Exception, match="cannot be resumed") as raised, launched({}):
        FineTuning(recipe, mesh).run()
    return str(raised.value)


@pytest.mark.parametrize("data", exhaustive_except([STREAM, {}], STREAM), ids=["streamed", "cached"])
def test_a_run_on_paths_resumes_only_with_the_sharing_that_it_had(ranks, tmp_path, data):
    save_tiny(tmp_path, "llama", num_hidden_layers=1)

    def recipe(*keys):
        steps = "train.max_steps=3", "train.accumulation_steps=2", "train.learning_rate=0.01", "train.save_steps=9"
        return recipe_for(tmp_path, *steps, *keys, data=data)

    unbroken = run_steps(ranks(1), recipe(UNSHARED, f"output_dir={tmp_path}/unbroken"))
    steps = run_steps(ranks(1), recipe(UNSHARED), stop=1)
    (message,) = ranks(1).run(failure, recipe())
    assert "follows model.share_prefixes and dropout, was separate, and is now shared. Restore it" in message
    assert steps + run_steps(ranks(1), recipe(UNSHARED)) == unbroken


def test_the_saved_model_stops_at_the_token_that_ends_each_path(ranks, tmp_path):
    save_tiny(tmp_path, "llama", num_hidden_layers=1, eos_token_id=0)
    (tokenizer := AutoTokenizer.from_pretrained(tmp_path / "model", eos_token="<s>")).save_pretrained(
        tmp_path / "model"
    )
    ranks(1).run(train, recipe_for(tmp_path))
    assert GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [0, tokenizer.vocab["<|end|>"]]


def test_the_models_positions_bound_the_longest_path_and_not_the_tree(tmp_path):
    save_tiny(tmp_path, "llama", num_hidden_layers=1)
    longest = max(len(one.ids) for one in separate_turns(tmp_path))
    for data in ({}, STREAM):
        (inputs := Inputs(recipe_for(tmp_path, data=data), False, print)).check_tokens(259, longest)
        assert max(map(len, inputs.documents())) > longest
        with pytest.raises(Exception, match=f"A sample has {longest} tokens"):
            inputs.check_tokens(259, longest - 1)
            list(inputs.documents())
