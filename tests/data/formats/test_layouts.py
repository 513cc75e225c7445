"""Other tools' layouts give the messages that the same sample has in OpenAI's chat format."""

import copy
import json
import random

import pytest

from seqshard.data.files.records import Record
from seqshard.data.formats.pairs import PairSchema
from seqshard.data.formats.sft import Schema, Text
from seqshard.data.in_memory import Examples
from seqshard.errors import DataError, SampleError
from tests.data.formats.test_formats import load, marked  # noqa: F401
from tests.support.chats import byte_tokenizer, load_corpus, turns

SCHEMA = {"type": "object", "properties": {"kiln": {"type": "string"}}}
TOOL = {"name": "heat", "description": "Reads a kiln", "parameters": SCHEMA}
NESTED = {"type": "function", "function": TOOL}


def read(record, vision=False):
    before = copy.deepcopy(record)
    sample = Schema().read(Record(record, "line"), vision)[1]
    assert record == before
    return sample


def says(role, content, **keys):
    return {"role": role, "content": content, **keys}


def part(kind, **keys):
    return {"type": kind, **keys}


def random_trace(rng):
    """In the chat format. A turn of the assistant's may have reasoning, text and calls."""
    messages, words = [], iter(f"w{number}" for number in range(999))
    for _ in range(rng.randint(1, 3)):
        messages.append(says("user", next(words)))
        for count in [*rng.choices([1, 2, 3], k=rng.randint(0, 2)), 0]:
            message = says("assistant", next(words) if not count or rng.random() < 0.5 else "")
            message |= {"reasoning_content": next(words)} if rng.random() < 0.5 else {}
            functions = [{"name": "heat", "arguments": {"kiln": next(words)}} for _ in range(count)]
            calls = [{"id": next(words), "type": "function", "function": function} for function in functions]
            messages.append(message | ({"tool_calls": calls} if calls else {}))
            messages += [says("tool", next(words), tool_call_id=call["id"]) for call in calls]
    return messages


def pieces(message, thought, text, call):
    """What an assistant's message holds, each written by its function."""
    written = [thought(message["reasoning_content"])] if "reasoning_content" in message else []
    written += [text(message["content"])] if message["content"] else []
    return written + [call(one["id"], one["function"]) for one in message.get("tool_calls", ())]


def anthropic(messages):
    written = []
    for one in messages:
        if one["role"] == "assistant":
            blocks = pieces(
                one,
                lambda text: part("thinking", thinking=text, signature="c2ln"),
                lambda text: part("text", text=text, citations=None),
                lambda id, function: part("tool_use", id=id, name=function["name"], input=function["arguments"]),
            )
            written.append(says("assistant", blocks))
        elif one["role"] == "user":
            written.append(one)
        else:
            written += [says("user", [])] if written[-1]["role"] == "assistant" else []
            nested = [part("text", text=one["content"])]
            written[-1]["content"].append(part("tool_result", tool_use_id=one["tool_call_id"], content=nested))
    tool = {"name": "heat", "description": "Reads a kiln", "input_schema": SCHEMA, "cache_control": {}}
    return {"system": [part("text", text="Be "), part("text", text="brief.")], "messages": written, "tools": [tool]}


def responses(messages):
    items = []
    for one in messages:
        if one["role"] == "assistant":
            items += pieces(
                one,
                lambda text: part("reasoning", summary=[part("summary_text", text=text)]),
                lambda text: says("assistant", [part("output_text", text=text, annotations=[])]),
                lambda id, function: part(
                    "function_call", id="fc", call_id=id, name="heat", arguments=json.dumps(function["arguments"])
                ),
            )
        elif one["role"] == "user":
            items.append(says("user", [part("input_text", text=one["content"])]))
        else:
            items.append(part("function_call_output", call_id=one["tool_call_id"], output=one["content"]))
    return {"instructions": "Be brief.", "input": items, "tools": [{"type": "function", **TOOL}]}


def llama_factory(messages):
    def written(one):
        parts = pieces(
            one,
            lambda text: part("reasoning", value=text),
            lambda text: part("text", value=text),
            lambda _, function: part("tool_call", value=json.dumps(function)),
        )
        return says(one["role"], parts, loss_weight=float(one["role"] == "assistant"))

    return {"messages": list(map(written, [says("system", "Be brief."), *messages])), "tools": json.dumps([NESTED])}


def swift(messages):
    written = []
    for one in messages:
        if one["role"] == "assistant":
            written += pieces(
                one,
                lambda text: says("assistant", "", reasoning_content=text),
                lambda text: says("assistant", text),
                lambda _, function: says("tool_call", json.dumps(function)),
            )
        else:
            written.append(says("user" if one["role"] == "user" else "tool_response", one["content"]))
    return {"system": "Be brief.", "messages": written, "tools": [json.dumps(NESTED)]}


def swe_agent(messages):
    def written(one):
        one = {{"reasoning_content": "thinking_blocks"}.get(key, key): value for key, value in one.items()}
        if "thinking_blocks" in one:
            one["thinking_blocks"] = [part("thinking", thinking=one["thinking_blocks"])]
        if "tool_call_id" in one:
            one["tool_call_ids"] = [one.pop("tool_call_id")]
        return one | {"agent": "main"} | ({"thought": one["content"], "action": "heat"} if "tool_calls" in one else {})

    history = list(map(written, [says("system", "Be brief."), *messages]))
    return {"trajectory": [{"action": "heat", "observation": "9"}], "history": history, "tools": [NESTED]}


def without(value, keys):
    if isinstance(value, dict):
        return {key: without(item, keys) for key, item in value.items() if key not in keys}
    return [without(item, keys) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("write", "ignored"),
    [
        (anthropic, ()),
        (responses, ()),
        (llama_factory, ("id", "tool_call_id")),
        (swift, ("id", "tool_call_id")),
        (swe_agent, ("agent", "thought", "action")),
    ],
)
def test_random_agent_traces_come_back_from_each_layout(write, ignored):
    rng = random.Random(0)
    for _ in range(30):
        messages = random_trace(rng)
        chat = read(write(copy.deepcopy(messages)))
        assert without(chat.messages, ignored) == without([says("system", "Be brief."), *messages], ignored)
        assert (chat.tools, chat.unlearned, chat.notes) == ([NESTED], set(), ())


CHAT = [says("system", "s"), *turns("a", "b", "c", "d")]


@pytest.mark.parametrize(
    "record",
    [
        CHAT,
        {"history": CHAT},
        {"trajectory": json.dumps(CHAT), "resolved": True},
        {
            "trajectory": [
                {"role": "system", "text": None, "system_prompt": "s"},
                *CHAT[1:4],
                {"role": "ai", "text": "d"},
            ]
        },
        {"system": "s", "query": "c", "response": "d", "history": [["a", "b"]]},
        {"system": "s", "Query": "c", "response": "d", "history": CHAT[1:3]},
        {"system_prompt": "s", "question": "c", "response": "d", "history": [["a", "b"]]},
        {"system": "s", "conversation": [{"human": "a", "assistant": "b"}, {"human": "c", "assistant": "d"}]},
        {"conversation": [{"system": "s", "input": "a", "output": "b"}, {"system": "", "input": "c", "output": "d"}]},
        {"messages": [*CHAT[:4], says("assistant", None, refusal="d")]},
        {"messages": [*CHAT[:4], says("assistant", [part("refusal", refusal="d")], refusal=None)]},
        {"messages": [*CHAT[:4], says("assistant", "d", refusal=True)]},
        {"messages": [*CHAT, says("exit", "Submitted", extra={})]},
        {"messages": CHAT, "query": "x", "history": turns("x", "y"), "rejected_response": "x"},
    ],
)
def test_a_plain_chat_is_the_same_in_each_layout(record):
    chat = read(record)
    assert (chat.messages, chat.unlearned) == (CHAT, set())


def test_other_layouts_take_nothing_from_a_record_that_is_a_sample_already():
    assert read({"text": "t", "query": "q", "response": "r"}) == Text("", "t")
    assert read({"input": "a", "output": "b", "query": "SELECT 1"}).messages == turns("a", "b")
    assert read({"query": "q", "context": "c", "response": "r"}).messages == turns("q\n\nc", "r")
    for column in ({"trajectory": CHAT}, {"segments": [{"label": "noun", "text": "a"}]}):
        assert read({"input": "a", "output": "b", **column}).messages == turns("a", "b")
    assert read({"messages": turns("a", "b", "Right."), "answer": "b"}).messages == turns("a", "b", "Right.")
    judged = json.dumps(turns("a", "b"))
    assert read({"input": judged, "output": "Fine."}).messages == turns(judged, "Fine.")
    assert read({"input": json.dumps(turns("a")), "output": "b"}).messages == turns("a", "b")
    listed = json.dumps([NESTED])
    assert read({"system": listed, "messages": turns("a", "b")}).messages[0] == says("system", listed)
    with pytest.raises(SampleError, match='it has "history", "question", "answer"'):
        read({"history": turns("a", "b"), "question": "c", "answer": "d"})


def test_a_result_beside_the_users_text_comes_first_and_may_hold_an_image():
    picture = part("image", source={"type": "base64", "media_type": "image/png", "data": "AAAA"})
    linked = part("image", source={"type": "url", "url": "b.png"}, cache_control={"type": "ephemeral"})
    result = part("tool_result", tool_use_id="k", content=[picture], is_error=True)
    call = part("tool_use", id="k", name="look", input={})
    chat = read({"messages": turns("a", [call], [result, linked, "Go on."], "b")}, vision=True)
    assert chat.messages[2:4] == [
        says("tool", [part("image")], tool_call_id="k", is_error=True),
        says("user", [part("image"), part("text", text="Go on.")]),
    ]
    assert [one.source for one in chat.media] == ["data:image/png;base64,AAAA", "b.png"]


def test_xtuners_images_go_to_their_tags_and_their_stated_size_is_ignored():
    images = [part("image_url", image_url={"url": name, "image_wh": [9, 9]}) for name in "ab"]
    chat = read({"messages": turns([*images, "Is <IMG_CONTEXT> like <IMG_CONTEXT>"], "No.")}, vision=True)
    assert [one.get("text", "*") for one in chat.messages[0]["content"]] == ["Is ", "*", " like ", "*"]
    assert [one.source for one in chat.media] == ["a", "b"]
    with pytest.raises(SampleError, match="for each image"):
        read({"messages": turns([*images, "<IMG_CONTEXT>"], "No.")}, vision=True)


def test_text_after_a_call_joins_its_turn_with_a_note():
    call = says("tool_call", '{"name": "heat", "arguments": {}}')
    chat = read({"messages": [says("user", "a"), call, says("assistant", "Wait.")]})
    assert [len(chat.messages), chat.messages[1]["content"]] == [2, "Wait."] and "order" in chat.notes[0]


@pytest.mark.parametrize(
    "record",
    [
        {
            "input": {"messages": CHAT[:4]},
            "preferred_output": CHAT[4:],
            "non_preferred_output": [says("assistant", "e")],
        },
        {"messages": CHAT, "rejected_response": "e"},
        {"messages": CHAT, "rejected_messages": [*CHAT[:4], says("assistant", "e")]},
        {"chosen_messages": CHAT, "rejected_messages": [*CHAT[:4], says("assistant", [part("text", value="e")])]},
        {"system": "s", "history": [["a", "b"]], "query": "c", "response": "d", "rejected_response": "e"},
        {"system": "s", "history": [["a", "b"]], "instruction": "c", "chosen_response": "d", "rejected_response": "e"},
    ],
)
def test_a_pair_is_the_same_in_each_layout(record):
    chosen, rejected = PairSchema().example(Record(record, "line"), False).samples
    assert (chosen.messages, rejected.messages) == (CHAT, [*CHAT[:4], says("assistant", "e")])
    assert chosen.unlearned == rejected.unlearned == {2}
    assert PairSchema().is_sample(list(record))  # as a CSV file's header


def test_a_pair_whose_sides_have_other_images_or_tools_is_refused():
    record = {"messages": CHAT, "rejected_response": "e", "images": ["a.png"], "rejected_images": ["b.png"]}
    with pytest.raises(SampleError, match='"rejected_images" differ'):
        PairSchema().example(Record(record, "line"), True)


def test_a_prompts_columns_reach_the_rewards_under_their_own_names():
    record = {"query": "a", "response": "b", "label": False, "weight": 0.5, "reasoning": "r", "objects": {"n": [1]}}
    (prompt,) = Examples(byte_tokenizer(), "prompts").row(record)
    assert prompt.fields == {"prompt": turns("a"), **record}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"messages": [says("assistant", "ab")]}, "<s>AB<|END|>"),
        ({"messages": [says("pretrain", "ab")]}, "<s>AB<|END|>"),
        ({"conversation": [{"system": "", "input": "", "output": "ab"}]}, "<s>AB<|END|>"),
        ({"segments": [{"label": at % 2 == 0, "text": text} for at, text in enumerate("abc")]}, "<s>AbC<|END|>"),
        ({"segments": [{"label": False, "text": "<s>a"}, {"label": True, "text": "b<|end|>"}]}, "<s>aB<|END|>"),
    ],
)
def test_a_lone_answer_and_segments_are_plain_text(load, record, expected):  # noqa: F811
    assert marked(load(record)) == expected


def test_a_greeting_is_context_unless_a_system_prompt_comes_before_it(load):  # noqa: F811
    messages = [says("assistant", "hello"), *turns("q", "yes")]
    corpus = load({"messages": messages})
    assert "hello<|end|>" in marked(corpus) and "YES<|END|>" in marked(corpus)
    assert corpus.tally.notes()[0].startswith("1 sample(s) open with the assistant's turn")
    assert "HELLO<|END|>" in marked(load({"messages": messages, "system": "s"}))


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "csv", "one column", "saved"])
def test_blank_texts_are_counted_and_skipped(tmp_path, kind):
    import datasets

    def corpus(texts):
        table = datasets.Dataset.from_dict(
            {"body": texts} | ({} if kind == "one column" else {"id": range(len(texts))})
        )
        path = tmp_path / f"{len(texts)}.{'csv' if kind == 'one column' else kind}"
        writers = {"jsonl": table.to_json, "parquet": table.to_parquet, "saved": table.save_to_disk}
        writers.get(kind, table.to_csv)(str(path))
        return load_corpus(path, columns={"body": "text"})

    tally = corpus(["", " = Clay = \n", " \n", None, "It shrinks."]).tally
    assert (tally.documents, tally.blank, tally.skipped) == (2, 3, 0)
    with pytest.raises(DataError, match=r"0 documents.* 2 sample\(s\) whose text is blank"):
        corpus(["", " "])


@pytest.mark.parametrize("others", [{"Text": "a"}, {"instruction": "a"}, {"images": ["a.png"]}, {"query": "a"}])
def test_a_blank_text_hides_nothing_else(others):
    with pytest.raises(SampleError):
        Schema().example(Record({**others, "text": ""}, "line"), True)


@pytest.mark.parametrize(
    ("value", "text", "count"),
    [
        ("<think>r</think>\n\nCALL", "<think>r</think>", 1),
        ("<think>r</think>[CALL, CALL]", "<think>r</think>", 2),
        ("<think><tool_call></think>Wait.\n<tool_call>CALL</tool_call>", "<think><tool_call></think>Wait.", 1),
        ("<tool_call>\nCALL\n</tool_call>\n<tool_call>CALL</tool_call>", "", 2),
    ],
)
def test_a_function_call_turn_may_think_and_speak_first(value, text, count):
    function = {"name": "heat", "arguments": {"kiln": "east"}}
    call = {"from": "function_call", "value": value.replace("CALL", json.dumps(function))}
    expected = says("assistant", text, tool_calls=[{"type": "function", "function": function}] * count)
    assert read({"conversations": [{"from": "human", "value": "a"}, call]}).messages[1] == expected


@pytest.mark.parametrize("result", [22.5, False, ["a", "b"], [{"kiln": "east"}]])
def test_a_tools_result_may_be_any_json(result):
    assert read({"messages": [*turns("a", "b"), says("tool", result)]}).messages[2] == says("tool", json.dumps(result))


def test_a_simulated_users_reasoning_is_left_out_with_a_note():
    chat = read({"messages": [says("user", "a", reasoning="r"), says("assistant", "b")]})
    assert chat.messages == turns("a", "b") and "reasoning on a user turn" in chat.notes[0]
