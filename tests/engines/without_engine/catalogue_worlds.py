"""Plays a script of requests and decisions on the real lookup, stamping and engine half.

A prompt is a string, with one of the catalogue's blocks for each character. The decisions are in
memory, since a database would make the searches too slow.
"""

import asyncio
import time
from types import SimpleNamespace
from typing import NamedTuple

from prefixwall.approvals.denials import Outline
from prefixwall.approvals.digests import pack
from prefixwall.approvals.entries import BLOCK_TOKENS
from prefixwall.approvals.index import PrefixSet
from prefixwall.approvals.replica import Approved, View
from prefixwall.approvals.text import PROMPT, Part, Text
from prefixwall.config.schema import Config
from prefixwall.core.rule import Placement, Requester
from prefixwall.core.settings import EngineSettings
from prefixwall.engines.catalogue_link import CatalogueLink, ServedModel
from prefixwall.engines.renderings import Renderings
from prefixwall.engines.stamping import Stamping
from prefixwall.http.caller import Caller
from prefixwall.lab.strategies import chain
from tests.core.worlds import approved_blocks
from tests.engines.without_engine.deployment import MODEL, Engine, prompt_of, with_preamble
from tests.engines.without_engine.letters import Letters, text_of

_KEY = bytes(32)
_LETTERS = Letters()


class Served(NamedTuple):
    """Lengths are in the engine's blocks."""

    requester: Requester
    prompt: str
    keys: list
    placement: Placement
    hit: int
    # What the decisions then in force say of it, worked out without the index.
    approved: int
    has_denial: bool
    halted: bool


class _LinkWithoutDatabase(CatalogueLink):
    view = None

    def __init__(self, live, served):
        self._live, self.served, self.renderings = live, served, Renderings(_LETTERS.tokens)
        self.tools_first, self.prints_date, self._shelf = False, False, None


class CatalogueWorld:
    """`width` is how many of the catalogue's blocks make one of the engine's."""

    def __init__(self, policy, width=1, capacity=None):
        self.width, self.engine = width, Engine(width * BLOCK_TOKENS, capacity)
        self.approved, self.denied, self.halted = set(), set(), False
        self.served, self._windows = [], 0
        self._live = SimpleNamespace()
        self._link = _LinkWithoutDatabase(
            self._live, ServedModel((MODEL,), None, width * BLOCK_TOKENS)
        )
        self._stamping = Stamping(self._live, self._link)
        self.use_policy(policy)
        self._reindex()

    def play(self, script):
        """Each step is the name of a method, and its arguments."""
        for method, *arguments in script:
            getattr(self, method)(*arguments)
        return self

    def approve(self, prefix):
        if not prefix.startswith(tuple(self.denied)):
            self.approved.add(prefix)
        self._reindex()

    def deny(self, prefix):
        longer = {each for each in self.approved if each.startswith(prefix)}
        self.approved -= longer
        self.denied |= {prefix, *longer}
        self._reindex()

    def withdraw(self, prefix):
        self.approved.discard(prefix)
        self.denied.discard(prefix)
        self._reindex()

    def halt(self, halted):
        self.halted = halted
        self._reindex()

    def use_policy(self, policy):
        config = Config(policy=policy)
        self._live.current = SimpleNamespace(config=config, publications=())
        self.engine.configure(EngineSettings(_KEY, _KEY, config.policy))

    def end_window(self):
        if paper := self.engine.half.paper:
            self._windows += 1
            window = paper.selective.settings.window_seconds
            paper.selective.keep_time(time.monotonic() + self._windows * window)

    def send(self, requester, prompt, preamble=0):
        return self.send_each([requester], prompt, preamble)[0]

    def send_each(self, requesters, prompt, preamble=0):
        callers = [Caller("", each, sent=with_preamble(prompt[:preamble])) for each in requesters]

        async def stamps():
            return [await self._stamping.stamp(each, prompt_of(prompt), "id") for each in callers]

        return [self._admit(stamp, prompt) for stamp in asyncio.run(stamps())]

    def hits_of(self, requesters):
        return [served.hit for served in self.served if served.requester in requesters]

    def _admit(self, stamp, prompt):
        half, width, requester = self.engine.half, self.width, stamp.requester
        keys = chain(prompt[stop - width : stop] for stop in range(width, len(prompt) + 1, width))
        admission = half.admit(stamp, keys, len(prompt) * BLOCK_TOKENS + 1)
        hit = self.engine.cache.serve(requester.sender, keys, admission.placement).blocks
        half.first_output(admission, hit * half.block_tokens)
        assert not half.accounts.events["errors"]
        decided = approved_blocks(prompt, self.approved) // width, bool(self.denied), self.halted
        self.served.append(Served(requester, prompt, keys, admission.placement, hit, *decided))
        return hit

    def _reindex(self):
        view = View(
            catalogue=None,
            approved=tuple(Approved(each, each, _raw(each)) for each in sorted(self.approved)),
            denials={each: Outline.of(_raw(each)) for each in self.denied},
            withdrawn=frozenset(),
            approved_tokens=PrefixSet(()),
            denied_tokens=frozenset(),
            models_with_denials=frozenset(),
        )
        self._link.usual_tokens = {each: pack(prompt_of(each).tokens) for each in self.approved}
        self._link.view = None if self.halted else view


def _raw(prompt):
    return Text(conversation=(Part(PROMPT, text_of(prompt)),))
