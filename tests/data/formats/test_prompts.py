"""A prompt ends where the model is to write, and brings its record's columns along."""

import datetime
import decimal
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import Dataset
from pyarrow import feather

from seqshard.data.in_memory import Examples
from seqshard.errors import DataError
from seqshard.trainer.methods.responses import Response
from seqshard.trainer.methods.reward_functions import RewardFunction
from tests.recipe.test_data import STREAM, Project
from tests.support.chats import CHATML, byte_tokenizer, turns

PROMPTS = Examples(byte_tokenizer(), "prompts")
CHAT = turns("Hi", "Hello", "2+2?")
GRPO = "method=grpo", "rl.reward_functions=a:b", "rl.max_new_tokens=10"


@pytest.mark.parametrize(
    ("record", "kept"),
    [
        ({"prompt": CHAT, "completion": "4"}, ["completion"]),
        ({"prompt": CHAT, "messages": turns("a", "b")}, ["messages"]),
        ({"Prompt": json.dumps(CHAT), "Answer": 4}, ["Answer"]),
        ({"prompt": np.array(CHAT), "labels": np.arange(3)}, ["labels"]),
        ({"messages": CHAT}, []),
        (
            {
                "conversations": [
                    {"from": a, "value": b} for a, b in [("human", "Hi"), ("gpt", "Hello"), ("human", "2+2?")]
                ]
            },
            [],
        ),
        ({"instruction": "2+2?", "history": [["Hi", "Hello"]], "output": "4"}, ["instruction", "history", "output"]),
    ],
)
def test_a_chat_ends_with_the_generation_prompt_in_every_spelling(record, kept):
    (prompt,) = PROMPTS.row(record)
    assert prompt.ids.tolist() == PROMPTS.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert not prompt.trained.any() and prompt.fields["prompt"] == CHAT
    assert list(prompt.fields) == ["prompt", *kept] and all(prompt.fields[name] is record[name] for name in kept)


def test_plain_text_gets_a_bos_and_neither_template_nor_eos():
    (prompt,) = PROMPTS.row({"prompt": "2+2= ", "context": "Sums"})
    assert PROMPTS.tokenizer.decode(prompt.ids) == "<s>2+2= " and not prompt.trained.any()
    assert prompt.fields == {"prompt": "2+2= ", "context": "Sums"}


def test_tools_and_variables_reach_the_template_without_a_datasets_nulls():
    examples = Examples(
        byte_tokenizer("{{ tools | tojson }} {{ a is defined }} {{ b is defined }}" + CHATML), "prompts"
    )
    records = [{"prompt": CHAT, "tools": [{name: 1}], "chat_template_kwargs": {name: 1}} for name in "ab"]
    (prompt,) = examples.row(Dataset.from_list(records)[0])
    assert examples.tokenizer.decode(prompt.ids).startswith('[{"a": 1}] True False<s>')


@pytest.mark.parametrize("tokens", [[], [5], (7, 2, 7)])
def test_only_what_continues_a_prompt_is_trained(tokens):
    (prompt,) = PROMPTS.row({"prompt": "ab"})
    ids = prompt.ids.tolist()
    batch = PROMPTS.collate([[prompt.continued(tokens)], [prompt]])
    assert batch["input_ids"].tolist() == [[*ids, *tokens, *ids]]
    assert batch["labels"].tolist() == [[-100] * 3 + list(tokens) + [-100] * 3]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": " \n"}, '"prompt" is empty'),
        ({"prompt": []}, "prompt is empty"),
        ({"messages": turns(" ")}, "prompt is empty"),
        ({"messages": turns("a", "b")}, "ends with the assistant's turn"),
        ({"prompt": "a", "system": "b"}, "no chat template"),
        ({"question": "a"}, 'it has "question", but needs prompt'),
        ({"prompt": CHAT, "image": np.zeros((8, 8, 3))}, "has an array"),
    ],
)
def test_what_is_no_prompt_is_refused(record, message):
    with pytest.raises(DataError, match=message):
        PROMPTS.row(record)


@pytest.mark.parametrize("mode", [(), STREAM], ids=["cached", "streamed"])
def test_verls_nested_columns_arrive_as_json_values(tmp_path, mode):
    project = Project(tmp_path)
    record = {"prompt": CHAT, "data_source": "sums", "reward_model": {"style": "rule", "ground_truth": "007"}}
    odd = {"day": datetime.date(2020, 1, 2), "cost": decimal.Decimal("1.50"), "gap": float("nan"), "raw": b"\xff"}
    project.data = tmp_path / "train.parquet"
    pq.write_table(pa.Table.from_pylist([{**record, "extra_info": odd, "old": [2**60, 1]}]), project.data)
    ((prompt,),) = project.inputs(*GRPO, *mode, "data.columns=old:new").train_rows
    plain = {"day": "2020-01-02", "cost": "1.50", "gap": None, "raw": None}
    assert prompt.fields == {**record, "extra_info": plain, "new": [2**60, 1]}


@pytest.mark.parametrize("mode", [(), STREAM], ids=["cached", "streamed"])
def test_the_fingerprint_covers_the_columns(tmp_path, mode):
    project, fingerprints = Project(tmp_path), []
    for answer in (4, 5, 4):
        project.data.write_text(json.dumps({"prompt": "2+2=", "answer": answer}))
        fingerprints.append(project.inputs(*GRPO, *mode).fingerprint())
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


def test_a_prompt_must_leave_room_for_its_response(tmp_path):
    project = Project(tmp_path)
    project.data.write_text("\n".join(json.dumps({"prompt": "a" * length}) for length in (1, 89, 90)))
    with pytest.raises(DataError, match=r"line 3: it has 91 tokens, and data.max_length leaves 90 .* to drop\.$"):
        project.inputs(*GRPO)
    inputs = project.inputs(*GRPO, "data.overlong=drop")
    assert [list(map(len, row)) for row in inputs.train_rows] == [[2], [90]]
    assert inputs.sample_logs() == {"samples_dropped": 1}
    inputs.check_tokens(1000, 100)
    with pytest.raises(ValueError, match="90 tokens, and its response up to 10, but"):
        inputs.check_tokens(1000, 99)


def test_messages_beside_a_prompt_are_read_if_the_format_says_so(tmp_path):
    project = Project(tmp_path)
    project.data.write_text(json.dumps({"prompt": "a", "messages": CHAT}))
    assert project.inputs(*GRPO, "data.format=messages").train_rows[0][0].fields == {"prompt": CHAT}
    with pytest.raises(DataError, match=r"data.format: text cannot hold prompts"):
        project.inputs(*GRPO, "data.format=text")


@pytest.mark.parametrize("mode", [(), STREAM], ids=["cached", "streamed"])
@pytest.mark.parametrize("name", ["train.jsonl", "train.parquet", "train.arrow", "saved"])
def test_a_null_reaches_a_reward_at_any_depth_but_no_template(tmp_path, name, mode):
    def record(key, truth):
        """The keys of a tool and a call are in alphabetical order, in which an old pyarrow stores them."""
        call = {"function": {"arguments": {key: 1}, "name": key}, "type": "function"}
        return {
            "prompt": [*turns("Hi"), {"role": "assistant", "content": "", "tool_calls": [call]}, *turns(key)],
            "tools": [{"name": key, "parameters": {"properties": {key: {"default": 1}}, key: {"const": 1}}}],
            "chat_template_kwargs": {key: 1},
            "reward_model": {"style": "rule", "ground_truth": truth},
            "info": {"tests": [{"input": key, "limits": {"seconds": truth, "never": None}}, None]},
            "answer": truth,
        }

    records, project = [record("x", None), record("y", 4)], Project(tmp_path)
    project.data = tmp_path / name
    if name == "saved":
        Dataset(pa.Table.from_pylist(records)).save_to_disk(project.data)
    elif name == "train.jsonl":
        project.data.write_text("\n".join(map(json.dumps, records)))
    else:
        (pq.write_table if "parquet" in name else feather.write_feather)(pa.Table.from_pylist(records), project.data)
    (template := tmp_path / "template.jinja").write_text(
        "{{ tools | tojson }}{{ x is defined }}{{ y is defined }}" + CHATML
    )
    keys = "data.max_length=500", "data.columns=info:extra_info", f"data.chat_template={template}"
    inputs = project.inputs(*GRPO, *mode, *keys)
    prompts = sorted(inputs.documents(), key=lambda one: one.fields["prompt"][-1]["content"])

    given = {}
    reward = RewardFunction(lambda **arguments: given.update(arguments) or [0, 0])
    reward([Response(prompt, [5], "x", True) for prompt in prompts], [], None)

    for column, argument in {"prompt": "prompts", "info": "extra_info"}.items():
        assert given[argument] == [one[column] for one in records]
    for column in ("reward_model", "answer", "tools", "chat_template_kwargs"):
        assert given[column] == [one[column] for one in records]
    for prompt, one in zip(prompts, records, strict=True):
        options = {"tools": one["tools"], "add_generation_prompt": True, **one["chat_template_kwargs"]}
        assert prompt.ids.tolist() == inputs.processor.apply_chat_template(one["prompt"], **options)["input_ids"]
