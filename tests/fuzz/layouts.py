"""Records as the bytes of each kind of data file."""

import bz2
import csv
import gzip
import io
import json
import lzma
from datetime import date
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq

COMPRESSIONS = {
    "gz": lambda rng, data: gzip.compress(data, mtime=0),
    "bz2": lambda rng, data: bz2.compress(data, rng.randint(1, 9)),
    "xz": lambda rng, data: lzma.compress(data, preset=0),
    "zst": lambda rng, data: pa.compress(data, "zstd", asbytes=True),
}
# What a table can hold and JSON cannot.
_CELLS = [
    *(pa.scalar(value) for value in (b"\xff", date(2026, 1, 31), Decimal("1.5"), [b"a"], {"role": b"user"})),
    *(pa.scalar(2**62, kind) for kind in (pa.timestamp("ms"), pa.timestamp("ns"), pa.duration("s"))),
    pa.scalar(0, pa.timestamp("s", "Nowhere")),
    pa.scalar([(1, "a")], pa.map_(pa.int8(), pa.string())),
    pa.scalar([[(1, "a")]], pa.list_(pa.map_(pa.int8(), pa.string()))),
    pa.scalar([[("role", "user"), ("role", "a")]], pa.list_(pa.map_(pa.string(), pa.string()))),
    pa.scalar("a", pa.dictionary(pa.int8(), pa.string())),
    pa.scalar("a", pa.large_string()),
]


def _encoded(rng, text):
    return text.encode(rng.choice(["utf-8"] * 6 + ["utf-8-sig", "utf-16"]), "surrogatepass")


def _as_cells(records):
    names = list(dict.fromkeys(name for record in records for name in record))
    cells = [[record.get(name) for name in names] for record in records]
    return names, [[one if isinstance(one, str | None) else json.dumps(one) for one in row] for row in cells]


def json_lines(rng, records):
    return _encoded(rng, "".join(json.dumps(one, ensure_ascii=rng.random() < 0.5) + "\n" for one in records))


def json_array(rng, records):
    full = rng.choice([records, records, {"version": 1, "data": records}])
    return _encoded(rng, json.dumps(full, indent=rng.choice([None, 1])))


def csv_table(rng, records):
    names, rows = _as_cells(records)
    csv.writer(text := io.StringIO(), delimiter=rng.choice(",,;\t")).writerows([names, *rows])
    return _encoded(rng, text.getvalue())


def plain_text(rng, records):
    return _encoded(rng, "\n".join(f"A line, with {record}." for record in records))


def arrow_table(rng, records):
    """With structs where Arrow finds one type for all rows, and else with JSON text."""
    try:
        table = pa.Table.from_struct_array(pa.array(records))
        pq.write_table(table, io.BytesIO())
        return table
    except (pa.ArrowException, OverflowError, UnicodeError):
        names, rows = _as_cells(records)
        columns = [[cell and cell.encode(errors="surrogatepass") for cell in one] for one in zip(*rows, strict=True)]
        return pa.table([pa.array(one, pa.binary()).view(pa.string()) for one in columns], names)


def with_odd_column(rng, table, names):
    name, column = rng.choice([*table.column_names, rng.choice(names)]), pa.repeat(rng.choice(_CELLS), len(table))
    if name in table.column_names and rng.random() < 0.8:
        table = table.drop_columns(name)
    return table.append_column(name, column)


def parquet(rng, table, checksums=True):
    options = {"compression": rng.choice(["none", "snappy", "zstd"]), "row_group_size": rng.choice([2, 99])}
    pq.write_table(table, file := io.BytesIO(), write_page_checksum=checksums, **options)
    return file.getvalue()


def arrow(rng, table):
    with rng.choice([pa.ipc.new_file, pa.ipc.new_stream])(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return file.getvalue()


TEXT_LAYOUTS = {"jsonl": json_lines, "json": json_array, "csv": csv_table}
TABLE_LAYOUTS = {"parquet": parquet, "arrow": arrow}
