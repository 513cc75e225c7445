"""Read Parquet and Arrow rows as the JSON that they were made from."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from seqshard.data.files.json_files import as_object, parse_json
from seqshard.data.files.records import Record, check_distinct_columns, or_error
from seqshard.errors import DataError, reason

BATCH_ROWS = 64
Restore = Callable[[Any], Any]


def read_parquet(path: Path) -> Iterator[Record]:
    def batches() -> Iterator[pa.RecordBatch]:
        # Mapped, because a buffer would grow to whatever size a damaged page claims.
        with pq.ParquetFile(path, memory_map=True, pre_buffer=False, page_checksum_verification=True) as file:
            rows = 0
            for batch in file.iter_batches(BATCH_ROWS, use_threads=False):
                rows += len(batch)
                yield batch
            # Arrow passes over a page whose header it does not know.
            if rows != file.metadata.num_rows:
                raise ValueError(f"{rows:,} of its {file.metadata.num_rows:,} rows can be read")

    return _read(path, batches())


def read_arrow(path: Path) -> Iterator[Record]:
    def batches() -> Iterator[pa.RecordBatch]:
        with pa.memory_map(str(path)) as file:
            is_stream = file.read_at(6, 0) != b"ARROW1"
            table = (pa.ipc.open_stream if is_stream else pa.ipc.open_file)(file).read_all()
            table.validate(full=True)
            yield from table.to_batches(BATCH_ROWS)

    return _read(path, batches())


def _read(path: Path, batches: Iterable[pa.RecordBatch]) -> Iterator[Record]:
    try:
        yield from batch_records(batches, str(path), path.parent)
    except DataError:
        raise
    except (pa.ArrowException, OSError, OverflowError, ValueError) as error:
        raise DataError(f"{path} is damaged or cut short ({reason(error)}). Export or download it again.") from None


def batch_records(batches: Iterable[pa.RecordBatch | pa.Table], name: str, folder: Path) -> Iterator[Record]:
    number = 0
    for batch in batches:
        check_distinct_columns(batch.schema.names, name)
        restore, keep_nulls = (_restorer(pa.struct(list(batch.schema)), nulls) for nulls in (False, True))
        assert restore is not None and keep_nulls is not None
        for row in batch.to_pylist():
            number += 1
            yield Record(or_error(restore, row), f"{name}, row {number}", "row", folder, partial(keep_nulls, row))


def _restorer(kind: pa.DataType, keeps_nulls: bool) -> Restore | None:
    """What undoes Arrow's changes to a value of this type, if it makes any.

    A struct has the keys of all rows, with null for those that this row lacked. A chat template would print them,
    but a reward function may look one up.
    """
    if isinstance(kind, pa.JsonType):
        return lambda text: parse_json(text, "a JSON cell is damaged")
    if pa.types.is_struct(kind):
        inner = {field.name: _restorer(field.type, keeps_nulls) for field in kind}
        return lambda row: {key: _apply(inner[key], one) for key, one in row.items() if keeps_nulls or one is not None}
    if pa.types.is_map(kind):
        values = _restorer(kind.item_type, keeps_nulls)
        return lambda pairs: as_object([(str(key), _apply(values, value)) for key, value in pairs])
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if is_list and (each := _restorer(kind.value_type, keeps_nulls)):
        return lambda items: [_apply(each, item) for item in items]
    return None


def _apply(restore: Restore | None, value: Any) -> Any:
    return value if restore is None or value is None else restore(value)
