"""The one rule: which namespace does each block of a prompt use?

A prompt has three stretches, and any may be empty:

1. Text that the operator has approved for everyone is public.
2. Then text approved for this tenant, or the rest of a preamble that the tenant's backend wrote, is
   common to the tenant's users.
3. The rest is the end user's own, or the tenant's if the request names no user.

The promise: under `isolate`, what a user can observe depends on its own requests, on text that is
common to its tenant or approved, and on load. That holds against any number of accounts, because
the rule has no memory. It reads only the request, its credential and the catalogue.

The API half calls `decide`. The engine half calls `place` on the result.
"""

import os
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple, NewType

import msgspec

ID_BYTES = 16

# A part of the cache. Equal blocks in different namespaces are different blocks to the engine.
Namespace = NewType("Namespace", bytes)
# Holds approved blocks. Every other namespace is random or a keyed hash, so none can equal it.
PUBLIC = Namespace(bytes(ID_BYTES))

# The engine's chained block hashes, computed with no salt: equal keys mean equal prefixes.
ContentKeys = Sequence[bytes]


class PolicyName(StrEnum):
    OPEN = "open"
    ISOLATE = "isolate"
    SELECTIVE = "selective"


class Sharing(StrEnum):
    # Uses its own blocks only.
    NONE = "none"
    # Also uses public blocks, and those that `selective` lends.
    READ = "read"
    # Its suggestions are also trusted, and `selective` may lend its blocks.
    FULL = "full"


class Action(StrEnum):
    """What a request is for. A publisher's is for more than an answer only if it says so."""

    SERVE = "serve"
    PUBLISH = "publish"
    UNPUBLISH = "unpublish"


class Requester(NamedTuple):
    """A cache scope: the requests that reuse each other's blocks freely."""

    namespace: Namespace
    # The tenant, or its group. All of its end users have the same.
    sender: bytes
    sharing: Sharing
    action: Action = Action.SERVE
    # Under `share = "preamble"`, `selective` does not see the conversation.
    preamble_only: bool = False
    # Holds the second stretch. It is no scope's own, so no conversation can be reached through it,
    # even by one who copies that into system text. Empty for a scope that has no such stretch.
    common: Namespace = Namespace(b"")
    # The tenant's backend wrote the preamble, and has named the end user that it is sent for.
    shares_preamble: bool = False

    @property
    def salt(self) -> str:
        """Isolates this scope in a cache that knows nothing of namespaces."""
        return self.namespace.hex()

    @property
    def preamble_owner(self) -> Namespace:
        """Who may know of its tools, system text and switches."""
        return self.common if self.shares_preamble else self.namespace

    @property
    def standing(self) -> str:
        """For formats that have one field for both: a publisher's action, or else the sharing."""
        return self.sharing if self.action is Action.SERVE else self.action


def one_off() -> Requester:
    """A scope that no other request has."""
    name = os.urandom(ID_BYTES)
    return Requester(Namespace(name), name, Sharing.NONE)


class Stamp(msgspec.Struct, array_like=True, gc=False):
    """All that the engine half knows of one prompt. With only a requester, all of it is private."""

    requester: Requester
    # The first boundary: this many leading tokens are approved for everyone.
    public_tokens: int = 0
    # The fields up to `policy` are for the usage log and the metrics, and change no hit.
    tenant: str = ""
    request_id: str = ""
    # The catalogue's entry that those tokens are of.
    entry: str = ""
    client_salted: bool = False
    # A later step of a request that has been billed, such as a beam search.
    follow_up: bool = False
    # Part of the start-up proof, which must see its true hits and is not billed.
    self_test: bool = False
    # What applies past the public tokens.
    policy: PolicyName = PolicyName.ISOLATE
    # Known only where the rule, `selective` or the trace needs it.
    preamble_tokens: int = 0
    # The second boundary: tokens before it that are not public are common to the tenant.
    common_tokens: int = 0
    # The rest is for the pool, and changes only how long blocks stay. This is the tenant's
    # `sender`, also for a request that has a scope of its own.
    holder: bytes = b""
    # Guests, who may have any number of accounts, share one tenant's part of the pool.
    is_guest: bool = True
    # The server's own request for a pinned entry gives the pin's name.
    pin: str = ""

    def __repr__(self) -> str:
        """A namespace must not reach a log."""
        return "Stamp(...)"


class Placement(msgspec.Struct, frozen=True, gc=False):
    """Where a prompt's blocks live."""

    # Each namespace holds the blocks from the end of the grant before it up to this number.
    grants: Sequence[tuple[int, Namespace]]
    # Holds all later blocks, generated ones too.
    rest: Namespace

    def spans(self, blocks: int) -> list[tuple[int, int, Namespace]]:
        """(start, stop, namespace) for the first `blocks` blocks."""
        spans, start = [], 0
        for stop, namespace in (*self.grants, (blocks, self.rest)):
            if stop > blocks:
                stop = blocks
            if stop > start:
                spans.append((start, stop, namespace))
                start = stop
        return spans


def decide(
    requester: Requester,
    policy: PolicyName,
    approved_tokens: int,
    may_be_denied: bool,
    preamble_tokens: int = 0,
    tenant_tokens: int = 0,
) -> Stamp:
    """`tenant_tokens` are approved for this tenant alone, so no policy may lend them.

    `may_be_denied` is true while the catalogue holds any denial, or cannot be read.
    """
    common = max(tenant_tokens, preamble_tokens if requester.shares_preamble else 0)
    stamp = Stamp(requester, preamble_tokens=preamble_tokens)
    stamp.common_tokens = common if requester.common else 0
    if requester.sharing is not Sharing.NONE:
        stamp.public_tokens = approved_tokens
        if not (may_be_denied or tenant_tokens) and requester.action is Action.SERVE:
            stamp.policy = policy
    return stamp


def place(stamp: Stamp, block_tokens: int, lent: Sequence[tuple[int, Namespace]] = ()) -> Placement:
    """Only whole blocks are shared, so none of those holds a token from past its boundary."""
    if stamp.policy is PolicyName.OPEN:
        return Placement((), PUBLIC)
    public, common = stamp.public_tokens // block_tokens, stamp.common_tokens // block_tokens
    grants = [(public, PUBLIC), *lent] if public else [*lent]
    if common > public:
        grants.append((common, stamp.requester.common))
    return Placement(grants, stamp.requester.namespace)
