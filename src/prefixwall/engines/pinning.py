"""Keeps the pinned entries computed in a server's pools. Its tick also lets `cache_ttl` act.

A pool releases the pins that a call does not name, so all API processes of a server must name the
same ones. A name therefore follows from the config, the database and the template alone. Only
requests show the namespace of a tenant behind a gateway or a token, so its pin keeps its name when
it moves.
"""

import asyncio
import contextlib
import hashlib
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from prefixwall.approvals.digests import TOKEN_BYTES, unpack
from prefixwall.approvals.pins import RENEWAL_SECONDS, write_findings
from prefixwall.approvals.replica import Approved
from prefixwall.approvals.shelf import Shelf
from prefixwall.core.rule import Action, Sharing, one_off
from prefixwall.engines.catalogue_link import CatalogueLink, Prompt
from prefixwall.engines.tending import Tending
from prefixwall.errors import PrefixWallError
from prefixwall.http.caller import Caller
from prefixwall.logs import log_error
from prefixwall.pool.tending import Report
from prefixwall.tenants.deployment import LiveDeployment

# With the pause of `repeat`, a second.
_TICK_SECONDS = 0.6
_COMPUTE_SECONDS = _LONGEST_RETRY_SECONDS = 300
# Another API process that has not yet heard of a pin can undo a try or two.
_QUIET_FAILURES = 3
# A tenant's pins stay in a namespace until no request has used it for this long.
_IN_USE_SECONDS = 60
NO_ROOM = (
    "it does not fit in `pinned_share` of the cache, beside earlier pins and the longest request"
)
NO_CACHE = 'its tenant has `scope = "request"`'
NOT_KEPT = "the engine does not compute it, or does not keep it. See the server's log"


class _Rendering(NamedTuple):
    entry: Approved
    # Its whole blocks.
    packed: bytes
    digest: bytes


@dataclass
class _Pin:
    packed: bytes = field(repr=False)
    tenant: str
    # As whom it is computed. None until an unlisted tenant has sent a request.
    sender: Caller | None
    # The namespace that this process takes it to be held in.
    held_in: bytes = field(repr=False)
    last_used: float | None = None
    failures: int = 0
    next_try: float = 0


class Pinning:
    def __init__(
        self,
        live: LiveDeployment,
        catalogue: CatalogueLink,
        tending: Tending,
        compute: Callable[[Caller, list[int]], Awaitable[None]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._live, self._catalogue, self._tending = live, catalogue, tending
        self._compute, self._clock = compute, clock
        self._rendered_from: tuple[Shelf | None, Mapping[str, bytes] | None] = None, None
        self._renderings: list[_Rendering] = []
        # By name, and in order.
        self._pins: dict[str, _Pin] = {}
        self._names: dict[Approved, str] = {}
        self._of_tenant: dict[str, list[_Pin]] = {}
        self._moving = ""
        self._may_hold = False
        self._reports: list[Report] = []
        self._reported_at = self._next_write = 0.0
        self._written: object = None
        self._computing = asyncio.Lock()
        self._settling: set[asyncio.Task[None]] = set()

    def note(self, caller: Caller) -> None:
        """Learns the namespace that a tenant uses. A salt of a client's own does not count."""
        common, principal = caller.requester.common, caller.principal
        if self._of_tenant and common and principal and not caller.client_salted:
            now = self._clock()
            for pin in self._of_tenant.get(principal.addressee, ()):
                if not (pin.sender and pin.sender.requester.common == common):
                    if pin.last_used is not None and now - pin.last_used < _IN_USE_SECONDS:
                        continue
                    pin.sender = Caller(caller.name, caller.requester, principal)
                pin.last_used = now

    def forget(self, holders: tuple[bytes, ...]) -> None:
        """Keeps nothing from those holders' requests, and names none of their pins until a tick.

        A colleague's pin holds blocks of the group, which could otherwise never all go.
        """
        self._plan()
        theirs = [n for n, pin in self._pins.items() if pin.sender and pin.sender.holder in holders]
        for name in theirs:
            del self._pins[name]
        self._plan()
        self._tending.pins = tuple(name for name in self._tending.pins if name not in theirs)

    async def tick(self) -> None:
        await asyncio.sleep(_TICK_SECONDS)
        await self.tend()

    async def tend(self) -> None:
        """It waits for no database and no computation."""
        self._plan()
        reports, has_pins = list[Report](), bool(self._pins)
        try:
            if has_pins or self._may_hold or self._live.current.config.cache_ttl:
                self._may_hold = True
                reports = await self._tending.tend()
                self._may_hold = has_pins
        finally:
            self._reports, self._reported_at = reports, self._clock()

    async def compute_absent(self) -> None:
        async with self._computing:
            for name, pin in list(self._pins.items()):
                if self._pins.get(name) is pin and self._is_due(name, pin):
                    await self._compute_one(name, pin)

    async def settle(self, seconds: float) -> None:
        """Computes all absent pins now. What takes longer than this goes on in the background."""

        async def at_once() -> None:
            for pin in self._pins.values():
                pin.next_try = 0
            try:
                await self.tend()
                await self.compute_absent()
            except Exception as error:
                log_error(error)

        self._settling.add(task := asyncio.create_task(at_once()))
        task.add_done_callback(self._settling.discard)
        await asyncio.wait([task], timeout=seconds)

    def findings(self) -> dict[Approved, str]:
        """Why each entry is not pinned, or "" if all pools hold it. One that waits is left out."""
        if not self._reports or self._clock() - self._reported_at > RENEWAL_SECONDS:
            return {}
        found = ((entry, self._finding(name)) for entry, name in self._names.items())
        return {entry: finding for entry, finding in found if finding is not None}

    def problems(self) -> list[str]:
        config = self._live.current.config
        lost = ["no entry is pinned"] * bool(self._pins and config.pinned_share)
        lost += ["`cache_ttl` has no effect"] * bool(config.cache_ttl)
        faults = [each.fault for each in self._reports if each.fault and lost]
        return [f"In a cache, {' and '.join(lost)}: {fault}." for fault in faults]

    async def write_down(self) -> None:
        """A failure of the database is the follower's to report."""
        shelf, replica = self._catalogue.shelf, self._catalogue.replica
        findings = {entry.fingerprint: each for entry, each in self.findings().items()}
        is_due = (shelf, findings) != self._written or self._clock() >= self._next_write
        if findings and is_due and shelf and replica and not replica.fault:
            self._written, self._next_write = (shelf, findings), self._clock() + RENEWAL_SECONDS
            with contextlib.suppress(PrefixWallError):
                database = shelf.view.catalogue.database
                if not await asyncio.to_thread(write_findings, database, findings):
                    self._written = None

    def _plan(self) -> None:
        """While the catalogue cannot be read, what is pinned stays so."""
        shelf, tokens = self._catalogue.shelf, self._catalogue.usual_tokens
        if shelf and not (shelf is self._rendered_from[0] and tokens is self._rendered_from[1]):
            self._rendered_from, self._renderings = (shelf, tokens), [*self._render(shelf, tokens)]
        before, self._pins, self._names, self._of_tenant = self._pins, {}, {}, {}
        for entry, packed, digest in self._renderings:
            sender = self._usual_sender(tenant := entry.text.tenant)
            common = sender.requester.common if sender else b""
            name = self._names[entry] = hashlib.sha256(digest + common).hexdigest()[:32]
            pin = self._pins.setdefault(
                name, before.get(name) or _Pin(packed, tenant, sender, common)
            )
            if tenant:
                self._of_tenant.setdefault(tenant, []).append(pin)
        self._tending.pins = tuple(name for name in self._pins if name != self._moving)

    def _render(self, shelf: Shelf, tokens: Mapping[str, bytes]) -> Iterator[_Rendering]:
        served = self._catalogue.served
        for entry in shelf.pinned(served.names):
            packed = tokens.get(entry.fingerprint, b"")
            if packed := packed[: served.whole_blocks(packed) * TOKEN_BYTES]:
                # A public entry that a tenant's own begins with decides where those blocks lie.
                public = self._catalogue.look_up_tokens(shelf, Prompt(()), packed, "").tokens
                place = f"{entry.text.tenant} {public // served.block_tokens} ".encode()
                yield _Rendering(entry, packed, hashlib.sha256(place + packed).digest())

    def _usual_sender(self, tenant: str) -> Caller | None:
        if not tenant:
            return Caller("(pin)", one_off()._replace(sharing=Sharing.READ))
        directory = self._live.current.directory
        principal = directory.listed(tenant)
        return Caller(tenant, directory.requester(principal), principal) if principal else None

    def _finding(self, name: str) -> str | None:
        pin, held = self._pins[name], [each.pinned.get(name) for each in self._reports]
        if fault := next((each.fault for each in self._reports if each.fault), ""):
            return fault
        if all(held):
            return ""
        if pin.tenant and pin.sender and not pin.sender.requester.common:
            return NO_CACHE
        if 0 in held or not all(_may_fit(pin, each) for each in self._reports):
            return NO_ROOM
        return NOT_KEPT if pin.failures >= _QUIET_FAILURES else None

    def _is_absent(self, name: str, pin: _Pin) -> bool:
        working = (each for each in self._reports if not each.fault)
        return any(name not in each.pinned and _may_fit(pin, each) for each in working)

    def _is_due(self, name: str, pin: _Pin) -> bool:
        if not (pin.sender and self._catalogue.shelf):
            return False
        common = pin.sender.requester.common
        if pin.tenant and not common:
            return False
        return pin.next_try <= self._clock() and (
            common != pin.held_in or self._is_absent(name, pin)
        )

    async def _compute_one(self, name: str, pin: _Pin) -> None:
        sender = pin.sender
        assert sender
        theirs, tokens = sender.requester, unpack(pin.packed)
        if theirs.common != pin.held_in:
            self._moving = name
            try:
                await self.tend()
            finally:
                self._moving = ""
            pin.held_in = theirs.common
            await self.tend()
            if not self._is_absent(name, pin):
                return
        # Its own namespace is nobody's, and no policy lends it anything.
        requester = one_off()._replace(
            sharing=theirs.sharing, common=theirs.common, action=Action.PUBLISH
        )
        try:
            async with asyncio.timeout(_COMPUTE_SECONDS):
                # An engine never reuses a prompt's last token.
                caller = Caller(sender.name, requester, sender.principal, pin=name)
                await self._compute(caller, [*tokens, tokens[-1]])
        except Exception as error:
            log_error(error)
        await self.tend()
        pin.failures = pin.failures + 1 if self._is_absent(name, pin) else 0
        pause = min(2 ** min(pin.failures, 16) - 1, _LONGEST_RETRY_SECONDS)
        pin.next_try = self._clock() + pause


def _may_fit(pin: _Pin, report: Report) -> bool:
    return len(pin.packed) // TOKEN_BYTES <= report.pin_tokens
