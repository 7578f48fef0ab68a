"""Writes what an API process has seen to the catalogue, from a thread. It may lose counts."""

import logging
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping

from sqlalchemy import case, func, select

from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.entries import State
from prefixwall.approvals.replica import Replica
from prefixwall.errors import PrefixWallError
from prefixwall.logs import log_error
from prefixwall.store.tables import entries
from prefixwall.suggestions.counting import Counter, Sighting
from prefixwall.suggestions.tidying import tidy

FLUSH_SECONDS = 0.25
MAX_WAITING, MAX_WAITING_BYTES = 4096, 2**25
# A preamble that keeps hitting is written down this often, to show that it is still in use.
_REPEAT_SECONDS = 600
_MAX_REMEMBERED = 2**15
_BATCH = 100
_TIDY_SECONDS, _TIDY_AFTER_SIGHTINGS, _TIDY_AFTER_BYTES = 60, 1000, 2**24
_COUNT_ENTRIES_SECONDS = 5

logger = logging.getLogger("prefixwall")


class Recorder:
    """`suggest_after` is asked each time, as the config can change."""

    def __init__(self, replica: Replica, suggest_after: Callable[[], int]) -> None:
        self.replica, self._suggest_after = replica, suggest_after
        self.dropped = 0
        # Why the last write failed, or "" if it did not.
        self.fault = ""
        self.entries_by_state: Mapping[str, int] = {}
        # The second is held from taking a batch until it is written.
        self._lock, self._writing = threading.Lock(), threading.Lock()
        self._waiting: dict[int, Sighting] = {}
        self._waiting_bytes = 0
        self._to_forget: set[str] = set()
        self._written: OrderedDict[int, float] = OrderedDict()
        self._catalogue: Catalogue | None = None
        self._counter: Counter
        self._due: dict[str, float] = {}
        self._untidy_sightings = self._untidy_bytes = 0
        self._stopped = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="prefixwall-counting", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def add(self, sighting: Sighting, is_cold: bool) -> None:
        """A sender's first request with a text is a miss, and a later one only if `is_cold`."""
        key = hash((sighting.sender, sighting.is_trusted, sighting.stream))
        with self._lock:
            earlier = self._waiting.get(key)
            if not is_cold and (earlier or key in self._written):
                sighting.misses = sighting.hit_blocks = 0
            if earlier:
                earlier.misses += sighting.misses
                earlier.hit_blocks += sighting.hit_blocks
            elif not sighting.misses and self._written.get(key, 0) > time.monotonic():
                return
            elif len(self._waiting) >= MAX_WAITING or self._waiting_bytes >= MAX_WAITING_BYTES:
                self.dropped += 1
            else:
                self._waiting[key] = sighting
                self._waiting_bytes += sighting.size

    def forget(self, senders: Collection[str]) -> None:
        """Names that no longer count, as after joining a group, which would else count twice."""
        with self._lock:
            self._to_forget.update(senders)

    def erase(self, senders: Collection[str], is_first: bool) -> None:
        """For `forget`. On return, the database has nothing that this process saw of them."""
        with self._writing:
            self._drop_waiting(senders)
            if (view := self.replica.view) is None:
                raise PrefixWallError("the catalogue cannot be read")
            counter = Counter(view.catalogue.database, view.catalogue.key)
            with view.catalogue.database.writing(is_bulk=True) as connection:
                # The last batch may have made a suggestion of sightings that are gone already.
                if counter.delete_sightings(connection, senders) or is_first:
                    counter.delete_uncommon(connection, self._suggest_after())
            with self._lock:
                self._written.clear()

    def flush(self) -> None:
        """Writes all that is waiting. It never raises: a failure is left in `fault`."""
        if self.replica.fault or (view := self.replica.view) is None:
            return
        fault = ""
        try:
            self._write(view.catalogue)
        except PrefixWallError as error:
            fault = str(error)
        except Exception as error:
            log_error(error)
            fault = f"{type(error).__name__}."
        if fault and fault != self.fault:
            logger.error("Suggestions are not being counted. %s", fault)
        self.fault = fault

    def _run(self) -> None:
        while not self._stopped.wait(FLUSH_SECONDS):
            self.flush()

    def _write(self, catalogue: Catalogue) -> None:
        if catalogue is not self._catalogue:
            self._counter, self._catalogue = Counter(catalogue.database, catalogue.key), catalogue
            self._written.clear()
            self._due.clear()
        while True:
            self._keep_house(catalogue)
            self._forget_senders()
            with self._writing:
                if not (batch := self._take_batch()):
                    return
                self._count(batch)

    def _forget_senders(self) -> None:
        with self._lock:
            if not (senders := set(self._to_forget)):
                return
        self._drop_waiting(senders)
        self._counter.forget(senders)
        with self._lock:
            self._to_forget -= senders
            self._written.clear()

    def _drop_waiting(self, senders: Collection[str]) -> None:
        with self._lock:
            for key in [key for key, each in self._waiting.items() if each.sender in senders]:
                self._waiting_bytes -= self._waiting.pop(key).size

    def _take_batch(self) -> dict[int, Sighting]:
        with self._lock:
            batch = {key: self._waiting.pop(key) for key in list(self._waiting)[:_BATCH]}
            self._waiting_bytes -= sum(sighting.size for sighting in batch.values())
        return batch

    def _count(self, batch: dict[int, Sighting]) -> None:
        self._untidy_sightings += len(batch)
        self._untidy_bytes += sum(sighting.size for sighting in batch.values())
        try:
            self._counter.record(batch.values(), self._suggest_after())
        except Exception:
            self.dropped += len(batch)
            raise
        with self._lock:
            self._written.update(dict.fromkeys(batch, time.monotonic() + _REPEAT_SECONDS))
            while len(self._written) > _MAX_REMEMBERED:
                self._written.popitem(last=False)

    def _keep_house(self, catalogue: Catalogue) -> None:
        is_untidy = (
            self._untidy_sightings >= _TIDY_AFTER_SIGHTINGS
            or self._untidy_bytes >= _TIDY_AFTER_BYTES
        )
        # After a fault this is tried each time, which shows when writing works again.
        if self._is_due("tidy", _TIDY_SECONDS) or is_untidy or self.fault:
            with catalogue.database.writing() as connection:
                tidy(connection)
            self._untidy_sightings = self._untidy_bytes = 0
        if self._is_due("entries", _COUNT_ENTRIES_SECONDS):
            self._count_entries(catalogue)

    def _is_due(self, task: str, interval: float) -> bool:
        if is_due := time.monotonic() >= self._due.get(task, -math.inf):
            self._due[task] = time.monotonic() + interval
        return is_due

    def _count_entries(self, catalogue: Catalogue) -> None:
        listed = entries.c.listed_until > time.time()
        state = func.coalesce(entries.c.decision, case((listed, "approved"), else_="suggested"))
        shown = entries.c.decision.is_not(None) | entries.c.suggested | listed
        states = select(state.label("state")).where(shown).subquery()
        with catalogue.database.reading() as connection:
            rows = connection.execute(select(states.c.state, func.count()).group_by(states.c.state))
            counts = dict(rows.all())
        self.entries_by_state = {state.value: counts.get(state, 0) for state in State}
