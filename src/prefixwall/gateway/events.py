"""Cuts a stream of server-sent events at their ends, and rewrites their JSON."""

import re
from collections.abc import Callable

_BLANK_LINES = (b"\n\n", b"\n\r\n", b"\r\r")
_EVENT = re.compile(rb".*?(?:\n\n|\n\r\n|\r\r)|.+", re.DOTALL)
_DATA = b"data:"


class EventBuffer:
    """Holds back only an unfinished event, which a client could not use yet."""

    def __init__(self) -> None:
        self.unfinished = bytearray()

    def finished(self, chunk: bytes) -> bytes:
        start = max(len(self.unfinished) - 2, 0)
        self.unfinished += chunk
        end = 0
        for blank in _BLANK_LINES:
            if (found := self.unfinished.rfind(blank, start)) >= 0:
                end = max(end, found + len(blank))
        events = bytes(self.unfinished[:end])
        del self.unfinished[:end]
        return events


def rewrite_data(events: bytes, rewrite: Callable[[bytes], bytes]) -> bytes:
    """An event whose data stays the same keeps its bytes."""
    return b"".join(_rewrite_event(event, rewrite) for event in _EVENT.findall(events))


def _rewrite_event(event: bytes, rewrite: Callable[[bytes], bytes]) -> bytes:
    lines = event.splitlines()
    data = b"\n".join(line[len(_DATA) :] for line in lines if line.startswith(_DATA))
    if (rewritten := rewrite(data)) == data:
        return event
    others = [line for line in lines if line and not line.startswith(_DATA)]
    return b"\n".join([*others, b"data: " + rewritten, b"", b""])
