"""Appends JSON lines to files from a thread, so that a slow disk never holds up a request."""

import json
import logging
import os
import queue
import threading
from pathlib import Path
from typing import Any

_BACKLOG = 2**14

logger = logging.getLogger("prefixwall")


def open_for_append(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)


class Journal:
    def __init__(self) -> None:
        self.dropped = 0
        self._failing: set[Path] = set()
        self._queue: queue.Queue[tuple[Path, dict[str, Any]]] = queue.Queue(_BACKLOG)
        threading.Thread(target=self._drain, name="prefixwall-journal", daemon=True).start()

    def write(self, path: Path, record: dict[str, Any]) -> None:
        try:
            self._queue.put_nowait((path, record))
        except queue.Full:
            self.dropped += 1

    def _drain(self) -> None:
        while True:
            path, record = self._queue.get()
            try:
                # Opened for each line, so the file can be rotated; one write, so that the lines
                # of several engines do not mix.
                with os.fdopen(open_for_append(path), "wb", buffering=0) as file:
                    file.write(json.dumps(record, separators=(",", ":")).encode() + b"\n")
                self._failing.discard(path)
            except OSError as error:
                self.dropped += 1
                if path not in self._failing:
                    self._failing.add(path)
                    logger.error("Dropping records for %s: %s", path, error.strerror)
