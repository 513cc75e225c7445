"""A file's name gives its kind and compression, and the way that it was saved changes nothing."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from seqshard.data import prepare
from seqshard.data.files import json_files, records, text_files
from seqshard.data.files.hub import Choice
from seqshard.data.files.locations import locate
from seqshard.data.formats.sft import Schema
from seqshard.errors import DataError
from tests.support.chats import chat, load_corpus, turns

ROWS = [
    {"instruction": 'Où, "ça"; là?', "output": "NA"},
    {"instruction": "Two\nlines", "output": "007"},
    {"instruction": "Go on:", "output": "  indented\t1e-5"},
]


def table(rows=ROWS, **dialect):
    writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


TEXTS = {
    "lines": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS),
    "array": json.dumps(ROWS),
    "indented array": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "indented objects": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped": json.dumps({"version": 1, "data": ROWS}),
    "commas": table(),
    "semicolons": table(delimiter=";"),
    "tabs": table(delimiter="\t"),
    "a title": "Export of May, draft\nsep=;\n\n" + table(delimiter=";", quoting=csv.QUOTE_ALL) + ";\n \n",
    "spaced": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined tables": table(ROWS[:1]) + table(ROWS[1:]),
}
SAVINGS = [
    ("", lambda text: text.encode()),
    ("", lambda text: ("\n" + text + "\n\n").replace("\n", "\r\n").encode("utf-8-sig")),
    ("", lambda text: text.replace("\n", "\r").encode("utf-16")),
    ("", lambda text: text.encode("utf-16-le")),
    ("", lambda text: text.encode("utf-32")),
    (".gz", lambda text: gzip.compress(text.encode("utf-16"))),
    (".bz2", lambda text: bz2.compress(text.encode())),
    (".BZ2", lambda text: bz2.compress(text.encode(), 1)),
    (".xz", lambda text: lzma.compress(text.encode())),
    (".zst", lambda text: pa.compress(text.encode(), "zstd", asbytes=True)),
]


@pytest.fixture
def save(tmp_path):
    def save(content, name="data.json"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save


def read(path, format="auto"):
    return [record.fields for record in locate(path, Schema(format), Choice()).records(None)]


@pytest.mark.parametrize("layout", TEXTS)
def test_every_layout_and_way_of_saving_gives_the_same_rows(save, layout):
    is_json = TEXTS[layout][0] in "[{"
    for name in ("data.json", "data[1].v2.JSONL", "a::b.ndjson") if is_json else ("data.CSV", "data.tsv"):
        for suffix, saved in SAVINGS:
            assert read(save(saved(TEXTS[layout]), name + suffix)) == ROWS


@pytest.mark.parametrize(
    "text",
    [
        "Text\nIt rained.\nWe left.",
        "apples,pears\nplums,figs\nlimes,dates",
        "Text, images and video\nWe sent them, at last",
        "Text,\nit rained",
        "| Text | Meaning |\n| a | b |",
        '["Rain", she said]',
        "[1, 2] are the sources.",
        'An example:\n{"text": "a"}\n{"text": "b"}',
        "PAR1 is a receptor.",
    ],
)
def test_a_text_file_is_one_text_whatever_its_lines_look_like(save, text):
    assert read(save(text, "a.txt")) == read(save(gzip.compress(text.encode()), "a.md.gz")) == [{"text": text}]


def test_the_token_cache_tells_apart_files_that_differ_only_in_their_names_separator(save):
    places = [locate(save("text\nDear Sir,\n", name), Schema(), Choice()) for name in ("a.csv", "b.csv", "a.tsv")]
    first, second, third = (place.identity(full=True) for place in places)
    assert first == second != third


def test_a_code_fence_around_a_table_of_one_column_is_no_sample(save):
    with pytest.raises(DataError, match="line 4: this is a Markdown code fence"):
        load_corpus(save("```csv\ntext\nRain\n```\n", "a.csv"))
    assert read(save("text\nRain\n```\n", "a.csv")) == [{"text": "Rain"}, {"text": "```"}]


def test_a_tsv_file_of_one_column_keeps_its_commas(save):
    assert read(save("text\nYes, it rained\nDear Sir,\n", "a.tsv")) == [
        {"text": "Yes, it rained"},
        {"text": "Dear Sir,"},
    ]


@pytest.mark.parametrize(
    ("name", "content", "message", "better_name"),
    [
        ("a.txt", TEXTS["lines"], "holds JSON data, which its name does not say. End the name in .jsonl", "a.jsonl"),
        ("a.csv", TEXTS["indented array"], "End the name in .jsonl", "a.jsonl"),
        ("a", TEXTS["array"], "End the name in .jsonl", "a.jsonl"),
        ("a.txt", TEXTS["tabs"], "holds CSV data, which its name does not say. End the name in .csv", "a.csv"),
        ("a.json", TEXTS["commas"], "End the name in .csv", "a.csv"),
        ("a.dat", TEXTS["a title"], "its name does not say what it holds. End it in .jsonl, .json, .csv", "a.csv"),
        ("a.jsonl", gzip.compress(TEXTS["lines"].encode()), "holds gzip data", "a.jsonl.gz"),
        ("a.gz", gzip.compress(TEXTS["lines"].encode()), "holds JSON data", "a.jsonl.gz"),
        ("a.txt", bz2.compress(TEXTS["lines"].encode()), "End the name in .bz2", "a.jsonl.bz2"),
        ("a.csv.gz", lzma.compress(TEXTS["commas"].encode()), "End the name in .xz", "a.csv.xz"),
        ("a.json", pa.compress(TEXTS["array"].encode(), "zstd", asbytes=True), "End the name in .zst", "a.json.zst"),
        ("a.jsonl.gz", TEXTS["lines"], "is not compressed with gzip. Remove .gz from its name", "a.jsonl"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_misnamed_file_is_refused_and_can_be_renamed(save, name, content, message, better_name):
    with pytest.raises(DataError, match=re.escape(message)):
        read(save(content, name))
    assert read(save(content, better_name)) == ROWS


@pytest.mark.parametrize(("name", "text"), [("a.py", "print(1)"), ("notes", "Rain."), ("a.txt", '{"text": "a"}')])
def test_any_text_can_be_read_as_one_sample_on_request(save, name, text):
    with pytest.raises(DataError, match=r"set data\.format: files"):
        read(path := save(text, name))
    assert read(path, "files") == [{"text": text}]


@pytest.mark.parametrize(
    ("files", "fingerprint"),
    [
        (
            {"a.jsonl": '{"text": "a"}\n', "b.json": '{"text": "b"}\n', "c.csv": "text\nc\n"},
            "26e9a6d7d3843219d08a294b76f669d9",
        ),
        (
            {"a.json": '[{"text": "a"}]', "b.jsonl": '[{"text": "b"}]', "c.json": '{\n"text": "c"\n}'},
            "77ab36f2d2f25c12e767be62388decd7",
        ),
        ({"a.txt": "Rain.", "empty.txt": ""}, "5844c2d2555a443f892eaa647090dcb1"),
    ],
)
def test_a_streams_files_keep_the_fingerprint_that_checkpoints_hold(save, tmp_path, files, fingerprint):
    for name, text in files.items():
        save(text, name)
    assert locate(tmp_path, Schema(), Choice()).identity(full=False) == fingerprint


def test_a_row_that_repeats_a_header_of_one_column_is_passed_over(save):
    assert read(save("text\nOne\ntext\nTwo\nText\n", "a.csv")) == [{"text": one} for one in ("One", "Two", "Text")]


def test_parquet_and_arrow_are_read_and_damage_is_named(save):
    rows = pa.Table.from_pylist(ROWS)
    pq.write_table(rows, path := save("", "a.parquet"), compression="gzip")
    with pa.ipc.new_file(other := save("", "b.arrow"), rows.schema) as writer:
        writer.write_table(rows)
    content = path.read_bytes()
    assert read(path) == read(other) == read(save(content, "a.parquet.gzip")) == ROWS
    for name, changed, message in [
        ("a.parquet", content[:-9], r"a\.parquet is damaged or cut short"),
        ("a.parquet", b"", r"a\.parquet is damaged or cut short"),
        ("a.parquet.gz", gzip.compress(content), "Unpack it"),
        ("a.csv", content, r"holds Parquet data.* End the name in \.parquet"),
        ("a.parquet", other.read_bytes(), r"holds Arrow data.* End the name in \.arrow"),
    ]:
        with pytest.raises(DataError, match=message):
            read(save(changed, name))


def parquet(table, **options):
    pq.write_table(table, file := io.BytesIO(), compression="none", use_dictionary=False, **options)
    return file.getvalue()


def test_a_parquet_page_that_fails_its_checksum_is_refused(save):
    content = parquet(pa.Table.from_pylist(ROWS), write_page_checksum=True)
    with pytest.raises(DataError, match=r"is damaged .*checksum"):
        read(save(content.replace(b"indented", b"invented"), "a.parquet"))


def test_parquet_rows_are_not_lost_with_a_page_of_an_unknown_kind(save):
    content = bytearray(parquet(pa.table({"text": ["a", "b", "c"]}), row_group_size=2))
    content[5] = 2  # the first page's kind: an index, in place of data
    with pytest.raises(DataError, match="of its 3 rows can be read"):
        read(save(bytes(content), "a.parquet"))


def test_a_parquet_page_that_claims_a_huge_size_gets_no_such_buffer(save):
    content = parquet(pa.table({"text": ["a" * 100]}))
    # The page's second size takes two bytes after its tag. These five say 1 GiB.
    assert content[9] == 0x15
    with pytest.raises(DataError, match="is damaged"):
        read(save(content[:10] + b"\x80\x80\x80\x80\x08" + content[12:], "a.parquet"))
    assert pa.default_memory_pool().max_memory() < 2**30


def test_a_table_may_not_repeat_a_column_or_a_key_of_a_map(save):
    def with_map(pairs):
        column = pa.array([pairs], pa.map_(pa.int8(), pa.string()))
        return save(parquet(pa.table({"text": ["a"], "map": column})), "a.parquet")

    with pytest.raises(DataError, match=r"a\.parquet: two columns are called 'text'\. Rename one"):
        read(save(parquet(pa.table([["a"], ["b"]], ["text", "text"])), "a.parquet"))
    assert read(with_map([(1, "b")])) == [{"text": "a", "map": {"1": "b"}}]
    with pytest.raises(DataError, match='row 1: it has the key "1" twice'):
        load_corpus(with_map([(1, "b"), (1, "c")]))


def test_a_sample_with_a_repeated_key_can_be_skipped_within_an_array(save):
    corpus = load_corpus(save('[{"a": [{"b": 1, "b": 2}], "text": "a"}, {"text": "c"}]'), skip_invalid=True)
    assert (corpus.tally.skipped, corpus.tally.documents) == (1, 1)


def test_a_files_name_sends_no_control_character_to_the_terminal(save):
    with pytest.raises(DataError, match=r"a\\x1b\[2J\\n is a PDF"):
        read(save("%PDF", "a\x1b[2J\n"))


def test_random_cells_survive_csv_and_json_at_any_chunk_edge(save, monkeypatch):
    rng, pieces = random.Random(0), [*',;\t"\\\n {}[]#é🙂\u2028\0', "NA", "1e5", "null"]
    for _ in range(60):
        cells = ("".join(rng.choices(pieces, k=rng.randint(0, 12))) + "x" for _ in range(99))
        rows = [{"prompt": next(cells), "completion": next(cells)} for _ in range(rng.randint(1, 9))]
        assert read(save(table(rows, delimiter=rng.choice(",;\t")), "a.csv")) == rows
        monkeypatch.setattr(json_files, "_CHUNK", rng.randint(1, 40))
        rows = [{**row, "score": rng.choice([-1.5e-7, True, None])} for row in rows]
        assert read(save(json.dumps(rows, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5))) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            'Title\ninstruction,output\n"a\nb",c\nd,e,f\n' + "g,h\n" * 5,
            "line 5: it has 3 cell(s) and the header 2",
        ),
        ("a.csv", 'instruction,output\na,b\n"c,d\ne,f\n', "line 3: this row is not valid CSV"),
        ("a.csv", "instruction,output\na,\n", 'line 2: it has "instruction", but its "output" is missing or empty'),
        ("a.csv", "instruction;output\na;b\né;c\n".encode("cp1252"), "line 3: this is not valid UTF-8"),
        ("a.csv", "text,text\na,b\n", "two columns are called 'text'"),
        ("a.csv", b"instruction,i\x83put,output\na,b,c\n", "line 1: this is not valid UTF-8"),
        (
            "a.json",
            chat("a", "b", "c", "d").replace("}, {", ", ", 1),
            'line 1: it has the key "role" twice in one object',
        ),
        ("a.json", '[\n{"text": "a"},\n{"text": "b", "text": "c"}]', 'line 3 (sample 2): it has the key "text" twice'),
        ("a.csv", "question,answer\nWhy?,Because.\n", 'It starts with "question,answer". Add a header, give its names'),
        ("a.csv", "Why not?,Because I say so.\n", "none of its first 20 lines is a header"),
        ("a.json", '[\n{"text": "a"},\n{"other": 1}\n]', 'line 3 (sample 2): it has "other"'),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: this is not valid JSON (a comma is missing)"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "the file ends inside the array"),
        ("a.json", '```json\n[{"text": "a"}]\n```', "line 1: this is not valid JSON (it has a Markdown code fence)"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), 'line 1: it has "train", "test", but a sample needs'),
        ("a.json", "My chats\n" + chat("a", "b"), "line 1: this is not one JSON object"),
        ("a.json", "{'text': 'a'}", "line 1: this is not one JSON object (Expecting property name enclosed in double"),
        ("a.txt", b"Fine\ncaf\xe9", "line 2: this is not valid UTF-8"),
        ("a.jsonl.gz", gzip.compress(TEXTS["lines"].encode())[:-12], "ended before the end-of-stream"),
        ("a.xlsx", b"PK\x03\x04", "Excel workbook"),
        ("a.jsonl.gz", "version https://git-lfs.github.com/spec/v1\n", "Run git lfs pull"),
        ("a.txt", b"\x7fELF" + bytes(60), "is not text"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_fault_is_named_with_its_line(save, name, content, message):
    with pytest.raises(DataError, match=re.escape(message)):
        load_corpus(save(content, name))


@pytest.mark.parametrize(
    ("name", "form"), [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text\n%s")]
)
def test_a_long_line_is_read_up_to_the_limit(save, monkeypatch, name, form):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 2**19)
    assert read(save(form % ("a" * 500_000), name)) == [{"text": "a" * 500_000}]
    with pytest.raises(DataError, match=r"line \d: it is longer than the limit of 524,288 characters"):
        read(save(form % ("a" * 2**20), name))


@pytest.mark.parametrize("form", ["{}", "[{}]"])
def test_nesting_is_limited(save, form):
    def nested(levels):
        return save(form.format('{"text": "a", "schema": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}"))

    assert load_corpus(nested(100)).documents
    for levels in (101, 100_000):
        with pytest.raises(DataError, match=r"line 1.*nested too deeply \(the limit is 100 levels\)"):
            load_corpus(nested(levels))


def test_a_folder_of_texts_gives_a_sample_for_each_file(save):
    texts = ["[Chapter 1]\nWe sent images, text, and video.\nText\nIt rained", "Dear Sir,\nit rained,\nso,", "{braces}"]
    for name, text in zip(["a.txt", "b/c.md", "d.rst"], texts, strict=True):
        save((text + "\n\n").replace("\n", "\r\n").encode("utf-16"), name)
    for name in ("README.md", ".hidden", "cover.png"):
        save("not data", name)
    folder = save("", "empty.txt").parent
    assert read(folder) == [{"text": text} for text in texts]
    save('{"name": "package"}', "e.json")
    with pytest.raises(DataError, match=r"holds both plain text .* data\.format: files"):
        read(folder)
    assert read(folder, "files")[-1] == {"text": '{"name": "package"}'}


def test_a_folder_or_pattern_of_shards_is_read_in_the_order_of_their_names(save):
    save(table(ROWS[2:]), "shards/2.csv")
    folder = save(gzip.compress(json.dumps(ROWS[:2]).encode()), "shards/1.json.gz").parent
    assert read(folder) == read(folder / "*") == ROWS
    assert read(folder / "*.csv") == ROWS[2:]


@pytest.mark.parametrize("names", [("train.txt", "test.txt"), ("data.jsonl", "test.jsonl")])
def test_a_folder_with_held_out_files_is_refused(tmp_path, names):
    for name in names:
        (tmp_path / name).write_text(chat("q", "a") if name.endswith("jsonl") else "Some prose.")
    with pytest.raises(DataError, match=f"both training data and {names[1]}"):
        read(tmp_path)


def test_prose_whose_title_is_a_key_or_names_a_test_stays_prose(tmp_path):
    for name in ("a.txt", "the test.txt"):
        (tmp_path / name).write_text("Text\n\nOne line.\nAnother.")
    assert read(tmp_path) == [{"text": "Text\n\nOne line.\nAnother."}] * 2


CHATS = [
    turns("Is the glaze dry?", "Not yet."),
    [{"From": "human", "value": "And now?"}, {"from": "gpt", "value": "Yes."}],
]


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_bare_list_of_messages_is_one_record_in_every_layout(save, name, count):
    for chats in (CHATS[:count], [turns("long " * 20_000, "Yes."), *CHATS][:count]):
        for indent in (None, 2):
            assert read(save("\n".join(json.dumps(one, indent=indent) for one in chats), name)) == chats
            assert read(save(json.dumps(chats, indent=indent), name)) == chats
            assert read(save(json.dumps({"version": 1, "data": chats}, indent=indent), name)) == chats


def test_samples_that_have_a_role_stay_samples(save):
    rows = [{"role": "user", **ROWS[0]}, {"from": "the web", "text": "Snow."}, {"role": "potter", "question": "Why?"}]
    assert read(save(json.dumps(rows))) == read(save("\n".join(json.dumps([row]) for row in rows))) == rows
    spoken = {"speaker": "A", "text": "Hi there", "words": [{"text": "Hi"}, {"text": "there"}]}
    assert read(save(json.dumps(spoken))) == [spoken]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_list_of_turns_is_no_list_of_texts_unless_the_format_says_so(save, is_wrapped, indent):
    spoken = [{"speaker": "A", "text": "Hi"}, {"speaker": "B", "text": "Yo"}]
    record = {"dialog": spoken} if is_wrapped else spoken
    assert read(save((json.dumps(record, indent=indent) + "\n") * 2)) == [record] * 2
    path = save(json.dumps(record, indent=indent))
    with pytest.raises(DataError, match=r"speaker:role,text:content,a:user,b:assistant.*set data\.format: text"):
        load_corpus(path)
    assert [one.fields for one in locate(path, Schema("text"), Choice()).records(None)] == spoken


def test_a_damaged_bare_list_is_one_bad_record(save):
    line, indented = json.dumps(CHATS[0]), json.dumps(CHATS[0], indent=1)
    twice = indented.replace('"content": "Not', '"role": "Not')
    for text, fault in [
        (f"{line}\n{line[:-9]}\n{line}", "not one JSON"),
        (indented + twice + indented, '"role" twice'),
    ]:
        first, bad, last = read(save(text))
        assert first == last == CHATS[0]
        assert fault in str(bad)


def test_a_bare_list_is_held_only_up_to_the_limit(save, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 1000)
    with pytest.raises(DataError, match="line 1: it is longer than the limit of 1,000 characters"):
        read(save(json.dumps(CHATS[0] * 20, indent=1)))


def test_a_folder_of_trajectories_gives_a_record_for_each_file(save):
    steps = [{"action": "ls", "observation": "mugs", "response": "ls", "messages": CHATS[0]}] * 500
    runs = [{"trajectory": steps, "history": CHATS[0], "info": {}}, {"history": CHATS[0]}]
    folder = save(json.dumps(runs[0], indent=2), "runs/kiln-dev__kiln-1.traj").parent
    save(json.dumps(runs[1]), "runs/shelf__shelf-2.traj")
    assert read(folder) == runs
    save(json.dumps(runs[1]), "runs/test/shelf__shelf-3.traj")
    with pytest.raises(DataError, match="both training data and test"):
        read(folder)


@pytest.mark.parametrize("part", [1, 3, 7])
def test_a_text_that_is_read_in_parts_loses_only_the_space_at_its_end(tmp_path, monkeypatch, part):
    monkeypatch.setattr(text_files, "_PART", part)
    (path := tmp_path / "a.txt").write_bytes(" é\r\n        🙂 x \r\n\n          ".encode())
    assert [record.fields for record in text_files.read_plain_text(path)] == [{"text": " é\n        🙂 x"}]
    path.write_bytes(b"one\ntwo\nthree \xe9\nfour")
    assert [record.origin for record in text_files.read_plain_text(path)] == [f"{path}, line 3"]


def test_a_decomposed_accent_is_noted_wherever_a_long_text_is_cut_to_check_it(tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "_BATCH_CHARACTERS", 4)
    for start in range(9):
        (path := tmp_path / "a.txt").write_text("x" * start + "e\u0301 and more", "utf-8")
        assert any("NFC" in note for note in load_corpus(path).tally.notes())
