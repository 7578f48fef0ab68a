"""Finds a record's fields by their paths, however an export nests, flattens or spells them.

`{"a": {"b": 1}}`, `{"a.b": 1}` and `{"a": "{\\"b\\": 1}"}` all have a field labelled `a.b`.
"""

import ast
import contextlib
import functools
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from prefixwall.replay.traces.model import Record, RecordError, is_filled, is_null, plain_name

SHAPES_KEPT = 1024
# Log shippers, tracers and SDKs put these around fields. A path need not mention them.
ENVELOPES = "attributes _source json_payload payload data kwargs params standard_logging_object"

_ENVELOPES = frozenset(map(plain_name, ENVELOPES.split()))
_DEEPEST = 8
# Longer or odder keys are data, and must not reach the notes.
_LABEL = re.compile(r"[\w .@()/-]{1,120}")
_NUMBERED = re.compile(r"(.+?)\.(\d+\..+)")
_OBJECT = re.compile(r'\s*"?\{')
_STRUCTURE = re.compile(r"""\s*"?(\{\s*\\?["'}]|\[\s*(\{\s*\\?["']|["']\{|\]))""")
_REQUEST = re.compile(
    r"""^\s*"?[\[{][\[{\s]*\\?["'](messages|role|content)\\?["']\s*:"""
    r"""|^\s*\[\s*\{\s*"type":\s?"text\b"""
    r"""|["']messages\\?["']:\s?\[|["']role\\?["']:\s?\\?["'](system|developer|user)\b"""
)


class Lookup(NamedTuple):
    places: tuple[str, ...]
    names: tuple[str, ...]


Paths = tuple[Lookup, ...]


def at(places: str, names: str) -> Paths:
    """Each name in each place, in order of preference. Both are split at spaces.

    The place `.` is the record itself, and `$` is the object that holds its prompt.
    """
    return (Lookup(tuple(places.split()), tuple(names.split())),)


def path_of(field: str, places: str = ".") -> Paths:
    """Of one field, whose name may have spaces in it."""
    return (Lookup(tuple(places.split()), (field,)),)


def objects_on(paths: Paths, requests: Iterable[str] = ()) -> set[str]:
    """The objects that must be opened to reach these paths, if `$` is any of `requests`."""
    spelt = {
        f"{place.replace('$', request)}.{parent}"
        for places, names in paths
        for parent in {name.rpartition(".")[0] for name in names}
        for place in places
        for request in (requests if "$" in place else ("",))
    }
    steps = (_steps(f"{path}.") for path in spelt)
    return {"".join(each[:count]) for each in steps for count in range(1, len(each))} - {""}


class Shape:
    """One set of labels. A log has few such sets, so paths are looked up once in each."""

    def __init__(self, labels: tuple[str, ...]) -> None:
        self._all = labels
        self._labels = sorted(filter(_LABEL.fullmatch, labels), key=lambda one: one.count("."))
        self._places = defaultdict[str, dict[str, list[str]]](dict)
        for label in self._labels:
            steps = _steps(label)
            for cut in range(len(steps)):
                names = self._places["".join(steps[:cut])]
                names.setdefault("".join(steps[cut:]), []).append(label)

    def find(self, paths: Paths, request: str = "") -> dict[str, str]:
        """The labels on these paths, each with its plain name. `request` is the label of `$`."""
        found: dict[str, str] = {}
        for places, names in paths:
            for inside, start in self._within(places, request):
                for name in _plain_paths(names):
                    for label in inside.get(name, ()):
                        if label.startswith(start):
                            found.setdefault(label, name)
        return found

    def named(self, field: str, places: str, request: str = "") -> list[str]:
        """The labels of a field that a flag names. An envelope that it mentions must be there."""
        if field in self._all:
            return [field]
        found = self.find(path_of(field, places), request)
        return [label for label in found if plain_name(label).endswith(plain_name(field))]

    def like(self, pattern: re.Pattern[str], places: str, request: str = "") -> list[str]:
        """The labels directly in these places whose names fit."""
        found = (
            label
            for inside, _ in self._within(places.split(), request)
            for name, labels in inside.items()
            if pattern.fullmatch(name)
            for label in labels
            if _steps(label)[-1] == name
        )
        return list(dict.fromkeys(found))

    def holders(self, paths: Paths) -> list[str]:
        """The labels of the objects that these paths may lead through."""
        objects = objects_on(paths)
        return [label for label in self._labels if _is_among(label, objects)]

    def _within(
        self, places: Iterable[str], request: str
    ) -> Iterator[tuple[dict[str, list[str]], str]]:
        for place in places:
            if inside := self._places.get(_plain_path(f"{place.replace('$', request)}.")):
                yield inside, request if "$" in place else ""


@dataclass(slots=True)
class Flat:
    # By label.
    values: Record
    shape: Shape
    # The labels of text that looks like a request, but is not valid JSON.
    broken: tuple[str, ...] = ()


class _Keys(NamedTuple):
    """What to do with the keys of one object."""

    labels: list[tuple[str, str]]
    to_open: list[str]
    # Such as `llm.tools.0.name`: the key, the label of its list, and the rest.
    numbered: list[tuple[str, str, str]]


class Flattener:
    """Opens only the given objects, since any other may be large, or a user's own data."""

    def __init__(self, objects: set[str]) -> None:
        self._objects = objects
        self._keys = functools.lru_cache(SHAPES_KEPT)(self._sort_keys)
        self._shape = functools.lru_cache(SHAPES_KEPT)(Shape)
        self._shape_if_flat = functools.lru_cache(SHAPES_KEPT)(self._flat_shape)

    def flatten(self, record: Record) -> Flat:
        if shape := self._shape_if_flat(tuple(record)):
            return Flat(record, shape)
        values: Record = {}
        broken = tuple(self._add(record, "", values))
        return Flat(values, self._shape(tuple(values)), broken)

    def _flat_shape(self, keys: tuple[str, ...]) -> Shape | None:
        _, to_open, numbered = self._keys("", keys)
        return None if to_open or numbered else self._shape(keys)

    def _add(self, holder: Record, path: str, values: Record) -> Iterator[str]:
        labels, to_open, numbered = self._keys(path, tuple(holder))
        for key, label in labels:
            values[label] = holder[key]
        lists = defaultdict[str, Record](dict)
        for key, label, rest in numbered:
            if not is_null(holder[key]):
                lists[label][rest] = holder[key]
        for label, items in lists.items():
            if not is_filled(values.get(label)):
                values[label] = unflattened(items)
        for label in to_open:
            inner = values[label]
            if isinstance(inner, str) and _OBJECT.match(inner):
                inner = decoded(inner)
                if is_cut_short(inner):
                    yield label
            if isinstance(inner, dict):
                yield from self._add(inner, f"{label}.", values)

    def _sort_keys(self, path: str, keys: tuple[str, ...]) -> _Keys:
        found = _Keys([], [], [])
        for key in keys:
            if numbered := _NUMBERED.fullmatch(key):
                found.numbered.append((key, path + numbered[1], numbered[2]))
                continue
            found.labels.append((key, label := path + key))
            if label.count(".") < _DEEPEST and _is_among(label, self._objects):
                found.to_open.append(label)
        return found


def first_filled(values: Record, labels: Iterable[str]) -> str | None:
    for label in labels:
        if is_filled(values[label]):
            return label
    return None


def unflattened(flat: Record) -> Any:
    """Dotted keys become objects again, and numbered ones become lists."""
    nested, inner = {}, defaultdict[str, Record](dict)
    for key, value in flat.items():
        head, dot, rest = key.partition(".")
        if dot:
            inner[head][rest] = value
        else:
            nested[key] = value
    nested |= {head: unflattened(fields) for head, fields in inner.items()}
    if nested and all(key.isdecimal() and len(key) < 10 for key in nested):
        return [nested[key] for key in sorted(nested, key=int)]
    return nested


def decoded(value: Any) -> Any:
    """The object or list that a cell holds as text. Any other value stays as it is."""
    if not looks_like_json(value):
        return value
    try:
        inner = json.loads(value)
    except (ValueError, RecursionError):
        inner = _python_literal(value)
    # Some exports encode a field twice.
    return value if inner is None else decoded(inner)


def looks_like_json(value: object) -> bool:
    return isinstance(value, str) and bool(_STRUCTURE.match(value))


def is_cut_short(text: Any) -> bool:
    """Of what `decoded` left as text. A broken request would pass for a prompt."""
    if not (looks_like_json(text) and _REQUEST.search(text)):
        return False
    with contextlib.suppress(ValueError, RecursionError):
        # A question about the JSON that it starts with.
        json.JSONDecoder().raw_decode(text.lstrip())
        return False
    return True


def broken_json(label: str) -> RecordError:
    return RecordError(
        f'"{label}" holds JSON that is broken or cut short. Export the whole field, as JSON'
    )


@functools.lru_cache(4096)
def _steps(path: str) -> tuple[str, ...]:
    *outer, last = map(plain_name, path.split("."))
    return (*(step for step in outer if step and step not in _ENVELOPES), last)


@functools.lru_cache(4096)
def _plain_path(path: str) -> str:
    return "".join(_steps(path))


@functools.lru_cache(SHAPES_KEPT)
def _plain_paths(paths: tuple[str, ...]) -> list[str]:
    return list(map(_plain_path, paths))


def _is_among(label: str, objects: set[str]) -> bool:
    return _steps(label)[-1] in _ENVELOPES or _plain_path(label) in objects


def _python_literal(text: str) -> Any:
    """pandas writes a list or an object into a CSV cell in Python's spelling, or NumPy's."""
    try:
        # A warning about an escape would quote the prompt.
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip().replace("}\n {", "}, {"))
        return json.loads(json.dumps(value))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
