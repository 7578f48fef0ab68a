"""Opens a trace, tells its format, and streams its requests."""

import codecs
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from prefixwall.errors import PrefixWallError
from prefixwall.replay.requests import Request
from prefixwall.replay.traces.containers import (
    DAMAGE,
    HEAD_BYTES,
    Format,
    Part,
    parts_of,
    trace_files,
)
from prefixwall.replay.traces.json_records import document_path, document_records, line_records
from prefixwall.replay.traces.model import Place, RecordError
from prefixwall.replay.traces.records import Pending, Reading
from prefixwall.replay.traces.table import CsvTable
from prefixwall.suggestions.display.escaping import visible

__all__ = ["Reading", "read_trace"]

MAX_LINE_CHARACTERS = 16 * 2**20

# Text is tokenised in batches, which the tokenizer spreads over all cores.
_BATCH_REQUESTS, _BATCH_CHARACTERS = 256, 2**20
# Each chunk passes through Python code, and the default is only 8 KiB.
_CHUNK_BYTES = 2**17
_NOT_TEXT = (
    "not UTF-8 text, nor Parquet, Arrow, zip, tar, gzip, bzip2, xz, zstd or lz4. If it is text, "
    "save it as UTF-8"
)


def read_trace(
    path: Path,
    reading: Reading,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> Iterator[Request]:
    """In the file's order. `on_progress` gets the bytes done and their total, 0 for a pipe."""
    try:
        files = trace_files(path)
        done, total = 0, sum(file.stat().st_size for file in files)

        def on_read(count: int) -> None:
            nonlocal done
            done += count
            on_progress(min(done, total or done), total)

        for file in files:
            with file.open("rb") as stream:
                yield from _file_requests(stream, Place(visible(str(file))), reading, on_read)
        reading.check_whole()
    except OSError as error:
        raise PrefixWallError(f"{error.filename or path}: {error.strerror}.") from None
    except RecordError as error:
        raise PrefixWallError(f"{path}: {error}.") from None


def _file_requests(
    stream: IO[bytes], place: Place, reading: Reading, on_read: Callable[[int], object]
) -> Iterator[Request]:
    try:
        for part in parts_of(stream, place, on_read):
            reading.files += 1
            yield from _requests(*_records(part, place, reading), reading)
    except RecordError as error:
        raise PrefixWallError(f"{place}: {visible(str(error))}.") from None
    except RecursionError:
        raise PrefixWallError(f"{place}: nested too deeply. Remove this record.") from None
    except UnicodeDecodeError:
        raise PrefixWallError(f"{place.file}: {_NOT_TEXT}.") from None
    except DAMAGE as error:
        # gzip's message may quote the bytes that it did not expect.
        reason = str(error).partition(" (")[0].partition("\n")[0]
        raise PrefixWallError(f"{place.file}: damaged or cut short ({visible(reason)}).") from None


def _records(part: Part, place: Place, reading: Reading) -> tuple[Iterator[object], bool]:
    """The records, and whether they are rows of a table."""
    if part.format is not Format.TEXT:
        from prefixwall.replay.traces.columnar import columnar_records

        return columnar_records(part.stream, part.format, place), True
    if b"\0" in part.head[:16]:
        raise RecordError(_NOT_TEXT)
    head = part.head.removeprefix(codecs.BOM_UTF8).lstrip()
    if not head:
        return iter(()), False
    if not head.startswith((b"{", b"[")):
        fields = reading.tenant_field, reading.prompt_field
        lines = _lines(part.stream, place)
        return iter(CsvTable(lines, *fields, reading.needs_tenant, MAX_LINE_CHARACTERS)), True
    path = document_path(head, is_whole=len(part.head) < HEAD_BYTES)
    if path is None:
        return line_records(_lines(part.stream, place)), False
    if path.endswith(".item"):
        reading.streamed_lists.add(visible(path.removesuffix(".item")))
    return document_records(part.stream, path, place), False


def _lines(stream: IO[bytes], place: Place) -> Iterator[str]:
    """Every kind of line end becomes a line feed, since spreadsheets change those in cells too."""
    text = io.TextIOWrapper(stream, "utf-8")
    text._CHUNK_SIZE = _CHUNK_BYTES  # type: ignore[attr-defined]
    place.unit = "line"
    while line := text.readline(MAX_LINE_CHARACTERS + 1):
        place.number += 1
        if len(line) > MAX_LINE_CHARACTERS:
            raise RecordError(
                "longer than 16 Mi characters. Write one request on each line, or smaller batches"
            )
        yield line


def _requests(records: Iterator[object], are_rows: bool, reading: Reading) -> Iterator[Request]:
    waiting: list[Request | Pending] = []
    characters = 0
    for record in records:
        for request in reading.requests_of(record, are_rows):
            if not waiting and isinstance(request, Request):
                yield request
                continue
            waiting.append(request)
            characters += len(request.draft.source) if isinstance(request, Pending) else 0
            if len(waiting) >= _BATCH_REQUESTS or characters >= _BATCH_CHARACTERS:
                yield from reading.finish(waiting)
                waiting, characters = [], 0
    yield from reading.finish(waiting)
