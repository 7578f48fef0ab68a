"""Tells which of the declared formats a record has, and whether that format skips it."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import fields
from typing import Any

from prefixwall.replay.traces import names
from prefixwall.replay.traces.fields import (
    SHAPES_KEPT,
    Flat,
    Flattener,
    Paths,
    Shape,
    at,
    objects_on,
    path_of,
)
from prefixwall.replay.traces.formats import FORMATS, Condition, Format
from prefixwall.replay.traces.model import Record

# A condition, with its paths looked up in one shape.
_Tests = list[tuple[list[str], Callable[[Any], object]]]


def flattener(*flag_fields: str | None) -> Flattener:
    """Opens what any format or flag may need."""
    objects: set[str] = set()
    for each in FORMATS:
        requests = {place for lookup in each.prompts for place in lookup.places} | {"."}
        paths = sum(_declared_paths(each), at(f"{each.places} {each.time_places}", "any"))
        for field in filter(None, flag_fields):
            paths += path_of(f"{field}.metadata.any", each.places)
        objects |= objects_on(paths, requests)
    return Flattener(objects)


def format_of(flat: Flat, with_hashes: bool) -> Format:
    for each, tests in _possible(flat.shape):
        if _passes(tests, flat.values) and (with_hashes or not each.hashes):
            return each
    raise AssertionError("the last format has no marks")


def reason_to_skip(flat: Flat, kind: Format) -> str | None:
    skips = _skips(flat.shape, kind)
    return next((reason for reason, tests in skips if _passes(tests, flat.values)), None)


def names_no_tenant(shape: Shape) -> bool:
    """Whether these labels are those of a format that has no tenants."""
    return any(each.is_anonymous for each, _ in _possible(shape))


def _declared_paths(kind: Format) -> Iterator[Paths]:
    for condition in (*kind.marks, *kind.skips.values()):
        yield from condition
    yield from kind.input_tokens
    yield at("$", names.SETTINGS)
    yield from (getattr(kind, each.name) for each in fields(kind) if each.type is Paths)


@functools.lru_cache(SHAPES_KEPT)
def _possible(shape: Shape) -> list[tuple[Format, _Tests]]:
    marks = ((each, _tests(mark, shape)) for each in FORMATS for mark in each.marks)
    return [(each, tests) for each, tests in marks if all(labels for labels, _ in tests)]


@functools.lru_cache(SHAPES_KEPT)
def _skips(shape: Shape, kind: Format) -> list[tuple[str, _Tests]]:
    return [(reason, _tests(condition, shape)) for reason, condition in kind.skips.items()]


def _tests(condition: Condition, shape: Shape) -> _Tests:
    return [(list(shape.find(paths)), test) for paths, test in condition.items()]


def _passes(tests: _Tests, values: Record) -> bool:
    for labels, test in tests:
        for label in labels:
            if test(values[label]):
                break
        else:
            return False
    return True
