"""The shape of prefixwall.toml. docs/reference.md describes each key."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    model_validator,
)

from prefixwall.config.adapters import OWN_FOLDER, TENANT, check_pattern
from prefixwall.config.database import check_database_url
from prefixwall.config.issuers import (
    check_issuer,
    check_key_url,
    required_claims,
    split_tenant_name,
    tenant_name,
    tier_id,
)
from prefixwall.config.keys import Role
from prefixwall.config.upstream import Upstream
from prefixwall.core.rule import PolicyName
from prefixwall.core.settings import PoolSettings, SelectiveSettings

NAME_RULE = "1 to 128 letters, digits and . _ - @ : + |, starting with a letter or digit"
NAME_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._@:+|-]{0,127}")
DEFAULT_TENANT_HEADER = "x-prefixwall-tenant"
# The throw-away tenants of the start-up proof need ledger shares too.
SELF_TEST_TENANTS = 2

MOST_SUGGEST_AFTER = 50
# Strictest first.
SCOPES = ("request", "user", "tenant", "pooled")

_MIN_TENANT_BYTES = 4096
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SELECTIVE, _POOL = SelectiveSettings(), PoolSettings()


def duration_seconds(text: str) -> float:
    if match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([smhd])\s*", text.lower()):
        return float(match[1]) * _SECONDS[match[2]]
    raise ValueError('not a duration. Write a number and s, m, h or d, such as "24h"')


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _seconds(value: object) -> object:
    return duration_seconds(value) if isinstance(value, str) else value


def _name(value: str) -> str:
    if not NAME_PATTERN.fullmatch(value):
        raise ValueError(f"not a valid name. Use {NAME_RULE}")
    return value


def _rotated_name(value: str) -> str:
    if not (parts := split_tenant_name(value)):
        return _name(value)
    if value != tenant_name(*parts):
        raise ValueError(f"a token's tenant is spelled as in the logs. Write {tenant_name(*parts)}")
    return value


def _claim_path(value: object) -> object:
    """A string is one claim's whole name, whatever dots or slashes it has."""
    path = [value] if isinstance(value, str) else value
    if not (
        isinstance(path, list | tuple) and path and all(isinstance(p, str) and p for p in path)
    ):
        raise ValueError(
            'not a claim. Write its name, or a nested one as a list, such as ["org", "id"]'
        )
    return path


def _digest(value: str) -> str:
    if not re.fullmatch(r"sha256:[0-9a-f]{64}", value):
        raise ValueError(
            'not a key digest ("sha256:" and 64 hex digits). Keys themselves never go in this '
            "file; add one with `prefixwall keys add`"
        )
    return value


def _public_pattern(value: str) -> str:
    if TENANT in value:
        raise ValueError(f"{TENANT} has no meaning here. Use it in `adapters`")
    return check_pattern(value)


def _route(value: str) -> str:
    if not re.fullmatch(r"[A-Z]+ /\S*", value):
        raise ValueError('not a route. Write a method and a path, such as "POST /v1/custom"')
    return value


AnyCase = BeforeValidator(_lower)
Name = Annotated[str, AfterValidator(_name)]
Digest = Annotated[str, AnyCase, AfterValidator(_digest)]
Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0, allow_inf_nan=False)]
Pause = Annotated[float, BeforeValidator(_seconds), Field(ge=0, allow_inf_nan=False)]
ClientSalt = Annotated[Literal["subdivide", "ignore"], AnyCase]
Share = Annotated[Literal["prompt", "preamble"], AnyCase]
CacheScope = Annotated[Literal["tenant", "user", "pooled", "request"], AnyCase]
SharingLevel = Annotated[Literal["full", "read", "none"], AnyCase]
ClaimPath = Annotated[tuple[str, ...], BeforeValidator(_claim_path)]
RequiredClaims = Annotated[dict[tuple[str, ...], frozenset[str]], BeforeValidator(required_claims)]
AdapterPatterns = tuple[Annotated[str, AfterValidator(check_pattern)], ...]
RotatedName = Annotated[str, AfterValidator(_rotated_name)]
SteeringField = Literal[
    "data_parallel_rank",
    "ec_transfer_params",
    "kv_hints",
    "kv_transfer_params",
    "priority",
    "session_id",
    "vllm_xargs",
]


class ConfigTable(BaseModel):
    # Errors must not quote their input: it may be an API key pasted in the wrong place.
    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)


class KeyHolder(ConfigTable):
    keys: tuple[Digest, ...] = ()


class TrustedGateway(KeyHolder):
    header: Annotated[str, AnyCase, Field(pattern=r"^[a-z0-9-]+$")] = DEFAULT_TENANT_HEADER


class TenantRules(ConfigTable):
    scope: CacheScope = "tenant"
    sharing: SharingLevel = "full"
    client_salt: ClientSalt | None = None
    share: Share | None = None
    # None means those of `[defaults]`.
    adapters: AdapterPatterns | None = None

    @property
    def is_trusted(self) -> bool:
        return self.sharing == "full" and self.scope != "request"


class Tenant(KeyHolder, TenantRules):
    id: Annotated[str, Field(min_length=8)] | None = None
    group: Name | None = None
    # The gateways that may act as this tenant. None means all of them.
    gateways: tuple[Name, ...] | None = None

    def is_reached_through(self, gateway: str) -> bool:
        return self.gateways is None or gateway in self.gateways


class Tier(ConfigTable):
    """The keys of `TenantRules`. Those that it leaves out come from `Issuer.rules`."""

    scope: CacheScope | None = None
    sharing: SharingLevel | None = None
    client_salt: ClientSalt | None = None
    share: Share | None = None
    adapters: AdapterPatterns | None = None


class Issuer(Tier):
    """A signer of tokens. Its own rules are for tokens that name none of its tiers."""

    issuer: Annotated[str, AfterValidator(check_issuer)]
    audience: Annotated[str, Field(min_length=1)]
    audience_claim: ClaimPath = ("aud",)
    require: RequiredClaims = Field(default_factory=dict)
    tenant_claim: ClaimPath
    user_claim: ClaimPath | None = None
    tier_claim: ClaimPath | None = None
    tiers: dict[Annotated[str, Field(min_length=1, max_length=128)], Tier] = Field(
        default_factory=dict
    )
    jwks_url: Annotated[str, AfterValidator(check_key_url)] | None = None
    jwks_file: Path | None = None
    ca_file: Path | None = None
    bearer_file: Path | None = None

    def rules(self, tier: str, defaults: TenantRules) -> TenantRules:
        """From the tier, then this table, then whatever in `[defaults]` is on the strict side."""
        own = self.tiers.get(tier, self)
        scope = "user" if self.user_claim and defaults.scope != "request" else defaults.scope
        sharing = "none" if defaults.sharing == "none" else "read"
        salt = "subdivide" if defaults.client_salt == "subdivide" else None
        share = "preamble" if defaults.share == "preamble" else None
        return TenantRules(
            scope=own.scope or self.scope or scope,
            sharing=own.sharing or self.sharing or sharing,
            client_salt=own.client_salt or self.client_salt or salt,
            share=own.share or self.share or share,
            adapters=self.adapters if own.adapters is None else own.adapters,
        )

    @model_validator(mode="after")
    def _keys_have_one_source(self) -> Self:
        if self.jwks_file and (self.jwks_url or self.ca_file):
            raise ValueError("with jwks_file, nothing is fetched. Remove jwks_url and ca_file")
        if self.bearer_file and not self.jwks_url:
            # A discovery document could send the credential to any host.
            raise ValueError("bearer_file is sent only to jwks_url. Set that too")
        if not self.jwks_file and not self.jwks_url:
            try:
                check_key_url(self.issuer)
            except ValueError as error:
                raise ValueError(f"{error}. Correct issuer, or set jwks_url or jwks_file") from None
        return self

    @model_validator(mode="after")
    def _only_a_named_tier_is_trusted(self) -> Self:
        if self.tiers and not self.tier_claim:
            raise ValueError("has tiers, and no tier_claim to choose among them. Set tier_claim")
        if self.tier_claim and self.sharing == "full":
            raise ValueError(
                'sharing = "full" here would trust tokens of any unknown tier. Move it to the '
                "tiers that you trust"
            )
        return self


class Config(ConfigTable):
    policy: Annotated[PolicyName, AnyCase] = PolicyName.ISOLATE
    secret_file: Path = Path("prefixwall.secret")
    publish: tuple[Path, ...] = ()
    share: Share = "prompt"
    # A URL can hold a password.
    database: Annotated[str, AfterValidator(check_database_url)] | None = Field(None, repr=False)
    # After this long with no read of the database, its keys are refused.
    max_database_outage: Annotated[Duration, Field(ge=1)] = 3600
    suggest_after: Annotated[int, Field(strict=True, ge=2, le=MOST_SUGGEST_AFTER)] = 3

    cache_hold: Pause = _POOL.hold_seconds
    cache_ttl: Annotated[Duration, Field(ge=1)] | None = None
    pinned_share: Annotated[float, Field(strict=True, ge=0, le=0.5)] = _POOL.pinned_share

    window: Duration = _SELECTIVE.window_seconds
    ledger_memory: ByteSize = ByteSize(_SELECTIVE.max_tenants * _SELECTIVE.tenant_bytes)
    ledger_tenants: Annotated[int, Field(strict=True, ge=1)] = _SELECTIVE.max_tenants

    theta: Annotated[float, Field(ge=0, le=1)] | None = None
    activator_window: Duration = _SELECTIVE.activator_window
    activator_samples: Annotated[int, Field(strict=True, ge=5)] = _SELECTIVE.activator_samples

    shadow_trace: Path | None = None
    usage_log: Path | None = None
    cached_tokens: Annotated[Literal["all", "own"], AnyCase] = "all"

    public_adapters: tuple[Annotated[str, AfterValidator(_public_pattern)], ...] = ()
    client_salt: ClientSalt = "subdivide"
    max_body: Annotated[ByteSize, Field(gt=0)] = ByteSize(32 * 2**20)
    allow_fields: frozenset[Annotated[SteeringField, AnyCase]] = frozenset()
    tenant_routes: frozenset[Annotated[str, AfterValidator(_route)]] = frozenset()
    trusted_connectors: frozenset[str] = frozenset()
    # Names of start-up refusals that the operator overrules.
    accept_risks: frozenset[Annotated[str, AnyCase]] = frozenset()

    upstream: Upstream = Upstream()
    defaults: TenantRules = TenantRules()
    tenants: dict[Name, Tenant] = Field(default_factory=dict)
    # For tenants with no table, what `id` is for the others. Written by `rotate`.
    rotations: dict[RotatedName, Annotated[str, Field(min_length=8)]] = Field(default_factory=dict)
    issuers: dict[Name, Issuer] = Field(default_factory=dict)
    gateways: dict[Name, TrustedGateway] = Field(default_factory=dict)
    publishers: dict[Name, KeyHolder] = Field(default_factory=dict)
    operators: dict[Name, KeyHolder] = Field(default_factory=dict)
    scrapers: dict[Name, KeyHolder] = Field(default_factory=dict)

    def holders(self) -> Iterator[tuple[Role, str, KeyHolder]]:
        for role in Role:
            for name, holder in getattr(self, role.table).items():
                yield role, name, holder

    def tier_rules(self) -> dict[str, TenantRules]:
        """All rules that a token can select, by `tier_id`."""
        return {
            tier_id(table.issuer, tier): table.rules(tier, self.defaults)
            for table in self.issuers.values()
            for tier in ("", *table.tiers)
        }

    def adapters_under(self, rules: TenantRules) -> tuple[str, ...]:
        given = self.defaults.adapters if rules.adapters is None else rules.adapters
        return OWN_FOLDER if given is None else given

    def warnings(self) -> Iterator[str]:
        """What is valid, and may not be what the operator meant."""
        unbound = [name for name, tenant in self.tenants.items() if tenant.gateways is None]
        if len(self.gateways) > 1 and unbound:
            yield (
                f"{len(unbound)} of the listed tenants, such as {unbound[0]}, can be named by any "
                "gateway. If two gateways use one name for different customers, those share a "
                'cache. Set gateways = ["NAME"] in each tenant\'s table.'
            )
        for name, tenant in self.tenants.items():
            if unknown := sorted(set(tenant.gateways or ()).difference(self.gateways)):
                yield f"tenants.{name}.gateways: no gateway is named {unknown[0]}."

    def pool_settings(self) -> PoolSettings:
        # `open` is the baseline, so it evicts as the stock engine does.
        hold = 0 if self.policy is PolicyName.OPEN else self.cache_hold
        return PoolSettings(hold, self.cache_ttl, self.pinned_share)

    def selective_settings(self) -> SelectiveSettings:
        shares = self.ledger_tenants + SELF_TEST_TENANTS
        activator = self.theta, self.activator_window, self.activator_samples
        return SelectiveSettings(self.window, shares, self.ledger_memory // shares, *activator)

    @model_validator(mode="after")
    def _each_key_and_id_has_one_holder(self) -> Self:
        holders: dict[str, str] = {}
        for role, name, holder in self.holders():
            here = f"{role.table}.{name}"
            for key in holder.keys:
                if (other := holders.setdefault(key, here)) != here:
                    raise ValueError(
                        f"{here}.keys: one key is also listed under {other}. Remove it from one "
                        "of them, and give that one its own with `prefixwall keys add`"
                    )
            identity = holder.id if isinstance(holder, Tenant) else None
            if identity and (other := holders.setdefault(f"id {identity}", here)) != here:
                raise ValueError(
                    f"{here}.id: {other} has the same id, so they would share a cache. "
                    "Delete this line, or put both in one `group`"
                )
        return self

    @model_validator(mode="after")
    def _each_issuer_has_one_table(self) -> Self:
        tables: dict[str, str] = {}
        for name, table in self.issuers.items():
            if (other := tables.setdefault(table.issuer, name)) != name:
                raise ValueError(
                    f"issuers.{name}.issuer: issuers.{other} has the same, so their tenants could "
                    "not be told apart. Keep one table, and vary the rules with tiers"
                )
        return self

    @model_validator(mode="after")
    def _groups_agree(self) -> Self:
        unshared: dict[str, bool] = {}
        for name, tenant in self.tenants.items():
            none = tenant.sharing == "none"
            if tenant.group and unshared.setdefault(tenant.group, none) != none:
                raise ValueError(
                    f'tenants.{name}.sharing: group "{tenant.group}" has one cache, so set '
                    '`sharing = "none"` for all of its tenants or for none of them'
                )
        return self

    @model_validator(mode="after")
    def _ledger_has_room(self) -> Self:
        if self.selective_settings().tenant_bytes < _MIN_TENANT_BYTES:
            raise ValueError(
                f"ledger_memory: leaves under {_MIN_TENANT_BYTES} bytes for each tenant, too few "
                "for one entry. Raise it, or lower ledger_tenants"
            )
        return self
