"""The same sample gives the same tokens in every format, and one that could mean two things is refused."""

import json
import re

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from seqshard.data.encoder import Encoder
from seqshard.errors import DataError
from tests.support.chats import CHATML, ENCODER, byte_tokenizer, load_corpus, turns
from tests.support.media import Loader, image, line, video, write_image, write_video
from tests.support.vision import clip, picture, tiny_processor

BASE = byte_tokenizer(None)
WITH_TOOLS = Encoder(byte_tokenizer("{{ tools | tojson }}" + CHATML))


@pytest.fixture
def load(tmp_path):
    def load(*rows, encoder=ENCODER, parquet=False, **options):
        path = tmp_path / ("data.parquet" if parquet else "data.jsonl")
        if parquet:
            pq.write_table(pa.Table.from_struct_array(pa.array(rows)), path)
        else:
            path.write_text("\n".join(map(json.dumps, rows)))
        return load_corpus(path, encoder, **options)

    return load


def marked(corpus):
    """The first document, with its targets in capitals."""
    ids, trained = corpus.tokens[0]
    return "".join(
        BASE.decode(one).upper() if target else BASE.decode(one) for one, target in zip(ids, trained, strict=True)
    )


def spoken(*pairs):
    return [{"from": speaker, "value": text} for speaker, text in pairs]


SYSTEM, MESSAGES = {"role": "system", "content": "s"}, turns("q\n\ni", "4")


@pytest.mark.parametrize(
    "row",
    [
        {"Messages ": [{"ROLE": m["role"].title(), "Content": m["content"]} for m in [SYSTEM, *MESSAGES]]},
        {"messages": json.dumps([SYSTEM, *MESSAGES]), "prompt": "q", "tools": ""},
        {"messages": list(map(json.dumps, MESSAGES)), "system": "s", "tools": []},
        {"messages": {"role": ["system", "user", "assistant"], "content": ["s", "q\n\ni", "4"]}},
        {"conversations": spoken(("system", "s"), ("human", "q\n\ni"), ("gpt", "4")), "system": "s"},
        {"instruction": "q", "input": "i", "output": 4, "system": "s", "text": "### q i ### 4", "messages": None},
        {"instruction": "q", "context": "i", "response": "4", "system": "s"},
        {"prompt": [SYSTEM, MESSAGES[0]], "completion": MESSAGES[1:]},
        {"prompt": json.dumps([SYSTEM, MESSAGES[0]]), "completion": "4"},
    ],
)
def test_one_conversation_has_the_same_tokens_in_every_format(load, row):
    expected = "<s><|start|>system\ns<|end|>\n<|start|>user\nq\n\ni<|end|>\n<|start|>assistant\n4<|END|>\n"
    assert marked(load(row)) == marked(load(row, parquet=True)) == expected


def test_answers_in_a_prompt_or_with_no_weight_are_not_learned(load):
    messages = turns("a", "b", "c", "d")
    corpus = load({"prompt": messages[:3], "completion": messages[3:]})
    assert "b<|end|>" in marked(corpus) and "D<|END|>" in marked(corpus)
    assert load({"messages": [messages[0], {**messages[1], "weight": 0}, *messages[2:]]}).tokens == corpus.tokens
    history = load({"instruction": "c", "output": "d", "history": [["a", "b"]]})
    assert history.tokens == load({"messages": messages}).tokens != corpus.tokens


def tool_rows(name, arguments):
    """As messages, and as ShareGPT."""
    schema = {"name": name, "parameters": {"properties": {key: {"type": "integer"} for key in arguments}}}
    call = {"name": name, "arguments": arguments}
    question, answer = turns("q", "a")
    calling = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]}
    messages = [question, calling, {"role": "tool", "content": "r"}, answer]
    conversations = spoken(("human", "q"), ("function_call", json.dumps(call)), ("observation", "r"), ("gpt", "a"))
    return (
        {"messages": messages, "tools": [{"type": "function", "function": schema}]},
        {"conversations": conversations, "tools": json.dumps([schema])},
    )


@pytest.mark.recent  # pyarrow 21 sorts the keys that the test writes
def test_tools_are_the_same_as_sharegpt_and_after_arrow_has_filled_in_nulls(load, tmp_path):
    messages, sharegpt = zip(tool_rows("add", {"x": 1}), tool_rows("sleep", {"hours": 2}), strict=True)
    expected = load(*messages, encoder=WITH_TOOLS)
    assert '"ARGUMENTS": {"X": 1}' in marked(expected) and '"properties": {"x"' in marked(expected)
    assert load(*sharegpt, encoder=WITH_TOOLS).tokens == expected.tokens
    assert load(*messages, encoder=WITH_TOOLS, parquet=True).tokens == expected.tokens
    exported = pq.read_table(tmp_path / "data.parquet").to_pylist()
    assert exported[0]["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"x": 1, "hours": None}
    assert load(*exported, encoder=WITH_TOOLS).tokens == expected.tokens


def test_samples_need_no_common_schema_and_a_null_argument_is_kept(load):
    rows = [tool_rows("f", {"x": value})[0] for value in (None, 1, "a", [1.5])]
    corpus = load(*rows, {"messages": turns(["a"], "b")}, {"text": "c"}, encoder=WITH_TOOLS)
    assert '{"X": NULL}' in marked(corpus) and corpus.tally.formats == {"messages": 5, "text": 1}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": "ab"}, "<s>AB<|END|>"),
        ({"text": "<s>ab<|end|>\n"}, "<s>AB<|END|>"),
        ({"prompt": "a:", "completion": " b"}, "<s>a: B<|END|>"),
        ({"prompt": "a", "completion": '[{"role": "x"}]'}, '<s>a[{"ROLE": "X"}]<|END|>'),
        ({"input_ids": BASE.encode("ab")}, "<s>AB"),
        ({"input_ids": json.dumps(BASE.encode("ab")), "labels": [-100, -100, BASE.encode("b")[1]]}, "<s>aB"),
        ({"input_ids": BASE.encode("abc"), "completion_mask": [0, 0, 1, 1], "attention_mask": [1, 1, 1, 0]}, "<s>aB"),
    ],
)
def test_text_and_token_ids_need_no_chat_template(load, row, expected):
    assert marked(load(row, encoder=Encoder(BASE))) == expected


def test_a_tokenizer_that_adds_no_bos_is_given_none(load):
    tokenizer = byte_tokenizer(None)
    tokenizer.backend_tokenizer.post_processor = None
    assert marked(load({"text": "ab"}, encoder=Encoder(tokenizer))) == "aB<|END|>"


def test_the_recipe_can_rename_keys_and_say_which_format_is_meant(load):
    row = {"Question": "q", "answer": "a", "output": "a log", "text": "t"}
    renamed = load(row, format="alpaca", columns={"question": "instruction", "answer": "output"})
    assert renamed.tokens == load({"messages": turns("q", "a")}).tokens
    assert marked(load({"messages": MESSAGES, "text": "t"}, format="text")) == "<s>T<|END|>"


def test_a_samples_variables_reach_the_template(load):
    encoder = Encoder(byte_tokenizer("{{ mode }}" + CHATML))
    assert marked(load({"messages": MESSAGES, "chat_template_kwargs": {"mode": "x"}}, encoder=encoder))[0] == "x"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": MESSAGES, "text": "a"}, "could be read as messages or as text, and data.format"),
        ({"instruction": "a", "output": "b", "text": "c"}, "could be read as alpaca or as text"),
        ({"text": "a", "Text": "b"}, '"text" twice'),
        ({"messages": [SYSTEM, *MESSAGES], "system": "other"}, "they differ"),
        ({"messages": str(MESSAGES)}, '"messages" holds text that is not JSON'),
        ({"prompt": str(MESSAGES[:1]), "completion": "a"}, '"prompt" holds text that is not JSON'),
        ({"messages": MESSAGES, "chat_template_kwargs": {"chat_template": "a"}}, "not a variable of the template"),
        ({"conversations": spoken(("human", "a"), ("function_call", "f()"))}, "not JSON"),
        ({"instruction": "a", "output": 0.5}, '"output" is not text'),
        ({"instruction": "a", "output": " "}, '"output" is missing or empty'),
        ({"prompt": "a", "completion": "b", "system": "s"}, "system prompt have no place"),
        ({"text": "a", "images": ["b.png"]}, "images"),
        ({"text": "a" * 1001}, "longer than the limit of 1,000 characters"),
        ({"input_ids": [5, 6, 7], "labels": [6, 7, -100]}, "not shifted"),
        ({"input_ids": [5, 6], "labels": [5]}, '"labels" has 1 values'),
        ({"input_ids": [5, 6, 7, 8], "position_ids": [0, 1, 0, 1]}, "packed together"),
        ({"input_ids": [5, 6, 7], "attention_mask": [1, 1, 2]}, "other than 0 and 1"),
        ({"input_ids": [5, 2**32 + 5]}, "no token id"),
        ({"input_ids": [5, 259]}, "the id 259, but the tokenizer has 259 tokens"),
        ({"input_ids": [5, 6.5]}, "not a list of integers"),
        ({"input_ids": [5]}, "no token to predict"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_sample_that_would_need_a_guess_is_refused(load, monkeypatch, row, message):
    monkeypatch.setattr("seqshard.data.tokenize.MAX_TEXT_CHARACTERS", 1000)
    with pytest.raises(DataError, match=rf"data\.jsonl, line 1: .*{re.escape(message)}"):
        load(row)


def test_images_and_videos_are_the_same_in_every_format_that_can_carry_them(load, tmp_path):
    write_image(tmp_path / "a.png", picture(2, 3))
    write_video(tmp_path / "a.mp4", clip(10, 2, 2))
    loader = Loader(tmp_path, tiny_processor("qwen2_vl"))
    expected = loader.batch(line([image("a.png"), video("a.mp4"), "q"], "a"))
    pictured, tagged = {"image": "a.png", "videos": '["a.mp4"]'}, "<image><video>q"
    inline = {
        kind: {"bytes": (tmp_path / f"a.{end}").read_bytes(), "path": "gone"}
        for kind, end in [("image", "png"), ("video", "mp4")]
    }
    corpora = [
        load({"conversations": spoken(("human", tagged), ("gpt", "a")), **pictured}, encoder=loader.encoder),
        load({"instruction": "q", "output": "a", **pictured}, encoder=loader.encoder),
        load({"prompt": turns(tagged), "completion": "a", **inline}, encoder=loader.encoder, parquet=True),
    ]
    columns = {
        "messages": [turns(tagged, "a")],
        "images": [[str(tmp_path / "a.png")]],
        "videos": [[str(tmp_path / "a.mp4")]],
    }
    datasets.Dataset.from_dict(columns).cast_column("images", datasets.List(datasets.Image())).save_to_disk(
        tmp_path / "saved"
    )
    (tmp_path / "a.png").unlink()  # the dataset holds its bytes
    batches = [loader.collate([load_corpus(tmp_path / "saved", loader.encoder).documents])]
    write_image(tmp_path / "a.png", picture(2, 3))
    for batch in [*batches, *(loader.collate([corpus.documents]) for corpus in corpora)]:
        assert batch.keys() == expected.keys() and all(torch.equal(batch[name], expected[name]) for name in batch)
    with pytest.raises(DataError, match=r"row 1: .*text only"):
        load({"instruction": "q", "output": "a", "image": inline["image"]}, parquet=True)


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": "q", "input": "", "context": "i", "output": "4"},
        {"instruction": "q\n\ni", "input": float("nan"), "output": "4"},
        {"input": "q\n\ni", "output": "4"},
    ],
)
def test_an_empty_part_of_an_alpaca_row_hides_no_other(load, row):
    assert load(row).tokens == load({"messages": MESSAGES}).tokens


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "q", "context": "i", "response": "a"}, '"context" has no place'),
        ({"prompt": "q", "history": [["a", "b"]], "completion": "a"}, '"history" has no place'),
        ({"instruction": "q", "text": "### q ###"}, 'its "output" is missing'),
    ],
)
def test_a_row_that_would_lose_its_passage_or_teach_its_prompt_is_refused(load, row, message):
    with pytest.raises(DataError, match=message):
        load(row)
