import random
import re

import pytest

from seqshard.data.encoder import Encoder
from seqshard.data.files.records import Record
from seqshard.data.prepare import Rules, Tally, read_documents
from seqshard.errors import DataError
from tests.support.chats import ENCODER, byte_tokenizer, chat, load_corpus, turns

GOOD = chat("Où?", "Ici,\u2028là.")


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
        (b'{"question": "a"}', 'it has "question", but a sample needs messages'),
        (b'{"messages": 5}', '"messages" is not a list'),
        (b"[1]", "expected an object"),
        (b"```", "a Markdown code fence"),
        (GOOD[:-1].encode() + b",}", "a comma after the last item"),
        (GOOD.replace("Ici", "\\ud83d").encode(), "not valid UTF-8"),
        (chat("a").encode(), "no assistant turn"),
        (GOOD.replace("user", "narrator").encode(), 'message 1 needs a "role"'),
        (chat("a", 5).encode(), 'message 2 needs a "content"'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_or_skipped_and_counted(load, line, message):
    content = f"{GOOD}\n\n".encode() + line
    with pytest.raises(DataError, match=rf"train\.jsonl, line 3: .*{re.escape(message)}.*skip_invalid"):
        load(content)
    assert load(content, skip_invalid=True).tally.summary().endswith("1 skipped as invalid")


def test_a_damaged_line_loads_or_gives_a_one_line_error(load):
    rng, errors = random.Random(0), 0
    for _ in range(300):
        at = rng.randrange(len(GOOD))
        try:
            load(GOOD[:at] + rng.choice(["", "null", "\\ud800", *'[]{}",:\\1']) + GOOD[at + rng.randint(0, 8) :])
        except DataError as error:
            assert ", line 1" in str(error) and len(str(error).splitlines()) == 1
            errors += 1
    assert errors > 100


def test_a_sample_over_the_limit_is_refused_truncated_or_dropped(load):
    content = "\n".join([GOOD, chat("a", "b" * 200), chat("a" * 200, "b")])
    with pytest.raises(DataError, match=r"line 2: it has 223 tokens, and data\.max_length is 100"):
        load(content)
    truncated, dropped = load(content, overlong="truncate"), load(content, overlong="drop")
    assert (len(truncated.documents[1]), truncated.tally.truncated, truncated.tally.dropped) == (100, 1, 1)
    assert (len(dropped.documents), dropped.tally.dropped) == (1, 2)


def test_an_empty_or_missing_file_is_reported(load, tmp_path):
    with pytest.raises(DataError, match="0 documents"):
        load("\n")
    with pytest.raises(DataError, match=r"absent\.jsonl: No such file"):
        load_corpus(tmp_path / "absent.jsonl", ENCODER, 100)


@pytest.mark.parametrize(
    "record",
    [
        {"messages": turns([{"type": "image", "image": "a.png"}], "a")},
        {"messages": turns([{"type": "audio", "audio": "a.wav"}], "a")},
        {"instruction": "<image><image>", "output": "a", "image": ["a.png", "b.png"]},
        {"instruction": "<image>", "output": "a", "image": "data:image/png;base64,AAAA"},
        {"instruction": "<video>", "output": "a", "videos": ["a.mp4"]},
        {"instruction": "<audio>", "output": "a", "audios": ["a.wav"]},
    ],
)
def test_a_model_that_trains_on_text_only_says_so_when_it_meets_a_medium(record):
    def read(skips, **options):
        rules, encoder = Rules(99, skip_invalid=skips), Encoder(byte_tokenizer())
        return list(read_documents([Record(record, "line 12")], encoder, rules, Tally(), **options))

    with pytest.raises(DataError, match=r"line 12: .* on text only\. .*docs/models\.md") as caught:
        read(False)
    assert "skip_invalid" not in str(caught.value) and read(True) == []
    with pytest.raises(DataError, match=r"line 12: [^,]*\. Start anew\.$"):
        read(True, media_remedy="Start anew.")
