"""Models of what is public: published prompts, and suggestions that are approved at reviews."""

from collections.abc import Set
from typing import NamedTuple

from prefixwall.core.rule import Action, Requester, Sharing
from prefixwall.replay.segment_cache import forget_segments
from prefixwall.replay.timeline import UNKNOWN, Step


class Reviews(NamedTuple):
    every: float
    # What `every` counts: requests, and not seconds.
    in_requests: bool = False
    # A server suggests nothing of a prompt without a preamble, but an operator can publish it.
    by_hand_too: bool = False


class Publications:
    """A published prompt is approved whole and at once, until it is withdrawn."""

    def __init__(self) -> None:
        self._prompts: set[tuple[bytes, ...]] = set()
        self._approved: set[bytes] = set()

    def see(self, action: Action, keys: list[bytes]) -> int:
        """Applies a publisher's request, and says how many leading segments are approved."""
        if action is Action.PUBLISH:
            self._prompts.add(tuple(keys))
            self._approved.update(keys)
        elif action is Action.UNPUBLISH:
            self._prompts.discard(tuple(keys))
            self._approved = set().union(*self._prompts)
        return _leading(keys, self._approved)


class CatalogueModel:
    """Its operator approves every suggestion at each review."""

    def __init__(self, reviews: Reviews, suggest_after: int) -> None:
        self._reviews, self._suggest_after = reviews, suggest_after
        self._next_review = reviews.every
        # All by the key of a prefix's last segment.
        self._senders: dict[bytes, tuple[bytes, ...]] = {}
        self._suggested: set[bytes] = set()
        self._approved: set[bytes] = set()

    def see(self, step: Step, requester: Requester) -> int:
        """Counts the request, and says how many of its leading segments are approved."""
        reviews, keys = self._reviews, step.text_keys
        now = step.number if reviews.in_requests else step.seconds
        if now >= self._next_review:
            # From now and not from the trace's start, which one stray time can move anywhere.
            self._next_review = now + reviews.every
            self._approved |= self._suggested
            self._suggested.clear()
        if requester.sharing is Sharing.NONE:
            return 0
        approved = _leading(keys, self._approved)
        unknown = len(keys) if reviews.by_hand_too else 0
        counted = unknown if step.preamble == UNKNOWN else step.preamble
        if counted > approved:
            self._count(keys[approved:counted], requester.sender)
        return approved

    @property
    def awaits_first_approval(self) -> bool:
        return bool(self._suggested) and not self._approved

    def forget(self, first_live_key: bytes) -> None:
        forget_segments(self._senders, first_live_key)

    def _count(self, keys: list[bytes], sender: bytes) -> None:
        # Whoever has sent a segment has sent those before it, so the walk can stop early.
        for key in dict.fromkeys(reversed(keys)):
            senders = self._senders.get(key, ())
            if sender in senders or key in self._suggested:
                return
            self._senders[key] = (*senders, sender)
            if len(senders) + 1 >= self._suggest_after:
                self._suggested.add(key)


def _leading(keys: list[bytes], approved: Set[bytes]) -> int:
    count = 0
    while count < len(keys) and keys[count] in approved:
        count += 1
    return count
