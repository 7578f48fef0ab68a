"""Finds the list of records in a wrapper such as `{"data": [...]}`, whatever it is called."""

import itertools
import operator
from collections.abc import Iterator
from typing import IO, Any

import ijson
import pydantic_core

from prefixwall.replay.traces import names
from prefixwall.replay.traces.fields import ENVELOPES
from prefixwall.replay.traces.model import Record, RecordError, plain_name, plain_names

_REQUEST_FIELDS = frozenset(
    plain_names(f"hash_ids {names.CONVERSATIONS} {names.MESSAGES} {names.PROMPTS} {names.INPUTS}")
)
_RECORD_FIELDS = _REQUEST_FIELDS.union(
    plain_names(f"{names.REQUESTS} {ENVELOPES} req call_type observations")
)
# A wrapper with one of these is read whole, since its records need them.
_INHERITED_FIELDS = _REQUEST_FIELDS.union(
    *map(plain_names, ("system trace", names.SYSTEMS, names.MODELS, names.TOOLS)),
    *map(plain_names, names.SENDERS.values()),
)
_NO_RECORDS_INSIDE = _REQUEST_FIELDS.union(
    plain_names(f"{names.ANNEXES} tools tool_config config output choices scores")
)
_USUAL_NAMES = ("data", "items", "results", "records", "rows", "logs", "requests", "events")
_DEEPEST = 3

_Path = tuple[str, ...]


def inner_records(wrapper: Record) -> list[Any] | None:
    """The items of all its lists of records. None if it has no such list."""
    lists = [items for _, items in _lists(wrapper)]
    return [item for items in lists for item in items] if lists else None


def streamable_list(head: bytes) -> str | None:
    """The dotted path to the records in a large document that starts with `head`."""
    try:
        start = pydantic_core.from_json(head, allow_partial=True)
    except ValueError:
        return None
    paths = [path for path, items in _lists(start) if any(map(_is_record, items))]
    if len(paths) != 1:
        return None
    holders = itertools.accumulate(paths[0][:-1], operator.getitem, initial=start)
    return None if any(map(_inherited_field, holders)) else ".".join(paths[0])


def streamed_items(stream: IO[bytes], path: str) -> Iterator[object]:
    """Refuses a wrapper in which something after the list matters too."""
    inside, rest = f"{path}.item", ijson.ObjectBuilder()

    def events() -> Iterator[tuple[str, str, Any]]:
        for event in ijson.parse(stream, multiple_values=True):
            if not event[0].startswith(inside):
                rest.event(*event[1:])
                if event[:2] == ("", "end_map"):
                    _refuse_leftovers(rest.value)
            yield event

    yield from ijson.items(events(), inside)


def _refuse_leftovers(rest: Record) -> None:
    if field := _inherited_field(rest):
        raise RecordError(f'the wrapper gives "{field}" only after its list. Move it before')
    if inner_records(rest):
        raise RecordError("a second list of records in a large wrapper. Write one on each line")


def _lists(wrapper: Record, path: _Path = ()) -> Iterator[tuple[_Path, list[Any]]]:
    for key, value in wrapper.items():
        if (name := plain_name(key)) in _NO_RECORDS_INSIDE:
            continue
        is_usual = name in _USUAL_NAMES and not path
        if isinstance(value, dict) and len(path) + 1 < _DEEPEST:
            yield from _lists(value, (*path, key))
        elif isinstance(value, list) and (is_usual or any(map(_is_record, value))):
            yield (*path, key), value


def _inherited_field(wrapper: Record) -> str | None:
    given = (key for key, value in wrapper.items() if value is not None)
    return next((key for key in given if plain_name(key) in _INHERITED_FIELDS), None)


def _is_record(item: object) -> bool:
    return isinstance(item, dict) and not _RECORD_FIELDS.isdisjoint(map(plain_name, item))
