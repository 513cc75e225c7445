"""A key that changes what is learned is honoured or refused, and neither reasoning nor media is lost unseen."""

import re

import pytest

from seqshard.data.files.records import Record
from seqshard.data.formats.pairs import PairSchema
from seqshard.data.formats.sft import Schema, Text
from seqshard.errors import SampleError
from tests.data.formats.test_layouts import part, read, says
from tests.support.chats import turns

KEYS = ("weight", "loss", "loss_weight", "loss_scale", "train", "training")
CALL = says("tool_call", '{"name": "heat", "arguments": {}}')
QA = {"instruction": "a", "output": "b"}


def chat(*middle):
    return {"messages": [says("user", "a"), *middle, *turns("c", "d")]}


def answer(content="bb", **keys):
    return chat(says("assistant", content, **keys))


def spans(*triples):
    return [{"begin_offset": start, "end_offset": end, "train": train} for start, end, train in triples]


def refusal(record, schema=None):
    with pytest.raises(SampleError) as caught:
        (schema or Schema()).example(Record(record, "line"), False)
    return caught.value


@pytest.mark.parametrize("key", KEYS)
def test_a_turn_or_its_parts_are_learned_left_out_or_refused(key):
    for marked in (
        lambda value: answer(**{key: value}),
        lambda value: answer([part("text", text="bb", **{key: value})]),
    ):
        for value, unlearned in [(0, {1}), (False, {1}), (0.0, {1}), ("false", {1}), (1, set()), (True, set())]:
            assert read(marked(value)).unlearned == unlearned
            assert read(marked(value)).messages == turns("a", "bb", "c", "d")
        for value in (0.5, 2.0, -1, "last", [1], float("nan")):
            error = refusal(marked(value))
            assert f'message 2 has a "{key}" other than 0 or 1' in str(error) and error.remedy


@pytest.mark.parametrize(
    ("record", "unlearned"),
    [
        (answer(train_detail=spans((0, 0, True), (1, 1, True))), set()),
        (answer(train_detail=spans((0, 1, False))), {1}),
        (answer([part("text", text="b", train=True)], train=False), set()),
        (answer(loss=True, loss_scale=0), {1}),
        (answer(is_demo=True), {1}),
        (answer([part("reasoning", value="r"), part("text", value="b")], loss_weight=0.0), {1}),
        (chat(CALL | {"loss": False}, CALL), {1}),
        ({"conversation": [{"input": "a", "output": "b", "loss": False}, {"input": "c", "output": "d"}]}, {1}),
    ],
)
def test_marks_that_agree_on_a_whole_turn_are_honoured(record, unlearned):
    assert read(record).unlearned == unlearned


@pytest.mark.parametrize(
    ("record", "key"),
    [
        (answer([part("text", text="b", train=False), part("text", text="c")]), "train"),
        (answer([part("text", text="b", weight=0)], reasoning_content="r"), "weight"),
        (answer(reasoning_content=[part("text", text="r", train=False)]), "train"),
        (answer(train_detail=spans((0, 0, True))), "train_detail"),
        (answer(reasoning_content="r", reasoning_training_detail=spans((0, 0, False))), "reasoning_training_detail"),
        (chat(says("assistant", "b"), CALL | {"loss": False}), "loss"),
    ],
)
def test_a_turn_that_is_learned_only_in_part_is_refused(record, key):
    error = refusal(record)
    assert f'"{key}" that leaves out only a part' in str(error) and error.remedy


@pytest.mark.parametrize("key", KEYS)
def test_a_true_mark_on_a_users_turn_is_refused_unless_its_tool_ignores_it_too(key):
    record = {"messages": [says("user", "a", **{key: 1}), says("assistant", "b")]}
    if key in ("weight", "loss", "loss_scale"):
        assert f'"{key}" on a user turn' in read(record).notes[0]
    else:
        assert f'message 1 has a true "{key}"' in str(refusal(record))


@pytest.mark.parametrize(
    ("record", "key"),
    [
        *(({**QA, "label": value}, "label") for value in (False, "false", "False", 0, "0")),
        ({"prompt": "a", "completion": "b", "Label": False}, "label"),
        ({**answer(), "kto_tag": False}, "kto_tag"),
        *(({**QA, key: value}, key) for key, value in [("weight", 0), ("sample_weight", "0.5"), ("train", False)]),
        ({"input_ids": [5, 6], "loss_scale": [1, 0.5]}, "loss_scale"),
        ({"instruction": "<audio>a", "output": "b", "audios": ["a.wav"]}, "audios"),
        ({**QA, "audio": {"path": "a.flac", "bytes": None}}, "audio"),
        ({**QA, "reasoning": {"steps": 1}}, "reasoning"),
        ({**answer(), "thinking": "r"}, "thinking"),
        ({"instruction": "a", "output": "<think>x</think>b", "reasoning": "r"}, "reasoning"),
    ],
)
def test_a_column_that_cannot_be_honoured_is_refused_until_it_is_renamed(record, key):
    error = refusal(record)
    assert f'"{key}"' in str(error)
    old, new = re.search(r"data\.columns=(\w+):(\w+) ", error.remedy).groups()
    plain = {name: value for name, value in record.items() if name.lower() != key}
    renamed = Schema(columns={old: new}).read(Record(record, "line"), False)[1]
    assert repr(renamed) == repr(read(plain))


def test_a_pair_with_a_weight_is_refused():
    assert '"weight"' in str(refusal({"prompt": "a", "chosen": "b", "rejected": "c", "weight": 2}, PairSchema()))


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        *((QA, {"label": value}) for value in (True, "true", 1, 3, "negative", [0, 2], 0.8)),
        ({"instruction": "a", "output": "0"}, {"label": 0}),
        ({"instruction": "a", "output": "False."}, {"label": False}),
        ({"text": "a"}, {"label": 0, "audio": "a.wav"}),
        (QA, {"weight": 1.0, "loss": 2.3, "train": True, "sample_weight": "3 kg", "reasoning": "off", "audios": []}),
        *((QA, {"reasoning": value}) for value in ("N/A", "[]", "-", "Yes", {"effort": "low"}, '{"effort": "low"}')),
        (QA, {"thinking": {"type": "enabled", "budget_tokens": 2000}, "reasoning_language": "French"}),
        (QA, {"objects": {"bbox": [[1, 2, 3, 4]]}, "audio": "stereo"}),
        ({"instruction": "What are <audio> and <bbox>?", "output": "Tags."}, {"objects": {"ref": [], "bbox": []}}),
    ],
)
def test_a_column_that_asks_for_nothing_changes_nothing(record, columns):
    assert read(record | columns) == read(record)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (answer("<bbox>") | {"objects": {"bbox": [[1, 2, 3, 4]]}}, "does not fill in boxes"),
        ({"messages": turns([part("input_audio", input_audio={"data": "AA"})], "b")}, "type input_audio, but"),
        ({"messages": turns([part("document", source={})], "b")}, 'but "document"'),
        (answer(audio={"id": "a"}), "cannot train on audio"),
        ({"query": "<img>a.jpg</img>What is it?", "response": "b"}, "<img> tags"),
        (answer(thinking="r", reasoning="other"), 'in "thinking" and in "reasoning", and they differ'),
        (answer([part("thinking", thinking="r")], reasoning_content="other"), "they differ"),
        (answer(reasoning={"effort": "low"}), '"reasoning" that is not text'),
        (answer(reasoning_content=7), '"reasoning_content" that is not text'),
    ],
)
def test_what_would_be_lost_is_refused_with_its_cause_and_a_remedy(record, cause):
    error = refusal(record)
    assert cause in str(error) and error.remedy


@pytest.mark.parametrize(
    "keys",
    [
        *({key: "r s"} for key in ("reasoning_content", "thinking", "reasoning", "thought")),
        {"reasoning": "r s", "reasoning_details": [part("reasoning.text", text="r s\n")], "thinking": ""},
        {"reasoning_details": [part("reasoning.text", text="r"), part("reasoning.text", text=" s")]},
        {"reasoning_details": [part("reasoning.summary", summary="r s")]},
    ],
)
def test_reasoning_ends_in_one_key(keys):
    assert read(answer(**keys)).messages[1] == says("assistant", "bb", reasoning_content="r s")


def test_a_reasoning_column_goes_with_the_answer_or_is_noted():
    expected = [says("user", "a"), says("assistant", "b", reasoning_content="r")]
    assert read({**QA, "reasoning": "r"}).messages == read({"messages": turns("a", "b"), "thinking": "r"}).messages
    assert read({**QA, "reasoning": "r"}).messages == expected
    assert "is read as the reasoning" in read({**QA, "reasoning": "r"}).notes[0]
    assert '"Complex_CoT" column, which is not learned' in read({**QA, "Complex_CoT": "r"}).notes[0]
    assert read({**QA, "output": "<think>r</think>b", "reasoning": "r"}).messages == turns("a", "<think>r</think>b")
    assert read({"text": "a", "reasoning": "r"}) == Text(
        "", "a", notes=('have a "reasoning" column, which is not learned.',)
    )


def test_encrypted_reasoning_is_noted():
    for record in (
        answer([part("redacted_thinking", data="AA"), part("text", text="bb")]),
        answer(reasoning_details=[part("reasoning.encrypted", data="AA")]),
    ):
        assert read(record).messages == turns("a", "bb", "c", "d") and "encrypted" in read(record).notes[0]
