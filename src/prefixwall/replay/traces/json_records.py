"""Streams the records of a JSON file: one on each line, an array, a wrapper or indented objects."""

import itertools
import json
import re
from collections.abc import Iterator

import ijson
import msgspec

from prefixwall.replay.traces.containers import NOT_UTF8, Part
from prefixwall.replay.traces.lists import streamable_list, streamed_items
from prefixwall.replay.traces.model import Place, RecordError
from prefixwall.suggestions.display.escaping import visible

# CloudWatch's exports and `kubectl logs --timestamps` start each line with its time.
_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT[\d:.]+Z) (?=\{)")
# One object ends a line and another starts the next, even if the first lines are something else.
_LINES = re.compile(rb'(\}[ \t]*[\r\n]\s*|^%b)\{ *"[^"]' % _STAMP.pattern.encode(), re.MULTILINE)
_decode = msgspec.json.Decoder().decode
_encode = msgspec.json.Encoder(decimal_format="number").encode


def is_json(head: bytes) -> bool:
    return head.lstrip()[:1] in (b"{", b"[", b"") or bool(_LINES.search(head))


def json_records(part: Part, place: Place, streamed_lists: set[str]) -> Iterator[object]:
    if not _LINES.search(part.head):
        if part.head.lstrip().startswith(b"["):
            return _items(ijson.items(part.stream, "item", multiple_values=True), place)
        if not part.is_small and (path := streamable_list(part.head)):
            streamed_lists.add(visible(path))
            return _items(streamed_items(part.stream, path), place)
        # Firehose puts nothing between one object and the next.
        if b"\n" in part.head.strip() or b'}{"' in part.head:
            return _items(ijson.items(part.stream, "", multiple_values=True), place)
    return (_parse(line) for line in part.lines(place) if not line.isspace())


def _items(items: Iterator[object], place: Place) -> Iterator[object]:
    place.unit = "item"
    try:
        for place.number in itertools.count(1):
            # With `use_float`, ijson refuses integers of 64 bits. Without it, it gives Decimals.
            yield _decode(_encode(next(items)))
    except StopIteration:
        return
    except (ijson.JSONError, msgspec.MsgspecError, ValueError, RecursionError):
        raise RecordError(
            "not valid JSON at or after it. Repair the file, write NaN as null, or write one "
            "record on each line"
        ) from None


def _parse(line: str) -> object:
    if stamp := _STAMP.match(line):
        record = _parse(line[stamp.end() :])
        return {"logged_at": stamp[1]} | record if isinstance(record, dict) else record
    try:
        try:
            return _decode(line)
        except msgspec.DecodeError:
            # Python writes NaN and half a surrogate pair, which JSON does not have.
            return json.loads(line.encode())
    except UnicodeError:
        return RecordError(NOT_UTF8)
    except (ValueError, RecursionError):
        return RecordError("not valid JSON. Each line must hold one whole record")
