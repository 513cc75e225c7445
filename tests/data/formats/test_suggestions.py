"""An unknown layout's error names its keys, and the `data.columns` that it offers works when it is pasted."""

import csv
import json
import re
import shlex

import pytest

from seqshard.data.files.hub import Choice
from seqshard.data.files.locations import locate
from seqshard.data.formats.pairs import PairSchema
from seqshard.data.formats.prompts import PromptSchema
from seqshard.data.formats.sft import Schema, Text
from seqshard.data.prepare import Rules, Tally, read_documents
from seqshard.errors import DataError
from seqshard.recipe.schema import load_recipe
from tests.support.chats import ENCODER, load_corpus, turns

Q, A, B = "Is it dry?", "Not yet, wait.", "No idea."
CHAT, PAIR = [turns(Q, A)], [turns(Q, A), turns(Q, B)]


def spoken(role, content, *names):
    return [{role: name, content: text} for name, text in zip(names, (Q, A), strict=True)]


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("kind", "record", "in_force", "expected"),
    [
        (Schema, {"id": "a-very-long-identifier", "answer": A, "question": Q}, {}, CHAT),
        (Schema, {"Frage": Q, "Meine Antwort": A, "n": "1"}, {}, CHAT),
        (Schema, {"问题": Q, "答: 案": A}, {}, CHAT),
        (Schema, {"question": Q, "passage": "Wet.", "answer": A}, {}, [turns(f"{Q}\n\nWet.", A)]),
        (Schema, {"instruction": Q, "generation": A}, {}, CHAT),
        (Schema, {"q": Q, "answer": A}, {"q": "instruction"}, CHAT),
        (Schema, {"q": Q, "a": A}, {"q": "question", "a": "answer"}, CHAT),
        (Schema, {"url": "a.org", "body": A}, {}, [Text("", A)]),
        (Schema, {"path": "kiln/heat.py", "content": A, "license": "mit"}, {}, [Text("", A)]),
        (
            Schema,
            {"article": "Wet clay lay about.", "question": Q, "answer": A},
            {},
            [turns(f"{Q}\n\nWet clay lay about.", A)],
        ),
        (Schema, {"article": Q, "summary": A}, {}, CHAT),
        (Schema, {"source": Q, "target": A}, {}, CHAT),
        (Schema, {"dialog": turns(Q, A), "topic": "clay"}, {}, CHAT),
        (Schema, {"dialog": spoken("speaker", "utterance", "Client", "Potter")}, {}, CHAT),
        (Schema, {"messages": spoken("author", "body", "user", "bot")}, {}, CHAT),
        (Schema, {"messages": spoken("role", "says", "user", "assistant")}, {}, CHAT),
        (Schema, {"conversations": spoken("from", "value", "client", "potter")}, {}, CHAT),
        (Schema, {"messages": [{"my_question": Q, "my_answer": A}]}, {}, CHAT),
        (Schema, {"conversation": turns(Q), "answer": A}, {}, CHAT),
        (Schema, {"messages": turns("a", "b", Q), "response": A}, {}, [turns("a", "b", Q, A)]),
        *(
            (Schema, {"prompt": Q, key: A, "reasoning": B}, {}, [[CHAT[0][0], CHAT[0][1] | {"reasoning_content": B}]])
            for key in ("completion", "response")
        ),
        (PairSchema, {"worse": B, "question": Q, "better": A}, {}, PAIR),
        (PairSchema, {"question": Q, "chosen": A, "rejected": B}, {}, PAIR),
        (PairSchema, {"context": turns(Q), "chosen": A, "rejected": B}, {}, PAIR),
        (PairSchema, {"winner": turns(Q, A), "loser": turns(Q, B)}, {}, PAIR),
        (PromptSchema, {"problem": Q, "solution": A}, {}, [turns(Q)]),
    ],
)
def test_the_offered_columns_work_on_the_command_line_and_in_a_recipe(
    tmp_path, suffix, kind, record, in_force, expected
):
    with (path := tmp_path / f"data.{suffix}").open("w") as file:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        csv.writer(file).writerows([record, cells]) if suffix == "csv" else json.dump(record, file)

    def records(schema):
        return locate(path, schema, Choice()).records(None)

    with pytest.raises(DataError) as caught:
        schema = kind(columns=in_force)
        list(read_documents(records(schema), ENCODER, Rules(999, schema=schema), Tally()))
    message, start = str(caught.value), "output_dir: out\nmodel: {name: m}\ndata:\n  train: t\n"
    fault = message.partition("Try")[0]
    names = [*record, *(key for value in record.values() if isinstance(value, list) for key in value[0])]
    assert any(name in fault for name in names) and "skip_invalid" not in message
    (recipe := tmp_path / "recipe.yaml").write_text(start + "  " + re.search(r"columns: \{.*\}", message)[0])
    columns = load_recipe(recipe).data.columns
    if "答: 案" not in record:  # which no override can name
        recipe.write_text(start)
        assert (
            load_recipe(recipe, shlex.split(re.search(r"('?data\.columns=.*) \(in a", message)[1])).data.columns
            == columns
        )
    (only,) = records(schema := kind(columns=columns))
    assert [getattr(one, "messages", one) for one in schema.example(only, False).samples] == expected


def test_a_rename_leaves_sound_messages_as_they_are(tmp_path):
    (path := tmp_path / "data.jsonl").write_text(json.dumps({"content": turns(Q, A), "role": "potter"}))
    schema = Schema(columns={"content": "messages", "role": "system"})
    (record,) = locate(path, schema, Choice()).records(None)
    assert schema.read(record, False)[1].messages == [{"role": "system", "content": "potter"}, *turns(Q, A)]


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        (PairSchema, {"prompt": Q, "response_0": B, "response_1": A, "better_response_id": 1}),
        (PairSchema, {"prompt": Q, "response_a": B, "response_b": A, "winner": "model_b"}),
        (Schema, {"contents": [{"role": "user", "parts": [{"text": Q}]}]}),
    ],
)
def test_nothing_is_offered_where_no_rename_can_be_right(kind, record):
    assert kind().suggestion(record) == ""


def test_a_row_with_an_empty_cell_is_no_unknown_layout(tmp_path):
    (path := tmp_path / "data.csv").write_text("query,response,topic\nWhy?,Heat.,clay\n,Cold.,clay\n")
    with pytest.raises(DataError, match=r'line 3: it has no value for "query"\. Fix or remove the row'):
        load_corpus(path)
