"""What belongs to a chat is not dropped, or taken for prose, because a sample passes for plain text."""

import json

import pytest

from seqshard.data.files.records import Record
from seqshard.data.formats.pairs import PairSchema
from seqshard.data.formats.prompts import PromptSchema
from seqshard.data.formats.sft import Schema, Text
from seqshard.errors import SampleError
from tests.support.chats import turns

TOOLS = [{"name": "look"}]
each_kind = pytest.mark.parametrize(
    ("schema", "rest"),
    [(Schema(), {"completion": "b"}), (PairSchema(), {"chosen": "b", "rejected": "c"}), (PromptSchema(), {})],
    ids=["samples", "pairs", "prompts"],
)


@each_kind
def test_tools_beside_plain_text_are_refused(schema, rest):
    def read(tools):
        return schema.example(Record({"prompt": "a", "tools": tools, **rest}, "line"), vision=False).samples[0]

    for tools in (TOOLS, json.dumps(TOOLS)):
        with pytest.raises(SampleError, match=r"its tools, .* have no place"):
            read(tools)
    assert all(isinstance(read(other), Text) for other in ([], "[]", "", "a hammer", ["a hammer"]))


@each_kind
def test_a_cell_of_messages_with_one_damaged_is_refused(schema, rest):
    with pytest.raises(SampleError, match="message 2 needs"):
        schema.example(Record({"prompt": json.dumps([*turns("a"), ["b"]]), **rest}, "line"), vision=False)
