"""What the API half tells the engine half of its config. The engine half reads no file."""

from dataclasses import dataclass, field

from prefixwall.core.rule import PolicyName


@dataclass(frozen=True)
class SelectiveSettings:
    window_seconds: float = 24 * 3600
    # The ledger has this many shares, each of this size.
    max_tenants: int = 1024
    tenant_bytes: int = 2 * 2**20
    # The Activator is off without a theta.
    theta: float | None = None
    activator_window: float = 60
    activator_samples: int = 30


@dataclass(frozen=True)
class PoolSettings:
    # At 0, blocks go by age alone.
    hold_seconds: float = 120
    ttl_seconds: float | None = None
    pinned_share: float = 0.1


@dataclass(frozen=True)
class EngineSettings:
    stamp_key: bytes = field(repr=False)
    block_key: bytes = field(repr=False)
    policy: PolicyName = PolicyName.ISOLATE
    selective: SelectiveSettings = SelectiveSettings()
    pool: PoolSettings = PoolSettings()
    # Set when an owner's rules have just been tightened. See paper/owners.py.
    stops_lending: bool = False
    # Absolute paths, or "" for none.
    usage_log: str = ""
    trace: str = ""
    # Usage fields show only what a tenant would have reused on its own.
    shows_own_hits: bool = False
