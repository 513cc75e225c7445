import random
import re

import numpy as np
import pytest

from seqshard.data.chat import ChatEncoder
from seqshard.data.document import Document
from seqshard.data.errors import DataError
from seqshard.data.loading import load_corpus
from seqshard.data.packing import collate_rows, pack
from tests.support.chats import byte_tokenizer, chat

GOOD = chat("Où?", "Ici,\u2028là.")
ENCODER = ChatEncoder(byte_tokenizer())


@pytest.fixture
def load(tmp_path):
    def load(content, max_length=100, **options):
        path = tmp_path / "train.jsonl"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_corpus(path, ENCODER, max_length, **options)

    return load


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n \n"])
def test_encodings_and_line_ends_change_nothing(load, encoding, newline):
    documents = load(f"{GOOD}{newline}{GOOD}".encode(encoding)).documents
    assert [one.ids.tolist() for one in documents] == [load(GOOD).documents[0].ids.tolist()] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (GOOD[:-1].encode(), "not one JSON object"),
        (chat("Où?", "Ici").encode("latin-1"), "not valid UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"text": "a"}', '"messages" is a list'),
        (chat("a").encode(), "no assistant turn"),
        (GOOD.replace("user", "human").encode(), 'message 1 needs a "role"'),
        (chat("a", 5).encode(), 'message 2 needs a "content"'),
        (chat([{"type": "image"}], "a").encode(), "this model is trained on text only"),
        (GOOD.replace('"assistant"', '"assistant", "weight": 0').encode(), '"weight"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_or_skipped_and_counted(load, line, message):
    content = f"{GOOD}\n\n".encode() + line
    with pytest.raises(DataError, match=rf"train\.jsonl, line 3: .*{re.escape(message)}.*skip_invalid"):
        load(content)
    assert load(content, skip_invalid=True).summary().endswith("1 skipped as invalid")


def test_a_damaged_line_loads_or_gives_a_one_line_error(load):
    rng, errors = random.Random(0), 0
    for _ in range(300):
        at = rng.randrange(len(GOOD))
        try:
            load(GOOD[:at] + rng.choice(["", "null", "\\ud800", *'[]{}",:\\1']) + GOOD[at + rng.randint(0, 8) :])
        except DataError as error:
            assert ", line 1: " in str(error) and len(str(error).splitlines()) == 1
            errors += 1
    assert errors > 100


def test_a_sample_over_the_limit_is_refused_truncated_or_dropped(load):
    content = "\n".join([GOOD, chat("a", "b" * 200), chat("a" * 200, "b")])
    with pytest.raises(DataError, match=r"line 2: it has 223 tokens, and data\.max_length is 100"):
        load(content)
    truncated, dropped = load(content, overlong="truncate"), load(content, overlong="drop")
    assert (len(truncated.documents[1]), truncated.truncated, truncated.dropped) == (100, 1, 1)
    assert (len(dropped.documents), dropped.dropped) == (1, 2)


def test_an_empty_or_missing_file_is_reported(load, tmp_path):
    with pytest.raises(DataError, match="0 documents"):
        load("\n")
    with pytest.raises(DataError, match=r"absent\.jsonl: No such file"):
        load_corpus(tmp_path / "absent.jsonl", ENCODER, 100)


def test_packing_keeps_every_document_whole_and_wastes_no_row():
    rng = random.Random(0)
    for _ in range(100):
        limit = rng.randint(1, 40)
        lengths = [rng.randint(1, limit) for _ in range(rng.randint(1, 30))]
        documents = [Document(np.full(length, index), np.ones(length, bool)) for index, length in enumerate(lengths)]
        rows = pack(documents, limit)
        assert sorted(one.ids[0] for row in rows for one in row) == list(range(len(documents)))
        sizes = sorted(sum(map(len, row)) for row in rows)
        assert sizes[-1] <= limit
        assert len(rows) == 1 or sizes[0] + sizes[1] > limit


def test_a_batch_marks_its_documents_and_masks_its_labels():
    first = Document(np.array([5, 6, 7]), np.array([False, False, True]))
    second = Document(np.array([8, 9]), np.array([False, True]))
    assert {name: values.tolist() for name, values in collate_rows([[first], [second]]).items()} == {
        "input_ids": [[5, 6, 7, 8, 9]],
        "labels": [[-100, -100, 7, -100, 9]],
        "position_ids": [[0, 1, 2, 0, 1]],
    }
