"""The engine half, free of any engine's types: it places a prompt by its stamp, and counts."""

import secrets
import time
from typing import TYPE_CHECKING

import msgspec

from prefixwall.core.block_keys import BlockKeyCipher
from prefixwall.core.rule import ContentKeys, Placement, PolicyName, Stamp, one_off, place
from prefixwall.core.settings import EngineSettings
from prefixwall.core.stamps import Stamper
from prefixwall.logs import log_error
from prefixwall.reporting.accounts import Accounts, Stats
from prefixwall.reporting.comparison import Comparison

if TYPE_CHECKING:
    from prefixwall.paper.in_engine import PaperPolicy


class Admission(msgspec.Struct, frozen=True, gc=False):
    """What was decided for one request. It stays with the request until that ends."""

    stamp: Stamp
    placement: Placement
    tokens: int
    blocks: int
    time: float
    # What usage fields show in place of the true hit, where that is hidden.
    shown_tokens: int | None


class EngineHalf:
    """`admit` runs on the engine's input thread, everything else on its scheduler's."""

    def __init__(self, settings: EngineSettings, block_tokens: int, cache_blocks: int) -> None:
        self.block_tokens = block_tokens
        self.accounts = Accounts(settings, block_tokens)
        self.comparison = Comparison(block_tokens, cache_blocks)
        self.paper: PaperPolicy | None = None
        self._instance = secrets.token_hex(16)
        self.configure(settings)

    def configure(self, settings: EngineSettings) -> None:
        self.stamper, self.cipher = Stamper(settings.stamp_key), BlockKeyCipher(settings.block_key)
        if settings.policy is PolicyName.SELECTIVE and self.paper is None:
            from prefixwall.paper.in_engine import PaperPolicy

            self.paper = PaperPolicy(settings, self.block_tokens)
        # Usage fields hide shared hits before the Activator can start to allow more of them.
        self._shows_own_hits = settings.shows_own_hits
        self.comparison.hold_seconds = settings.pool.hold_seconds
        self.accounts.configure(settings)
        if self.paper:
            self.paper.configure(settings)

    def admit(self, stamp: Stamp | None, keys: ContentKeys, tokens: int) -> Admission:
        """A prompt with no stamp gets a namespace of its own."""
        if stamp is None:
            self.accounts.events["unstamped_requests"] += 1
            stamp = Stamp(one_off())
        now, placement = time.monotonic(), place(stamp, self.block_tokens)
        if self.paper and stamp.policy is PolicyName.SELECTIVE:
            try:
                placement = self.paper.place(stamp, keys)
            except Exception as error:
                self._count_error(error)
        self.accounts.admitted(stamp, keys, tokens, now)
        alone = None if stamp.self_test else self.comparison.serve(stamp, keys, tokens, now)
        # Any figure from the real cache would move with what other tenants have sent.
        shown = alone if self._shows_own_hits else None
        return Admission(stamp, placement, tokens, len(keys), now, shown)

    def first_output(self, admission: Admission, hit_tokens: int, is_timely: bool = True) -> None:
        """Never raises: on the scheduler's thread that would end the engine.

        `is_timely` is False if the engine may have held the output back, so its time means nothing.
        """
        if (stamp := admission.stamp).follow_up:
            return
        try:
            self.accounts.answered(stamp, admission.placement, admission.tokens, hit_tokens)
            if self.paper and is_timely:
                self.paper.note_timing(
                    stamp.requester, admission.blocks, hit_tokens, admission.time
                )
        except Exception as error:
            self._count_error(error)

    def stats(self) -> Stats:
        """Each saving is in one answer only, so that several API processes count it once."""
        about: Stats = {"instance": self._instance, "block_tokens": self.block_tokens}
        about["newly_saved"] = self.comparison.take_saved()
        return about | self.accounts.stats() | (self.paper.stats() if self.paper else {})

    def _count_error(self, error: Exception) -> None:
        self.accounts.events["errors"] += 1
        log_error(error)
