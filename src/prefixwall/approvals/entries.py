"""What the catalogue holds, as the operator sees it."""

from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import NamedTuple

from prefixwall.approvals.text import Text

# The catalogue's own unit, whatever an engine's block size is.
BLOCK_TOKENS = 16
# The actions on record for a denial that was made from a request body, and for the withdrawals of
# a publisher and of `apply`.
DENY_BODY, UNPUBLISH, PRUNE = "deny body", "unpublish", "prune"
PIN, UNPIN = "pin", "unpin"
# An audit begins its system text with this, and no such text is counted.
AUDIT_LABEL = "prefixwall audit:"


class State(StrEnum):
    SUGGESTED = "suggested"
    APPROVED = "approved"
    DENIED = "denied"
    # Taken back while a config lists it under `publish`.
    WITHDRAWN = "withdrawn"


class Owner(StrEnum):
    """What made an entry public."""

    REVIEW = "review"
    PUBLISHER = "publisher"
    APPLY = "apply"
    CONFIG = "config"


class Pin(StrEnum):
    """What has become of a pin."""

    UNCONFIRMED = "unconfirmed"
    HELD = "held"
    FAILED = "failed"


class Model(NamedTuple):
    """Equal tokens mean equal text only within one of these."""

    name: str
    # The name of a LoRA adapter, or "" for the base model.
    adapter: str
    # A fingerprint of the vocabulary.
    tokenizer: str


class Divergence(NamedTuple):
    """After this many tokens, this many tenants' preambles end or go another way."""

    tokens: int
    tenants: int


@dataclass(frozen=True)
class Entry:
    id: str
    state: State
    # The model that its tokens were counted with.
    model: Model
    tokens: int
    # The longest other entry that this one begins with.
    parent: str | None = None
    # How many tenants have lately sent all of it as a preamble, and how many of those are trusted.
    tenants: int = 0
    trusted_tenants: int = 0
    # Prompt tokens that an approved entry has saved, against a salt for each tenant. For any other,
    # those that sharing it would have saved, beyond the tenants' own caches and approved entries.
    saved_tokens: int = 0
    # In order of position, up to and including the entry's end.
    divergences: tuple[Divergence, ...] = ()
    # A token entry whose model is now served with another tokenizer.
    is_outdated: bool = False
    # Written by tenants, one piece for each block. Empty unless asked for, or if none is stored.
    text: tuple[str, ...] = field(default=(), repr=False)
    # A denied entry that begins as this one does, past what is public, and for how many tokens.
    denial: tuple[str, int] | None = None
    # None unless asked for, and for a denial or a token entry.
    source: Text | None = field(default=None, repr=False)
    # It stands for one model's tokens, and follows no change of date, name or template.
    is_token_entry: bool = False
    # If not, `tokens` is an estimate, as no server has rendered it yet.
    is_measured: bool = True
    name: str = ""
    owner: Owner | None = None
    # Patterns for the models and adapters that it is limited to.
    only: tuple[str, ...] = ()
    # The one tenant that it is for, or "".
    tenant: str = ""
    # Why an approved entry has stopped matching.
    stopped: str = ""
    last_matched: datetime | None = None
    pin: Pin | None = None
    # Why its pin has failed.
    pin_fault: str = ""


class Decision(NamedTuple):
    entry: str
    # "approve", "withdraw", "deny", "deny body", "publish", "unpublish", "apply", "prune", "pin"
    # or "unpin".
    action: str
    by: str
    time: datetime


@dataclass(frozen=True)
class Change:
    """What a decision did."""

    # The entry that was decided on. A shorter cut has an id of its own.
    id: str
    tokens: int
    # False if the entry was in that state already.
    changed: bool
    # How many of its leading tokens are public afterwards, through any approved entry.
    public_tokens: int
    # Entries that a denial took with it, because they begin with the denied one.
    also_denied: tuple[str, ...] = ()
    # Other approved entries that may keep some of it public, or beyond its limit.
    overlaps: tuple[str, ...] = ()
    # If it is one tenant's entry, the figures are of that tenant's entries.
    tenant: str = ""
