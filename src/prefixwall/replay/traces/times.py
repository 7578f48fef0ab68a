"""Chooses the field that holds a record's time, and reads it in whatever way it is written."""

import contextlib
import functools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta, timezone
from typing import Any, NamedTuple

import dateutil.parser

from prefixwall.errors import PrefixWallError
from prefixwall.replay.traces import names
from prefixwall.replay.traces.fields import SHAPES_KEPT, Flat, Shape, at
from prefixwall.replay.traces.model import (
    Record,
    RecordError,
    counted,
    is_null,
    plain_name,
    plain_names,
)
from prefixwall.replay.traces.odd_records import are_many

# As the value of --time-field.
NO_TIME = "none"

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_DATE, _GUESSED = "a date", "milliseconds from the start"
# From 2001 to 2286. No two units overlap in this range, so a number's size tells its unit.
FIRST_EPOCH, LAST_EPOCH = 10**9, 10**10
_YEAR_OF_MILLISECONDS = 366 * 86_400_000
_SUFFIXES = {
    suffix: unit
    for unit, spelt in {
        "s": "s sec secs seconds",
        "ms": "ms millis",
        "us": "us micros",
        "ns": "ns nano nanos",
    }.items()
    for suffix in spelt.split()
}
_UNIT_IN_NAME = re.compile(rf".*(?:time|timestamp|unix|epoch|ts|at)({'|'.join(_SUFFIXES)})")
# Each plain name of a time, such as `timestampms`, with the name that it starts with.
_STEMS = {
    stem + suffix: stem
    for stem in plain_names(names.TIMES)
    for suffix in ("", *_SUFFIXES, "utc", "iso")
}
_SPELLINGS = " ".join(_STEMS)
_MOST_PASSED_OVER, _LONGEST_DATE = 10, 100
# Spreadsheets count days since 1900, and round long numbers to a few digits.
_SPREADSHEET = re.compile(r"[45]\d{4}\.\d{4,}|\d([.,]\d{1,5})?E\+(0?9|[1-9]\d+)")
_CLOCK = re.compile(r"\d\d?:\d\d\S*")
# In 01/02/2026, either of the first two may be the month.
_YEAR_LAST = re.compile(r"(?<![\d:])\d\d?[/. -]\d\d?[/. -]\d{4}")
_NOT_UNDERSTOOD = (
    "the timestamp is not understood. Write milliseconds, epoch seconds or ISO 8601, or name "
    f"another field with --time-field ({NO_TIME} ignores time)"
)


class TimeField(NamedTuple):
    stem: str
    label: str
    unit: str | None
    # The label of the date that completes a time of day.
    day: str | None


class TimeFields(NamedTuple):
    known: list[TimeField]
    similar: list[str]


class Times:
    def __init__(self, field: str | None, unit: str | None) -> None:
        if unit is not None and unit not in _PER_SECOND:
            raise PrefixWallError(f"--time-unit must be one of {', '.join(_PER_SECOND)}.")
        self._field, self._unit = field, unit
        # How many records had each field, by how it was read.
        self._read = defaultdict[tuple[str, str], int](int)
        self.fields = functools.lru_cache(SHAPES_KEPT)(self._fields)
        self._missing = 0
        self._passed_over: dict[str, None] = {}
        self._first, self._last = math.inf, -math.inf
        # How many were dates, and how many were taken for milliseconds from the start.
        self._dates = self._guesses = 0
        self._latest_guess = 0.0

    def find(self, flat: Flat, places: str, request: str, unit: str | None) -> float | None:
        """In seconds. `places` and `unit` are what the record's format prescribes."""
        values, (known, similar) = flat.values, self.fields(flat.shape, places, request)
        if given := [field for field in known if not is_null(values[field.label])]:
            field = given[0] if len(given) == 1 else self._choose(given, values)
            day = values[field.day] if field.day else None
            return self._take(field.label, values[field.label], field.unit or unit, day)
        self._missing += 1
        for label in similar:
            if not is_null(values[label]):
                self._pass_over(label)
        return None

    def _fields(self, shape: Shape, places: str, request: str) -> TimeFields:
        if self._field:
            labels = [] if self._field == NO_TIME else shape.named(self._field, places, request)
            found = dict.fromkeys(labels, plain_name(self._field))
        else:
            found = shape.find(at(places, _SPELLINGS), request)
        day = next(iter(shape.find(at(places, "date"), request)), None)
        known = [
            TimeField(_STEMS.get(name, ""), label, _unit_in_name(name), day)
            for label, name in found.items()
            # A plural is no time in seconds.
            if self._field or label.rpartition(".")[2].lower() != f"{_STEMS[name]}s"
        ]
        known.sort(key=lambda field: field.label.count("."))
        return TimeFields(known, shape.like(names.LIKE_A_TIME, places, request))

    def check_named_field(self) -> None:
        if self._field not in (None, NO_TIME) and self._missing and not self._read:
            raise RecordError(f'no record has the field "{self._field}". Check --time-field')
        if are_many(*sorted((self._dates, self._guesses))):
            raise RecordError(
                "the timestamps mix dates with numbers too small to be dates. Correct them, or "
                "give the numbers' unit with --time-unit"
            )

    def notes(self) -> Iterator[str]:
        if self._read:
            fields = ", ".join(
                f"{label} as {how} in {counted(count)}"
                for (label, how), count in self._read.items()
            )
            span = timedelta(seconds=round(self._last - self._first))
            remedy = " If that is wrong, give --time-unit." * bool(self._guesses)
            yield f"Time: {fields}. The trace spans {span}.{remedy}"
            if self._missing:
                yield f"Time: none in {counted(self._missing)}."
        elif self._missing:
            yield "Time: none, so requests keep the file's order and no window ends."
        taken = {label for label, _ in self._read}
        if fields := ", ".join(label for label in self._passed_over if label not in taken):
            yield f"Passed over for the time: {fields}. Choose with --time-field."

    def _choose(self, given: list[TimeField], values: Record) -> TimeField:
        # A date alone is coarser than any other time, and may only complete a time of day.
        finer = [field for field in given if field.stem != "date"] or given
        for field in finer:
            self._pass_over(field.label)
        return next((field for field in finer if not _may_be_duration(field, values)), finer[0])

    def _pass_over(self, label: str) -> None:
        if len(self._passed_over) < _MOST_PASSED_OVER:
            self._passed_over[label] = None

    def _take(self, label: str, value: Any, unit: str | None, day: object) -> float:
        if type(value) is not int:
            value = self._parse(value, day)
        if isinstance(value, datetime):
            seconds, how = value.replace(tzinfo=value.tzinfo or UTC).timestamp(), _DATE
            self._dates += 1
        elif abs(value) < LAST_EPOCH * _PER_SECOND["ns"]:
            seconds, how = self._of_number(value, self._unit or unit)
        else:
            raise RecordError(_NOT_UNDERSTOOD)
        if abs(seconds) >= LAST_EPOCH:
            raise RecordError("the timestamp is centuries away. Correct it, or check --time-unit")
        self._read[label, how] += 1
        if seconds < self._first:
            self._first = seconds
        if seconds > self._last:
            self._last = seconds
        return seconds

    def _of_number(self, number: float, unit: str | None) -> tuple[float, str]:
        if unit:
            return number / _PER_SECOND[unit], _UNIT_NAMES[unit]
        # After eleven days, milliseconds from the start grow into the range of epoch seconds.
        if number >= FIRST_EPOCH and number >= 10 * self._latest_guess:
            for name, per_second in _PER_SECOND.items():
                if FIRST_EPOCH <= number / per_second < LAST_EPOCH:
                    self._dates += 1
                    return number / per_second, f"epoch {_UNIT_NAMES[name]}"
        if abs(number) > _YEAR_OF_MILLISECONDS:
            raise RecordError(
                "the timestamp is no epoch time, and as milliseconds from the start it would be "
                "over a year. Give its unit with --time-unit, or write ISO 8601"
            )
        self._guesses += 1
        self._latest_guess = max(self._latest_guess, number)
        return number / 1000, _GUESSED

    def _parse(self, value: object, day: object) -> float | datetime:
        if isinstance(value, float | datetime):
            return value
        if not isinstance(value, str | date):
            raise RecordError(_NOT_UNDERSTOOD)
        text = str(value).strip()
        if _SPREADSHEET.fullmatch(text) and not self._unit:
            raise RecordError(
                "the timestamp looks like a spreadsheet's date or rounded number. Write ISO 8601"
            )
        if _CLOCK.fullmatch(text) and not is_null(day):
            text = f"{day} {text}"
        try:
            return float(text)
        except ValueError:
            return _date(text)


def _unit_in_name(name: str) -> str | None:
    """As in `timestamp_ms` or `timeUnixNano`."""
    return _SUFFIXES[found[1]] if (found := _UNIT_IN_NAME.fullmatch(name)) else None


def _may_be_duration(field: TimeField, values: Record) -> bool:
    """Many logs have the latency under `time` or `time_ms`."""
    try:
        number = float(values[field.label]) / _PER_SECOND[field.unit or "s"]
    except (ValueError, TypeError, OverflowError):
        return False
    return field.stem == "time" and number < FIRST_EPOCH


def _date(text: str) -> datetime:
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text.removesuffix(" UTC"))
    with contextlib.suppress(ValueError, ArithmeticError):
        # dateutil would read GMT+1 as POSIX does, an hour behind.
        plain = re.sub(r"(GMT|UTC)(?=[+-])", "", text[:_LONGEST_DATE])
        moment: datetime = dateutil.parser.parse(plain, default=datetime.min, tzinfos=_zone)
        # It would also guess the century, and the order of day and month.
        if f"{moment.year:04}" in text and not _YEAR_LAST.search(text):
            return moment
    raise RecordError(_NOT_UNDERSTOOD)


def _zone(name: str | None, offset: int | None) -> timezone:
    if name and offset is None:
        raise ValueError("a name such as CST stands for several zones")
    return timezone(timedelta(seconds=offset or 0))
