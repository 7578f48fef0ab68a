"""Chooses the field that holds a record's time, and reads it in whatever way it is written."""

import contextlib
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta, timezone
from typing import Any

import dateutil.parser

from prefixwall.errors import PrefixWallError
from prefixwall.replay.traces.model import RecordError, counted, is_null, plain_name
from prefixwall.replay.traces.names import TIMES
from prefixwall.replay.traces.odd_records import are_many
from prefixwall.replay.traces.scopes import Scope, TimeField, named_field, unit_in_name

# As the value of --time-field.
NO_TIME = "none"

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_DATE, _GUESSED = "a date", "milliseconds from the start"
# From 2001 to 2286. No two units overlap in this range, so a number's size tells its unit.
_FIRST_EPOCH, _LAST_EPOCH = 10**9, 10**10
_YEAR_OF_MILLISECONDS = 366 * 86_400_000
_TIME_RANK, _DATE_RANK = TIMES.index("time"), TIMES.index("date")
_MOST_PASSED_OVER, _LONGEST_DATE = 10, 100
# Spreadsheets count days since 1900, and round long numbers to a few digits.
_SPREADSHEET = re.compile(r"[45]\d{4}\.\d{4,}|\d([.,]\d{1,5})?E\+\d+")
_CLOCK = re.compile(r"\d\d?:\d\d\S*")
# In 01/02/2026, either of the first two may be the month.
_YEAR_LAST = re.compile(r"(?<![\d:])\d\d?[/. -]\d\d?[/. -]\d{4}")
_NOT_UNDERSTOOD = (
    "the timestamp is not understood. Write milliseconds, epoch seconds or ISO 8601, or name "
    f"another field with --time-field ({NO_TIME} ignores time)"
)


class Times:
    def __init__(self, field: str | None, unit: str | None) -> None:
        if unit is not None and unit not in _PER_SECOND:
            raise PrefixWallError(f"--time-unit must be one of {', '.join(_PER_SECOND)}.")
        self._field, self._unit = field, unit
        # How many records had each field, by how it was read.
        self._read = defaultdict[tuple[str, str], int](int)
        self._missing = 0
        self._passed_over: dict[str, None] = {}
        self._first, self._last = math.inf, -math.inf
        # How many were dates, and how many were taken for milliseconds from the start.
        self._dates = self._guesses = 0
        self._latest_guess = 0.0

    def find(self, scopes: list[Scope], unit: str | None = None) -> float | None:
        """In seconds. `unit` is what the record's format prescribes."""
        if self._field is None:
            given = [
                (field, scope)
                for scope in scopes
                for field in scope.layout.times
                if not is_null(scope.values[field.key])
            ]
            if given:
                (_, label, key, own_unit), scope = self._choose(given)
                return self._take(label, scope.values[key], own_unit or unit, scope)
        elif self._field != NO_TIME and (value := named_field(scopes, self._field)) is not None:
            own_unit = unit_in_name(plain_name(self._field))
            return self._take(self._field, value, own_unit or unit, scopes[0])
        self._missing += 1
        for layout, values, _ in scopes:
            for key in layout.like_times:
                if not is_null(values[key]):
                    self._pass_over(layout.label(key))
        return None

    @property
    def taken(self) -> Counter[str]:
        taken = Counter[str]()
        for (label, _), count in self._read.items():
            taken[label] += count
        return taken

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
        if fields := ", ".join(label for label in self._passed_over if label not in self.taken):
            yield f"Passed over for the time: {fields}. Choose with --time-field."

    def _choose(self, given: list[tuple[TimeField, Scope]]) -> tuple[TimeField, Scope]:
        if len(given) == 1:
            return given[0]
        # A date alone is coarser than any other time, and may only complete a time of day.
        finer = [pair for pair in given if pair[0].rank != _DATE_RANK] or given
        for field, _ in finer:
            self._pass_over(field.label)
        return next((pair for pair in finer if not _may_be_duration(*pair)), finer[0])

    def _pass_over(self, label: str) -> None:
        if len(self._passed_over) < _MOST_PASSED_OVER:
            self._passed_over[label] = None

    def _take(self, label: str, value: Any, unit: str | None, scope: Scope) -> float:
        if type(value) is not int:
            value = self._parse(value, scope)
        if isinstance(value, datetime):
            seconds, how = value.replace(tzinfo=value.tzinfo or UTC).timestamp(), _DATE
            self._dates += 1
        elif abs(value) < _LAST_EPOCH * _PER_SECOND["ns"]:
            seconds, how = self._of_number(value, self._unit or unit)
        else:
            raise RecordError(_NOT_UNDERSTOOD)
        if abs(seconds) >= _LAST_EPOCH:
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
        if number >= _FIRST_EPOCH and number >= 10 * self._latest_guess:
            for name, per_second in _PER_SECOND.items():
                if _FIRST_EPOCH <= number / per_second < _LAST_EPOCH:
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

    def _parse(self, value: object, scope: Scope) -> float | datetime:
        if isinstance(value, float | datetime):
            return value
        if not isinstance(value, str | date):
            raise RecordError(_NOT_UNDERSTOOD)
        text = str(value).strip()
        if _SPREADSHEET.fullmatch(text) and not self._unit:
            raise RecordError(
                "the timestamp looks like a spreadsheet's date or rounded number. Write ISO 8601"
            )
        if _CLOCK.fullmatch(text) and (day := scope.get("date")):
            text = f"{day} {text}"
        try:
            return float(text)
        except ValueError:
            return _date(text)


def _may_be_duration(field: TimeField, scope: Scope) -> bool:
    """Many logs have the latency under `time` or `time_ms`."""
    try:
        number = float(scope.values[field.key]) / _PER_SECOND[field.unit or "s"]
    except (ValueError, TypeError, OverflowError):
        return False
    return field.rank == _TIME_RANK and number < _FIRST_EPOCH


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
