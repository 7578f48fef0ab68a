"""Streams the rows of a Parquet or Arrow file."""

from collections.abc import Iterator
from datetime import date
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefixwall.replay.traces.containers import ARROW, PARQUET, Part
from prefixwall.replay.traces.model import Place, Record, RecordError

_BATCH_ROWS = 256
_BUFFER_BYTES = 2**20


def columnar_records(part: Part, place: Place) -> Iterator[Record]:
    try:
        for whole in _batches(part):
            place.unit, names = "row", whole.schema.names
            for start in range(0, whole.num_rows, _BATCH_ROWS):
                for row in zip(*map(_values, whole.slice(start, _BATCH_ROWS).columns), strict=True):
                    place.number += 1
                    yield dict(zip(names, row, strict=True))
    except (pa.ArrowException, OverflowError):
        # Arrow's messages may quote a value.
        raise RecordError("damaged or cut short. Export it again") from None


def _batches(part: Part) -> Iterator[Any]:
    if part.head.startswith(PARQUET):
        file = pq.ParquetFile(part.stream, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        yield from file.iter_batches(_BATCH_ROWS, use_threads=False)
    elif part.head.startswith(ARROW):
        file = pa.ipc.open_file(part.stream)
        yield from map(file.get_batch, range(file.num_record_batches))
    else:
        yield from pa.ipc.open_stream(part.stream)


def _values(column: Any) -> list[Any]:
    kind = column.type
    if pa.types.is_timestamp(kind):
        # Python's dates have no nanoseconds. Without its zone, the time is in UTC.
        column = column.cast(pa.timestamp("us"), safe=False)
    values: list[Any] = column.to_pylist()
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    if is_list and pa.types.is_integer(kind.value_type):
        return values
    return list(map(_as_json, values))


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        # A struct has the fields of every row, and null where this row had none.
        return {key: _as_json(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list):
        is_map = bool(value) and isinstance(value[0], tuple)
        return _as_json({str(k): v for k, v in value}) if is_map else list(map(_as_json, value))
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return value if value is None or isinstance(value, str | int | float | date) else str(value)
