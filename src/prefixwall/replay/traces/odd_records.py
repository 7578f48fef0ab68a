"""Counts the records that could not be read, and ends the run when they are many."""

from collections import Counter
from collections.abc import Iterator

from prefixwall.errors import PrefixWallError
from prefixwall.replay.traces.model import Place, RecordError, counted
from prefixwall.suggestions.display.escaping import visible

_A_FEW, _MOST_SHARE = 5, 0.1
# A bad stretch at the start of a long trace says little, unless it is as long as this.
_ENOUGH_TO_STOP = 1000


def are_many(odd: int, sound: int) -> bool:
    return odd > 0 and (odd >= sound or (odd > _A_FEW and odd > _MOST_SHARE * (odd + sound)))


class OddRecords:
    def __init__(self) -> None:
        # The reader keeps both up to date.
        self.place, self.requests_read = Place(""), 0
        self._counts = Counter[str]()
        self._first_places: dict[str, str] = {}

    def skip(self, error: RecordError, inside: str = "") -> None:
        """`inside` is the place within the current record, such as "span 2"."""
        reason = visible(str(error))
        self._counts[reason] += 1
        self._first_places.setdefault(reason, f"{self.place}{inside and ': '}{inside}")

    def refuse_if_many(self, at_end: bool) -> None:
        odd = self._counts.total() if self._counts else 0
        if (at_end or odd >= _ENOUGH_TO_STOP) and are_many(odd, self.requests_read):
            reason = self._counts.most_common(1)[0][0]
            raise PrefixWallError(
                f"{self._first_places[reason]}: {reason}. Too many to skip: {counted(odd)} "
                f"could not be read, and {counted(self.requests_read, 'request')} could."
            )

    def notes(self) -> Iterator[str]:
        for reason, count in self._counts.most_common():
            place = self._first_places[reason]
            yield f"Skipped {counted(count)} that could not be read, first at {place}: {reason}."

    def as_json(self) -> list[dict[str, object]]:
        return [
            {"reason": reason, "records": count, "first": self._first_places[reason]}
            for reason, count in self._counts.most_common()
        ]
