"""A run that began before each turn was learned after its own prompt goes on with the documents that it had.

Commit cb915e9 wrote stored/reading-1 from the recipes here, on one rank and with the model of stored/order-1. Each
checkpoint has only the files that a resume reads. Beside it, unbroken.json has the steps and losses of that commit's
unbroken run. documents.json has what that commit made of `RECORDS`.
"""

import json
import shutil
from importlib.metadata import version
from itertools import groupby
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seqshard.data.digests import digest_of
from seqshard.errors import DataError, RecipeError
from seqshard.notices import say_once
from seqshard.recipe import migration
from seqshard.recipe.data import Inputs
from seqshard.recipe.schema import make_recipe
from tests.support.cases import exhaustive_except
from tests.support.chats import CHATML, turns
from tests.support.media import image, write_image
from tests.support.seen import STREAM, low_tokens, run_steps
from tests.support.vision import picture, tiny_processor

STORED = Path(__file__).parent / "stored/reading-1"
MODEL = STORED.parent / "order-1/model"
SAVED_STEP, NOTICE = 2, "A new run gets the corrections"
FINGERPRINT = "the training data's fingerprint"
RUNS = {"sft": {}, "sft-stream": STREAM, "dpo": {}, "grpo-stream": STREAM}
TOOL = {"type": "function", "name": "heat", "parameters": {"type": "object"}}


def answer(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def record(method, number):
    """Today's rules learn the second and third kind otherwise, refuse the next two, and take the last."""
    asked = turns(f"#{number} " + "abcde"[number % 5] * (number % 7))
    prompt, reply, others = [
        (asked, answer("Yes."), {}),
        (asked, answer("It is <|end|>."), {}),
        ([*asked, answer("No.", loss_weight=0), *turns("So?")], answer("Yes."), {}),
        (asked, answer("Four.", reasoning_content="Two twos."), {"label": False}),
        (asked, answer("Hot."), {"tools": [TOOL]}),
        ([*asked, {"role": "ai", "content": "No."}, *turns("So?")], answer("Yes."), {}),
    ][number % 6]
    sides = {"chosen": [reply], "rejected": [answer("Maybe.")]} if method in ("dpo", "reward") else {}
    return others | ({"messages": [*prompt, reply]} if method == "sft" else {"prompt": prompt, **sides})


def written(path, records):
    path.write_text("".join(json.dumps(one) + "\n" for one in records))
    return path


def recipe_for(folder, method, train, *overrides, model=MODEL, **data):
    settings = {
        "method": method,
        "output_dir": folder / "out",
        "model": {"name": str(model)},
        "data": {"train": train, "cache_dir": folder / "cache", "max_length": 128, "skip_invalid": True, **data},
        "train": {"batch_size": 4, "optimizer": "sgd", "save_steps": 1000, "max_steps": 6, "learning_rate": 0.1},
    }
    if method in ("grpo", "ppo"):
        rewards = f"{low_tokens.__module__}:low_tokens"
        settings["rl"] = {"reward_functions": rewards, "num_samples": 2, "max_new_tokens": 1}
    return make_recipe(settings, overrides, "recipe")


def run_recipe(folder, name, *overrides):
    method = name.removesuffix("-stream")
    train = written(folder / "train.jsonl", (record(method, number) for number in range(48)))
    held_out = written(folder / "held-out.jsonl", (record(method, number) for number in range(100, 106)))
    return recipe_for(folder, method, train, *overrides, eval=held_out, **RUNS[name])


def losses(folder):
    """Those of the steps, and the held-out ones before and after."""
    history = json.loads((folder / "out/trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history for key in ("loss", "eval_loss") if key in entry]


def saved_run(checkpoint):
    return json.loads((checkpoint / "seqshard_checkpoint.json").read_text())["run"]


@pytest.mark.slow
@pytest.mark.parametrize("name", exhaustive_except(RUNS, "sft-stream", "dpo"))
def test_an_old_run_takes_the_steps_that_it_would_have_also_from_its_next_checkpoint(ranks, tmp_path, name):
    shutil.copytree(STORED / name, tmp_path / "out")
    unbroken = json.loads((STORED / name / "unbroken.json").read_text())
    steps = run_steps(ranks(1), run_recipe(tmp_path, name), stop=SAVED_STEP + 2)
    assert saved_run(tmp_path / f"out/checkpoint-{SAVED_STEP + 2}")[migration.READING] == 1
    steps += run_steps(ranks(1), run_recipe(tmp_path, name))
    assert [step["samples"] for step in steps] == unbroken["samples"][SAVED_STEP:]
    assert losses(tmp_path) == pytest.approx(unbroken["losses"], abs=1e-5)


def resumed(recipe, run=None, vision=False):
    say_once.cache_clear()
    return migration.migrate({migration.ORDER: 2, **(run or {})}, recipe, vision, print)[1]


def old_sft_run():
    return saved_run(STORED / f"sft/checkpoint-{SAVED_STEP}")


@pytest.mark.parametrize("name", ["sft", "sft-stream"])
def test_an_old_run_is_told_once_and_shares_no_cached_documents_with_a_new_one(tmp_path, caplog, name):
    run, recipe = saved_run(STORED / f"{name}/checkpoint-{SAVED_STEP}"), run_recipe(tmp_path, name)
    new = shown(Inputs(recipe, False, print))
    old = resumed(recipe, run)
    assert (old.reading_version, old.fingerprint()) == (1, run[FINGERPRINT])
    assert caplog.text.count(NOTICE) == 1
    assert shown(old) != new
    assert shown(resumed(recipe, run | {migration.READING: 2})) == new


def test_an_old_run_keeps_the_samples_that_a_new_one_is_refused(tmp_path):
    train = written(tmp_path / "train.jsonl", (record("sft", number) for number in range(48) if number % 6 != 5))
    recipe = recipe_for(tmp_path, "sft", train, skip_invalid=False)
    with pytest.raises(DataError, match="line 4"):
        Inputs(recipe, False, print)
    assert resumed(recipe, old_sft_run()).fingerprint() == old_sft_run()[FINGERPRINT]


CACHE_KEYS = {
    "91a020c": ("0682d8c32517c5667fac9c1735085d31", "a5bfa859e05629048ca88ad2fa8443cc"),
    "cb915e9": ("6f8245ce76b73a061db4f7ebbbc02094", "16de12f3da18aa66039cd6d81488fd16"),
}
"""Each commit's digest of its code, and its key for the recipe below."""


@pytest.mark.parametrize("commit", CACHE_KEYS)
def test_an_old_run_takes_its_cache_entry_of_format_1_unless_the_data_has_changed(tmp_path, commit):
    stored, (code, key) = Path(__file__).parents[1] / "data/stored", CACHE_KEYS[commit]
    name = digest_of(key, digest_of(code, ["0.1.0", version("transformers"), version("tokenizers")]))
    shutil.copytree(stored / "format-1", tmp_path / "cache/v1" / name)
    train = Path(shutil.copy(stored / "samples.jsonl", tmp_path))
    recipe = recipe_for(tmp_path, "sft", train, skip_invalid=False)
    assert len(shown(resumed(recipe))) == 3 and [one.name for one in (tmp_path / "cache").iterdir()] == ["v1"]
    written(train, [{"text": "Other"}])
    assert len(shown(resumed(recipe))) == 1


def test_an_old_run_does_not_ignore_data_reasoning(tmp_path):
    with pytest.raises(RecipeError, match=r"began before there was data\.reasoning"):
        resumed(run_recipe(tmp_path, "sft", "data.reasoning=inline"), old_sft_run())


@pytest.mark.parametrize(
    ("line", "cause"),
    [({"messages": turns("Why?")}, "no assistant turn"), (record("sft", 5), "did not read when this run began")],
)
def test_an_old_run_names_what_is_wrong_with_a_sample(tmp_path, line, cause):
    with pytest.raises(DataError, match=f"line 1: .*{cause}"):
        resumed(recipe_for(tmp_path, "sft", written(tmp_path / "train.jsonl", [line]), skip_invalid=False))


THOUGHT = "<think>Hm.</think>"
CALL = {"type": "function", "function": {"name": "heat", "arguments": '{"kiln": 2}'}}
SHOWN = [{"type": "text", "text": "Hi"}, image("a.png")]
TEMPLATES = {
    # The last answer alone keeps its thinking, and the generation prompt opens it.
    "rewriting": "{{ tools or '' }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.thinking }}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ m.tool_calls }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}",
    # A turn ends where the next one starts.
    "unclosed": CHATML.replace("<|end|>\n", ""),
}
RECORDS = {
    "sft": [
        turns("Bare?", "Yes."),
        {"messages": turns("Hi", f"{THOUGHT}A", "So?", f"{THOUGHT}B")},
        {"messages": turns(*["Q", "A"] * 3, "Q", "A<|end|>B", "Q", f"{THOUGHT}A")},
        {"messages": [*turns("Hi"), answer("", thinking="Hm."), answer("A", training=False)]},
        {"messages": [*turns("Hi"), answer(None, tool_calls=[CALL])], "tools": [TOOL]},
        {"messages": [answer("Hi"), *turns("Hi", "A")]},
        {"messages": [*turns("Hi"), answer("A", weight=0), *turns("<audio>", "B")], "audios": ["a.wav"]},
        {"conversation": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "A"}], "system": "Be brief."},
        {"instruction": "Hi", "response": "A", "history": [["Q", "B"]], "reasoning": "Hm.", "weight": 0.5},
        {"prompt": "Hi", "completion": '[{"from": "ai", "value": "A"}]', "label": False},
        {"query": "Hi", "response": "A"},
        {"text": " "},
        {"input_ids": [9, 8, 7], "labels": [-100, -100, 7]},
    ],
    "reward": [
        {"chosen": turns("Hi", f"{THOUGHT}A", "So?", "B"), "rejected": turns("Hi", "C"), "prompt": "Hi"},
        {"instruction": "Hi", "chosen": "A", "rejected": {"from": "gpt", "value": "B"}, "sample_weight": 2},
        {"chosen": "It is hot", "rejected": "It is cold"},
        {"prompt": "Hi", "chosen_response": "A", "rejected_response": "B"},
    ],
    "ppo": [
        {"prompt": [*turns("Hi"), answer("A", thinking="Hm."), *turns("<|end|>?")], "truth": {"kiln": 2}},
        {"prompt": turns("Hi"), "truth": {"shelf": 3}},
    ],
    "sft-vision": [
        {"messages": turns(SHOWN, "A<|end|>", [image("a.png")], "B")},
        {"messages": turns([image("a.png", width=8)], "A")},
        {"messages": turns([image("beside.png")], "A")},
        {"instruction": "Hi", "output": "A", "image": "a.png", "label": False},
    ],
    "dpo-vision": [{"prompt": turns("Hi"), "images": ["a.png"], "chosen": "A<|end|>", "rejected": "B"}],
    "grpo-vision": [{"prompt": turns("<|end|>?"), "image": "a.png"}, {"prompt": turns([image("beside.png")])}],
}
PROMPT_SCHEMA = pa.schema(
    {
        "prompt": pa.list_(pa.struct(dict.fromkeys(["role", "content", "thinking"], pa.string()))),
        "truth": pa.struct(dict.fromkeys(["kiln", "shelf"], pa.int64())),
    }
)
"""An old pyarrow would sort the fields."""
CASES = [
    *(f"{method} {template}" for method in ("sft", "reward", "ppo") for template in TEMPLATES),
    *(name for name in RECORDS if name.endswith("-vision")),
]


def case_recipe(folder, case, **data):
    """For a run in `folder`, which has an image that the data's folder lacks. Prompts of text are in Parquet."""
    (name, _, template), train = case.partition(" "), folder / "data/train.jsonl"
    train.parent.mkdir()
    if name == "ppo":
        pq.write_table(pa.Table.from_pylist(RECORDS[name], PROMPT_SCHEMA), train := train.with_suffix(".parquet"))
    else:
        written(train, RECORDS[name])
    if template:
        (folder / "chat.jinja").write_text(TEMPLATES[template])
        data["chat_template"] = folder / "chat.jinja"
    else:
        tiny_processor("qwen2_5_vl").save_pretrained(folder / "model")
        for path in (folder / "beside.png", train.with_name("a.png")):
            write_image(path, picture(1, 2))
        data["model"] = folder / "model"
    return recipe_for(folder, name.removesuffix("-vision"), train, max_length=512, packing=False, **data)


def shown(inputs):
    """Each document with its targets in «», where its images are, and its fields."""

    def one(document):
        runs = groupby(zip(document.ids, document.trained, strict=True), lambda pair: pair[1])
        texts = ((is_target, inputs.processor.decode(np.array(list(run))[:, 0])) for is_target, run in runs)
        text = "".join(f"«{text}»" if is_target else text for is_target, text in texts)
        return f"{text} {[(placed.start, placed.end) for placed in document.media]} {json.dumps(document.fields)}"

    return sorted(map(one, inputs.documents()))


@pytest.mark.parametrize("data", [{}, STREAM], ids=["cached", "streamed"])
@pytest.mark.parametrize("case", [pytest.param(one, marks=[pytest.mark.slow] * ("vision" in one)) for one in CASES])
def test_an_old_run_has_the_documents_that_it_had(tmp_path, monkeypatch, case, data):
    monkeypatch.chdir(tmp_path)
    inputs = resumed(case_recipe(tmp_path, case, **data), vision=case.endswith("-vision"))
    assert shown(inputs) == json.loads((STORED / "documents.json").read_text("utf-8"))[case]
