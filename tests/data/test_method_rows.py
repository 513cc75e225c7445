"""A recipe's method decides what its data must be, and the two documents of a pair are never parted."""

import json

import pytest

from seqshard.errors import DataError
from tests.data.formats.test_prompts import GRPO
from tests.recipe.test_data import STREAM, Project
from tests.support.chats import CHATML, turns

MODES = pytest.mark.parametrize("mode", [(), STREAM], ids=["cached", "streamed"])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def write_pairs(project, *pairs):
    keys = "prompt", "chosen", "rejected"
    project.data.write_text("\n".join(json.dumps(dict(zip(keys, pair, strict=False))) for pair in pairs))


def texts(inputs, rows):
    return [tuple(inputs.processor.decode(one.ids, skip_special_tokens=True) for one in row) for row in rows]


@MODES
def test_every_pair_is_one_row_with_the_chosen_first(project, mode):
    pairs = [(f"{index}:", "c" * (index % 7), "r" * (1 + index % 11)) for index in range(301)]
    write_pairs(project, *pairs)
    # Enough tokens for a buffer to fill up between the two documents of a pair.
    buffer = ["data.buffer_tokens=1500"] if mode else []
    inputs = project.inputs("method=dpo", f"data.eval={project.data}", "train.batch_size=3", *mode, *buffer)
    expected = [(prompt + chosen, prompt + rejected) for prompt, chosen, rejected in pairs]
    order = inputs.train_order(3)
    rows = texts(inputs, inputs.train_rows if order is None else (inputs.train_rows[at] for at in order))
    assert rows != expected and sorted(rows) == sorted(expected)
    assert texts(inputs, inputs.eval_dataset) == expected
    assert not any(document.fields for document in inputs.documents())


@MODES
def test_a_pair_is_skipped_dropped_or_truncated_as_one(project, mode):
    write_pairs(
        project,
        ("one side is long", "!", "?" * 20),
        ("the prompt alone is too long", "a", "b"),
        ("alike at first", "." * 9 + "a", "." * 9 + "b"),
        ("no rejected", "a"),
        ("fits", "a", "b"),
    )
    rules = "method=reward", "data.max_length=20", "data.skip_invalid=true", *mode
    inputs = project.inputs(*rules, "data.overlong=truncate")
    assert sorted(texts(inputs, inputs.train_rows)) == [
        ("fitsa", "fitsb"),
        ("one side is long!", "one side is long???"),
    ]
    assert inputs.sample_logs() == {"samples_truncated": 1, "samples_dropped": 2, "samples_skipped": 1}
    inputs = project.inputs(*rules, "data.overlong=drop")
    assert texts(inputs, inputs.train_rows) == [("fitsa", "fitsb")]
    with pytest.raises(DataError, match=r"line 1: its prompt and longer response have 38 .* to truncate or drop\.$"):
        project.inputs(*rules)


def test_an_empty_cell_is_an_empty_response_and_no_implicit_prompt(project):
    project.data = project.data.with_suffix(".csv")
    project.data.write_text("Prompt;Chosen;Rejected\nSky;;?\n;It is blue;It is red\n")
    inputs = project.inputs("method=dpo", "data.skip_invalid=true")
    assert texts(inputs, inputs.train_rows) == [("Sky", "Sky?")]


@MODES
def test_one_file_is_read_anew_for_each_kind_of_method(project, mode):
    project.data.write_text(json.dumps({"prompt": "a", "completion": "b", "chosen": "c", "rejected": "d"}))
    sft, dpo, grpo = (project.inputs(*method, *mode) for method in ([], ["method=dpo"], [*GRPO, "data.max_length=110"]))
    assert [texts(inputs, inputs.train_rows) for inputs in (sft, dpo, grpo)] == [[("ab",)], [("ac", "ad")], [("a",)]]
    assert len({inputs.fingerprint() for inputs in (sft, dpo, grpo)}) == 3


@MODES
def test_a_reward_model_gets_the_templates_one_text_where_dpo_has_cached_the_same_file(project, mode):
    (template := project.folder / "opens.jinja").write_text(CHATML.replace("assistant\n{%", "assistant\n<think>{%"))
    write_pairs(project, (turns("a"), "b", "c"))
    dpo, reward = (
        project.inputs(f"method={one}", f"data.chat_template={template}", *mode) for one in ("dpo", "reward")
    )
    assert texts(dpo, dpo.train_rows)[0][0] == "user\na\nassistant\n<think></think>b"
    assert texts(reward, reward.train_rows) == [("user\na\nassistant\nb\n", "user\na\nassistant\nc\n")]
    ((chosen, _),) = reward.train_rows
    assert reward.processor.decode(chosen.ids[chosen.trained]) == "b<|end|>"


@MODES
def test_where_they_have_the_same_tokens_a_reward_models_data_has_the_fingerprint_of_dpos(project, mode):
    """Checkpoints hold it."""
    write_pairs(project, (turns("a", "b", "c"), "d", turns("", "e", "f", "g")[1:]))
    assert (
        len({project.inputs(f"method={one}", "data.max_length=200", *mode).fingerprint() for one in ("dpo", "reward")})
        == 1
    )


@pytest.mark.parametrize(
    ("record", "method", "remedy"),
    [
        ({"messages": turns("a", "b")}, ["method=dpo"], "method: sft"),
        ({"prompt": "a", "completion": "b"}, ["method=reward"], "method: sft"),
        ({"prompt": "a"}, ["method=dpo"], "method: ppo or grpo"),
        ({"prompt": "a"}, [], "method: ppo or grpo"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, [], "method: dpo or reward"),
        ({"conversations": turns("a", "b", "c"), "chosen": "d", "rejected": "e"}, [], "method: dpo or reward"),
        ({"chosen": "a b", "rejected": "a c"}, GRPO, "method: dpo or reward"),
        ({"messages": turns("a", "b")}, GRPO, "method: sft"),
        ({"text": "a"}, GRPO, "method: sft"),
    ],
)
def test_data_for_another_method_names_that_method(project, record, method, remedy):
    project.data.write_text(json.dumps(record))
    with pytest.raises(DataError, match=f"train.jsonl, line 1: .*{remedy}"):
        project.inputs(*method)


def test_sft_reads_the_full_conversation_beside_a_pair(project):
    project.data.write_text(json.dumps({"messages": turns("a", "b"), "chosen": "c", "rejected": "d"}))
    inputs = project.inputs()
    assert texts(inputs, inputs.train_rows) == [("user\na\nassistant\nb\n",)]
