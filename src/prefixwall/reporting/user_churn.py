"""Notices a client that names a new end user in each request, and so loses its conversations' hits.

The sign is a long run of requests that continue a conversation for a user who is new here. It reads
no text, and changes no hit.
"""

import json
import logging
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

RUN = 48
# After a restart every user is new, so some must have had the time to come back.
RUN_SECONDS = 60
# Behind round robin few users come back to one process, so each that does outweighs many.
CREDIT = 256
QUIET_SECONDS = 600
# Some 13 MB together.
MOST_USERS, MOST_TENANTS = 65_536, 4096

logger = logging.getLogger("prefixwall")


@dataclass(slots=True)
class _Run:
    length: int = 0
    # No alert comes before this time.
    not_before: float = 0


class ChurnWatch:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._alerts = clock, 0
        self._users: OrderedDict[int, None] = OrderedDict()
        self._runs: OrderedDict[str, _Run] = OrderedDict()

    def note(self, tenant: str, user: str, continues: bool) -> None:
        key = hash((tenant, user))
        is_known = self._users.pop(key, False) is None
        run = self._runs.pop(tenant, None) or _Run()
        self._users[key], self._runs[tenant] = None, run
        if len(self._users) > MOST_USERS:
            self._users.popitem(last=False)
        if len(self._runs) > MOST_TENANTS:
            self._runs.popitem(last=False)
        if is_known:
            run.length = -CREDIT
        elif continues:
            self._extend(tenant, run)

    def collect(self) -> list[Metric]:
        text = "Log lines about a tenant that seems to name a new end user in each request."
        return [CounterMetricFamily("prefixwall_user_churn_alerts", text, self._alerts)]

    def _extend(self, tenant: str, run: _Run) -> None:
        now = self._clock()
        run.length += 1
        if run.length == 1:
            run.not_before = max(run.not_before, now + RUN_SECONDS)
        if run.length >= RUN and now >= run.not_before:
            event = {"event": "user_churn_suspected", "tenant": tenant, "requests": run.length}
            advice = "Send one `user` for all of a conversation, or each turn misses the cache."
            logger.warning(json.dumps(event | {"advice": advice}))
            self._alerts += 1
            run.length, run.not_before = 0, now + QUIET_SECONDS
