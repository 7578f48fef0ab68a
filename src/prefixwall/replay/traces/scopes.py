"""Finds the objects inside a record that may hold its request, sender or time."""

import ast
import functools
import json
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from prefixwall.replay.traces import names
from prefixwall.replay.traces.model import Record, RecordError, is_filled, is_null, plain_name
from prefixwall.replay.traces.names import Level

# The path of the object that holds a list of records.
WRAPPER = "wrapper."

_DEEPEST = 4
# Longer or odder keys are data, and must not reach the notes.
_FIELD_NAME = re.compile(r"[\w .@()/-]{1,60}")
_UNIT_SUFFIX = re.compile(r"(.+?)(s|secs?|seconds|ms|millis|us|micros|ns|nanos?|utc|iso)")
_UNITS = {"s": "s", "se": "s", "ms": "ms", "mi": "ms", "us": "us", "ns": "ns", "na": "ns"}
_STRUCTURE = re.compile(r"""\s*"?(\{\s*\\?["'}]|\[\s*(\{\s*\\?["']|\]))""")
_REQUEST = re.compile(
    r"""^\s*"?[\[{][\[{\s]*\\?["'](messages|role|content)\\?["']\s*:"""
    r"""|["']messages\\?["']:\s?\[|["']role\\?["']:\s?\\?["'](system|developer|user)\b"""
)


class SenderField(NamedTuple):
    rank: tuple[Level, int, int]
    label: str
    key: str
    # Lowest for the likeliest name of an end user. None for any other field.
    end_user_rank: tuple[int, int] | None


class TimeField(NamedTuple):
    rank: int
    label: str
    key: str
    unit: str | None


class Layout:
    """What one set of keys means. A log has few such sets, so each is worked out once."""

    def __init__(self, path: str, keys: Iterable[str], in_litellm: bool) -> None:
        self.path = path
        self.keys: dict[str, str] = {}
        self._among: dict[tuple[str, ...], list[str]] = {}
        # A table spells a nested field as one column, such as `metadata.team_id`.
        self.dotted: list[str] = []
        for key in keys:
            if _is_dotted(key):
                self.dotted.append(key)
            if _FIELD_NAME.fullmatch(key.strip()):
                self.keys.setdefault(_flat_name(key), key)
        self.is_litellm = in_litellm or not names.LITELLM.isdisjoint(self.keys)
        self.annexes, self.wrappers = self.among(names.ANNEXES), self.among(names.WRAPPERS)
        self.inputs, self.prompts = self.among(names.INPUTS), self.among(names.PROMPTS)
        self.is_whole_request = plain_name(path[:-1].rpartition(".")[2]) in names.WHOLE_REQUESTS
        self.hashes = self.keys.get(names.HASHES)
        self.senders = sorted(filter(None, map(self._sender, self.keys)))
        self.times = sorted(filter(None, map(self._time, self.keys)))
        self.like_times = self._matching(names.LIKE_A_TIME)
        self.like_prompts = self._matching(names.LIKE_A_PROMPT)

    def among(self, wanted: tuple[str, ...]) -> list[str]:
        """The keys that have these plain names, in their order."""
        if (keys := self._among.get(wanted)) is None:
            keys = self._among[wanted] = [self.keys[name] for name in wanted if name in self.keys]
        return keys

    def label(self, key: str) -> str:
        return self.path + key.strip()

    def _matching(self, pattern: re.Pattern[str]) -> list[str]:
        return [key for name, key in self.keys.items() if pattern.fullmatch(name)]

    def _sender(self, name: str) -> SenderField | None:
        level, index = next(
            ((level, known.index(name)) for level, known in names.SENDERS.items() if name in known),
            (Level.UNSURE, 0),
        )
        if level is Level.UNSURE and not names.LIKE_A_SENDER.fullmatch(name):
            return None
        if level is Level.ORGANISATION and (self.is_litellm or names.HELICONE in self.keys):
            # There it is often the operator's own, and so the same in every record.
            level = Level.UNSURE
        is_clients = "proxyserverrequest" in plain_name(self.path) and "apikey" not in name
        if level < Level.ORGANISATION and is_clients:
            # LiteLLM did not check it, and the server's tenant is the team that owns the key.
            level = Level.UNSURE
        if level is Level.USER and self.is_litellm and self.path and "apikey" not in name:
            # The client wrote this one. LiteLLM's own `user` is the owner of the key.
            level = Level.END_USER
        depth, key = self.path.count("."), self.keys[name]
        # The owner of a LiteLLM key never reaches the server as an end user.
        is_user = name in names.END_USERS and not (self.is_litellm and level is Level.USER)
        end_user = (names.END_USERS.index(name), -depth) if is_user else None
        return SenderField((level, depth, index), self.label(key), key, end_user)

    def _time(self, name: str) -> TimeField | None:
        suffixed = _UNIT_SUFFIX.fullmatch(name)
        stem = suffixed[1] if suffixed and name not in names.TIMES else name
        key = self.keys[name]
        if stem not in names.TIMES or key.lower() == f"{stem}s":
            return None
        return TimeField(names.TIMES.index(stem), self.label(key), key, unit_in_name(name))


class Scope(NamedTuple):
    layout: Layout
    values: Record
    may_hold_request: bool = True

    def get(self, name: str) -> Any:
        """The value under a plain name, however the record spells it. None for any null."""
        key = self.layout.keys.get(name)
        return None if key is None or is_null(value := self.values[key]) else value


_layout = functools.lru_cache(maxsize=2048)(Layout)


def scopes_of(record: Record, path: str = "", in_litellm: bool = False) -> list[Scope]:
    """The record first. Each object comes before those inside it."""
    layout = _layout(path, tuple(record), in_litellm)
    if layout.dotted:
        record = _nested(record, layout.dotted)
        layout = _layout(path, tuple(record), in_litellm)
    scopes = [Scope(layout, record)]
    if not (layout.annexes or layout.wrappers) or path.count(".") >= _DEEPEST:
        return scopes
    for key in layout.annexes:
        if isinstance(annex := decoded(record[key]), dict):
            inside = _layout(f"{layout.label(key)}.", tuple(annex), layout.is_litellm)
            scopes.append(Scope(inside, annex, may_hold_request=False))
    for key in layout.wrappers:
        if isinstance(inner := decoded(record[key], layout.label(key)), dict):
            within = scopes_of(inner, f"{layout.label(key)}.", layout.is_litellm)
            # An input may also be a user's own JSON, which must not name the tenant.
            if key not in layout.inputs or any(scope.layout.prompts for scope in within):
                scopes += within
    return scopes


def decoded(value: Any, label: str | None = None) -> Any:
    """The object or list that a cell holds as text. Any other value stays as it is.

    With a `label`, a request that has been cut short is an error, as it would pass for a prompt.
    """
    if not isinstance(value, str) or not _STRUCTURE.match(value):
        return value
    try:
        inner = json.loads(value)
    except (ValueError, RecursionError) as error:
        if isinstance(error, json.JSONDecodeError) and error.msg == "Extra data":
            # A question about the JSON that it starts with.
            return value
        inner = _python_literal(value)
    if inner is None and label and _REQUEST.search(value):
        raise broken_json(label)
    # Some exports encode a field twice.
    return value if inner is None else decoded(inner, label)


def looks_like_json(value: object) -> bool:
    return isinstance(value, str) and bool(_STRUCTURE.match(value))


def broken_json(label: str) -> RecordError:
    return RecordError(
        f'"{label}" holds JSON that is broken or cut short. Export the whole field, as JSON'
    )


def named_field(scopes: list[Scope], name: str) -> Any:
    """The value of a field that a flag names. Dots reach into objects."""
    values = (_reach(scope.values, name) for scope in scopes if scope.may_hold_request)
    return next((value for value in values if not is_null(value)), None)


def unit_in_name(name: str) -> str | None:
    """As in `timestamp_ms` or `timeUnixNano`."""
    suffixed = _UNIT_SUFFIX.fullmatch(name)
    if not suffixed or not suffixed[1].endswith(("time", "timestamp", "unix", "epoch", "ts", "at")):
        return None
    return "us" if suffixed[2] == "micros" else _UNITS.get(suffixed[2][:2])


def _reach(holder: Any, name: str) -> Any:
    holder = decoded(holder)
    if not isinstance(holder, dict):
        return None
    if name in holder:
        return holder[name]
    keys = _plain_keys(tuple(holder))
    if whole := keys.get(plain_name(name)):
        return holder[whole]
    parts = name.split(".")
    for count in range(1, len(parts)):
        if key := keys.get(plain_name("".join(parts[:count]))):
            return _reach(holder[key], ".".join(parts[count:]))
    return None


@functools.lru_cache(maxsize=256)
def _plain_keys(keys: tuple[str, ...]) -> dict[str, str]:
    return {plain_name(key): key for key in keys}


def _is_dotted(key: str) -> bool:
    outer, _, inner = key.partition(".")
    nests = plain_name(outer) in (*names.WRAPPERS, *names.ANNEXES)
    return bool(inner) and nests and key != "input.value"


def _flat_name(key: str) -> str:
    return _flat_name(key.partition(".")[2]) if _is_dotted(key) else plain_name(key)


def _nested(record: Record, dotted: list[str]) -> Record:
    """The record as it was before a table flattened it."""
    nested, objects = dict(record), defaultdict[str, Record](dict)
    for key in dotted:
        outer, _, inner = key.partition(".")
        objects[outer][inner] = nested.pop(key)
    for outer, fields in objects.items():
        whole = decoded(nested.get(outer))
        if isinstance(whole, dict):
            nested[outer] = fields | whole
        elif not is_filled(whole):
            nested[outer] = fields
    return nested


def _python_literal(text: str) -> Any:
    """pandas writes a list or an object into a CSV cell in Python's spelling."""
    try:
        # A warning about an escape would quote the prompt.
        with warnings.catch_warnings(action="ignore"):
            value = ast.literal_eval(text.strip())
        return json.loads(json.dumps(value))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
