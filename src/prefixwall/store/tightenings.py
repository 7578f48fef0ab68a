"""A change that takes something away, as a line in the log from which it can be made again.

The line has no key and no text. It has a MAC, since tenants' words reach an engine's log too.
"""

import hmac
import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple, Self

from sqlalchemy import Row

Step = dict[str, Any]
# A keyed hash under the deployment's secret.
Derive = Callable[[str, str], bytes]

MARK = "prefixwall-tightening"
# In hex, which survives a log collector that wraps each line in JSON or CSV.
_LINE = re.compile(rf"{MARK}:([0-9a-f]{{32}}):((?:[0-9a-f]{{2}})+)")


class Tightening(NamedTuple):
    revision: int
    token: str
    action: str
    tenant: str | None
    steps: list[Step]

    @classmethod
    def of(cls, row: Row[Any]) -> Self:
        return cls(row.revision, row.token, row.action, row.tenant, json.loads(row.steps))

    @property
    def time(self) -> float:
        return float(self.steps[0]["at"])

    def __str__(self) -> str:
        # Only the rules that came with a new key are repeated.
        action = "rules of" if self.action == "add key" else self.action
        return f"change {self.revision} ({' '.join(filter(None, (action, self.tenant)))})"

    def line(self, derive: Derive) -> str:
        payload = json.dumps(self, separators=(",", ":")).encode().hex()
        return f"To repeat {self} after a restore: {MARK}:{_mac(derive, payload)}:{payload}"


def read_line(line: str, derive: Derive) -> Tightening | None:
    """None unless it is whole, and was written under this secret."""
    for mac, payload in _LINE.findall(line):
        if hmac.compare_digest(mac, _mac(derive, payload)):
            return Tightening(*json.loads(bytes.fromhex(payload)))
    return None


def _mac(derive: Derive, payload: str) -> str:
    return derive("tightening", payload)[:16].hex()
