"""Streams the requests of a trace, and skips the records that cannot be read."""

from collections.abc import Callable, Iterator
from pathlib import Path

from prefixwall.errors import PrefixWallError
from prefixwall.replay.requests import Request
from prefixwall.replay.traces.containers import DAMAGE, Part, parts_of
from prefixwall.replay.traces.json_records import is_json, json_records
from prefixwall.replay.traces.model import RecordError
from prefixwall.replay.traces.records import Pending, Reading
from prefixwall.replay.traces.table import csv_records
from prefixwall.suggestions.display.escaping import visible

__all__ = ["Reading", "read_trace"]

# Text is tokenised in batches, which the tokenizer spreads over all cores.
_BATCH_REQUESTS, _BATCH_CHARACTERS = 256, 2**20


def read_trace(
    path: Path,
    reading: Reading,
    on_progress: Callable[[int, int], object] = lambda done, total: None,
) -> Iterator[Request]:
    """In the file's order. `on_progress` gets the bytes done and their total, 0 for a pipe."""
    place = reading.odd.place
    try:
        for part in parts_of(path, place, on_progress):
            reading.files += 1
            yield from _tokenised(_requests(part, reading), reading)
        reading.odd.refuse_if_many(at_end=True)
        place.file, place.unit = str(path), ""
        reading.check_whole()
    except RecordError as error:
        raise PrefixWallError(f"{place}: {visible(str(error))}.") from None
    except (*DAMAGE, UnicodeDecodeError) as error:
        if isinstance(error, OSError) and error.strerror:
            raise PrefixWallError(f"{error.filename or path}: {error.strerror}.") from None
        # The libraries' messages may quote the file, and so prompts.
        raise PrefixWallError(f"{place.file}: damaged or cut short. Export it again.") from None


def _requests(part: Part, reading: Reading) -> Iterator[Request | Pending]:
    """A format's reader yields a `RecordError` if it can go on, and raises it if it cannot."""
    odd = reading.odd
    records: Iterator[object]
    if part.is_columnar:
        # Slow to import, and large.
        from prefixwall.replay.traces.columnar import columnar_records

        records, are_rows = columnar_records(part, odd.place), True
    elif is_json(part.head):
        records, are_rows = json_records(part, odd.place, reading.streamed_lists), False
    else:
        records, are_rows = csv_records(part.lines(odd.place), reading.is_header), True
    for record in records:
        try:
            if isinstance(record, RecordError):
                raise record
            requests = reading.requests_of(record, are_rows)
        except RecordError as error:
            odd.skip(error)
        except RecursionError:
            odd.skip(RecordError("nested too deeply"))
        else:
            odd.requests_read += len(requests)
            yield from requests
        odd.refuse_if_many(at_end=False)


def _tokenised(requests: Iterator[Request | Pending], reading: Reading) -> Iterator[Request]:
    waiting: list[Request | Pending] = []
    characters = 0
    for request in requests:
        if not waiting and isinstance(request, Request):
            yield request
            continue
        waiting.append(request)
        characters += len(request.draft.source) if isinstance(request, Pending) else 0
        if len(waiting) >= _BATCH_REQUESTS or characters >= _BATCH_CHARACTERS:
            yield from reading.finish(waiting)
            waiting, characters = [], 0
    yield from reading.finish(waiting)
