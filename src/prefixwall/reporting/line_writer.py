"""Appends JSON lines to files from a thread, so that a slow disk never holds up a request."""

import contextlib
import fcntl
import json
import logging
import os
import threading
from collections import deque
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

_BACKLOG = 2**14
_CLOSE_SECONDS = 5

logger = logging.getLogger("prefixwall")


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


class LineWriter:
    """Each record ends up as one whole line, or is counted in `dropped`."""

    def __init__(self) -> None:
        self.dropped = 0
        self._failing: set[Path] = set()
        self._waiting: deque[tuple[Path, dict[str, Any]]] = deque()
        # Those that wait, and those that are being written.
        self._unwritten = 0
        self._changed = threading.Condition()
        self._patience = 0.0
        threading.Thread(target=self._drain, name="prefixwall-journal", daemon=True).start()

    def write(self, path: Path, record: dict[str, Any]) -> None:
        with self._changed:
            if self._unwritten >= _BACKLOG:
                self.dropped += 1
                return
            self._waiting.append((path, record))
            self._unwritten += 1
            self._changed.notify_all()
            if self._patience:
                self._wait_until_written()

    def close(self) -> None:
        """Writes what is waiting. From then on `write` waits too, as the process may be killed."""
        with self._changed:
            self._patience = _CLOSE_SECONDS
            self._wait_until_written()
            if self.dropped:
                logger.error("%d usage or trace lines were dropped since start-up.", self.dropped)

    def _wait_until_written(self) -> None:
        if not self._changed.wait_for(lambda: not self._unwritten, self._patience):
            self._patience = 0
            logger.error("Shutting down with %d usage or trace lines unwritten.", self._unwritten)

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                batch, self._waiting = self._waiting, deque()
            written = 0
            for path, entries in groupby(sorted(batch, key=itemgetter(0)), itemgetter(0)):
                lines = [json.dumps(record, separators=(",", ":")) + "\n" for _, record in entries]
                written += self._append(path, "".join(lines).encode())
            with self._changed:
                self.dropped += len(batch) - written
                self._unwritten -= len(batch)
                self._changed.notify_all()

    def _append(self, path: Path, lines: bytes) -> int:
        """Returns how many of the lines were written whole."""
        done = 0
        try:
            # Opened each time, so that the file can be rotated.
            with os.fdopen(open_for_append(path), "wb", buffering=0) as file:
                # Other engines append to it too. Not every file system has locks.
                with contextlib.suppress(OSError):
                    fcntl.flock(file, fcntl.LOCK_EX)
                if _ends_in_mid_line(path):
                    file.write(b"\n")
                try:
                    while done < len(lines):
                        done += file.write(lines[done:])
                finally:
                    # A full disk can take part of a line.
                    if part := done - (lines.rfind(b"\n", 0, done) + 1):
                        with contextlib.suppress(OSError):
                            file.truncate(file.tell() - part)
            self._failing.discard(path)
        except OSError as error:
            if path not in self._failing:
                self._failing.add(path)
                logger.error("Dropping records for %s: %s", path, error.strerror)
        return lines.count(b"\n", 0, done)


def _ends_in_mid_line(path: Path) -> bool:
    """As after a crash. The next record must not be joined to that remnant."""
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                file.seek(-1, os.SEEK_END)
                return file.read(1) != b"\n"
    return False
