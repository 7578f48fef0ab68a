"""Each issuer's current keys: when they are read again, and for how long they are trusted."""

import asyncio
import logging
import math
import threading
import time
from pathlib import Path

from prefixwall.config.schema import Config
from prefixwall.logs import log_error
from prefixwall.tenants.authenticators.key_sources import KeySource, KeySourceError
from prefixwall.tenants.authenticators.signing_keys import SigningKey, usable_keys

# How long a withdrawn key can stay in use.
REFRESH_SECONDS = 60.0
FILE_REFRESH_SECONDS = 1.0
# The least time between reads that tokens cause, and between tries after a fault.
RETRY_SECONDS = 5.0
# How long keys outlast the last good read. Past it, a withdrawal may have been missed.
TRUST_SECONDS = 3600.0
# How long into a read a token with an unknown key still waits for it.
WAIT_SECONDS = 2.0
_WAIT_STEP_SECONDS = 0.02
# A fetch times out sooner, but a file system or a name server can hang for longer.
STUCK_SECONDS = 30.0

logger = logging.getLogger("prefixwall")


class KeySet:
    """Reads run one at a time, in a thread of their own. No token with a known key waits."""

    def __init__(self, source: KeySource) -> None:
        self.source = source
        # Why the last read gave no keys.
        self.problem: str | None = None
        self._keys: frozenset[SigningKey] = frozenset()
        self._trusted_until = self._due = self._next_on_demand = -math.inf
        # Of the read under way.
        self._began = math.inf
        # A token has come that no key has signed, and no read has begun since.
        self._is_wanted = False
        self._reading = threading.Lock()

    def __reduce__(self) -> tuple[object, ...]:
        """Worker processes check no tokens, so their copy starts empty."""
        return KeySet, (self.source,)

    @property
    def keys(self) -> frozenset[SigningKey]:
        return self._keys if time.monotonic() < self._trusted_until else frozenset()

    @property
    def is_in_doubt(self) -> bool:
        """Whether the issuer may have keys that could not be read."""
        return bool(self.problem) or self._reading.locked() or not self.keys

    def poll(self) -> None:
        now = time.monotonic()
        if self._reading.locked():
            if now > self._began + STUCK_SECONDS:
                self._report("reading its keys does not end")
        elif self._is_wanted and now >= self._next_on_demand and not self.problem:
            if self._start_reading():
                self._next_on_demand = now + RETRY_SECONDS
        elif now >= self._due:
            self._start_reading()

    async def look_again(self) -> None:
        """For a token that no known key has signed. The issuer may have a new one."""
        self._is_wanted = self._is_wanted or not self._reading.locked()
        self.poll()
        deadline = min(self._began, time.monotonic()) + WAIT_SECONDS
        while self._reading.locked() and not self.problem and time.monotonic() < deadline:
            await asyncio.sleep(_WAIT_STEP_SECONDS)

    def _start_reading(self) -> bool:
        if not self._reading.acquire(blocking=False):
            return False
        now = time.monotonic()
        self._is_wanted, self._began = False, now
        self._due = now + (FILE_REFRESH_SECONDS if self.source.file else REFRESH_SECONDS)
        try:
            threading.Thread(target=self._read, name="prefixwall-keys", daemon=True).start()
        except RuntimeError as error:
            log_error(error)
            self._finish("no thread could be started")
        return True

    def _read(self) -> None:
        fault = None
        try:
            self._keys = usable_keys(self.source.read())
            self._trusted_until = time.monotonic() + TRUST_SECONDS
            if not self._keys:
                fault = "the key set has no RSA (2,048 bits or more), EC or Ed25519 signing key"
        except KeySourceError as error:
            fault = str(error)
        except Exception as error:
            log_error(error)
            fault = type(error).__name__
        self._finish(fault)

    def _finish(self, fault: str | None) -> None:
        self._began = math.inf
        if fault and not self.source.file:
            self._due = time.monotonic() + RETRY_SECONDS
        self._report(fault)
        self._reading.release()

    def _report(self, fault: str | None) -> None:
        issuer, problem = self.source.issuer, None
        if fault:
            outcome = "Its tokens are refused."
            if self.keys:
                outcome = f"Its known keys last {TRUST_SECONDS / 60:g} minutes from the last read."
            problem = f"Issuer {issuer}: {fault}. {outcome}"
            if problem != self.problem:
                logger.error("%s", problem)
        elif self.problem:
            logger.info("Issuer %s: its keys have been read again.", issuer)
        self.problem = problem


class KeySets:
    """The key sets of one version of the config. Nothing is read before a poll or a token."""

    def __init__(self, config: Config, folder: Path, previous: "KeySets | None" = None) -> None:
        known = {each.source: each for each in previous.by_issuer.values()} if previous else {}
        sources = (KeySource.of(table, folder) for table in config.issuers.values())
        self.by_issuer: dict[str, KeySet] = {
            source.issuer: known.get(source) or KeySet(source) for source in sources
        }

    @property
    def problems(self) -> list[str]:
        return [problem for each in self.by_issuer.values() if (problem := each.problem)]

    def poll(self) -> None:
        """Starts the reads that are due, and waits for none."""
        for each in self.by_issuer.values():
            each.poll()
