"""Finds the tenants whose clients put a new value in `user` on each turn of a conversation."""

from collections import Counter

from cachetools import FIFOCache

from prefixwall.core.rule import Requester
from prefixwall.replay.requests import Sender
from prefixwall.replay.timeline import Step

_PROMPTS_KEPT = 50_000
# Unrelated chats agree on the first tokens after the preamble, which are the template's.
_FEWEST_BLOCKS = 2
_FEWEST_TURNS, _NEARLY_ALL = 10, 0.9


class NewUsers:
    """A later turn is a request that extends the whole of one of its tenant's earlier prompts."""

    def __init__(self) -> None:
        self._prompts: FIFOCache[tuple[str, bytes], bool] = FIFOCache(_PROMPTS_KEPT)
        self._seen: set[Sender] = set()
        self._later_turns, self._by_new_users = Counter[str](), Counter[str]()

    def __call__(self, step: Step, _: Requester) -> None:
        if not step.sender.user:
            return
        tenant, preamble = step.sender.tenant or "", max(step.preamble, 0)
        if any(self._prompts.pop((tenant, key), False) for key in step.keys[preamble:-1]):
            self._later_turns[tenant] += 1
            self._by_new_users[tenant] += step.sender not in self._seen
        self._seen.add(step.sender)
        if step.edges[-1] >= step.edges[preamble] + _FEWEST_BLOCKS:
            self._prompts[tenant, step.keys[-1]] = True

    def tenants(self) -> list[str]:
        return [
            tenant
            for tenant, turns in self._by_new_users.most_common()
            if turns >= max(_FEWEST_TURNS, _NEARLY_ALL * self._later_turns[tenant])
        ]
