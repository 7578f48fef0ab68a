"""From a key to a principal, and from a principal to a cache scope."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, cast

from prefixwall.config.adapters import Grant, SpeltOut, owner_name
from prefixwall.config.keys import Role
from prefixwall.config.schema import SCOPES, Config, Tenant, TenantRules
from prefixwall.config.secret import Secret
from prefixwall.core.rule import ID_BYTES, Namespace, Requester, Sharing, one_off
from prefixwall.tenants.authenticators.api_keys import ApiKeys
from prefixwall.tenants.authenticators.base import Authenticator, CannotCheckError
from prefixwall.tenants.authenticators.key_sets import KeySets
from prefixwall.tenants.authenticators.token_claims import TokenHolder
from prefixwall.tenants.authenticators.tokens import Tokens, contains_token
from prefixwall.tenants.principals import Principal
from prefixwall.tenants.stored.rows import StoredTenant

if TYPE_CHECKING:
    from prefixwall.tenants.stored.copy import TenantCopy

_SHARING_STRICTEST_FIRST = ("none", "read", "full")
_MAX_NAME_CHARACTERS = 128
_CACHED_SEEDS = 4096


class Directory:
    """A name that the config lists is that tenant, whatever `stored`, the database, says of it."""

    def __init__(
        self,
        config: Config,
        secret: Secret,
        key_sets: KeySets | None = None,
        stored: "TenantCopy | None" = None,
    ) -> None:
        self.config = config
        self.stored = stored
        self.secret = secret
        # Most requests need one of these, and a tenant's is always the same.
        self._moved = functools.lru_cache(_CACHED_SEEDS)(secret.derive)
        self._tenants = self._listed_tenants()
        self._ids_in_file = {tenant.id for tenant in config.tenants.values() if tenant.id}
        self.api_keys = ApiKeys(
            {
                key: self._tenants[name] if role is Role.TENANT else self.staff(role, name)
                for role, name, holder in config.holders()
                for key in holder.keys
            },
            stored,
            self._stored_key_holder,
        )
        self._authenticators: tuple[Authenticator, ...] = (self.api_keys,)
        self.key_sets = key_sets or KeySets(config, Path())
        self._tiers = config.tier_rules()
        self._spelt_out = SpeltOut()
        for rules in (config.defaults, *config.tenants.values(), *self._tiers.values()):
            self._spelt_out.add(rules.adapters)
        if config.issuers:
            tokens = Tokens(config, self.key_sets, self._token_tenant, self._rotations)
            self._authenticators += (tokens,)
        # Each is derived at its first request, and again once its row has changed.
        self._stored_tenants: dict[str, tuple[StoredTenant, Principal]] = {}

    @property
    def readiness_fault(self) -> str:
        """Why this process should be sent no requests, or ""."""
        is_ready = self.stored is None or self.stored.follower.honours_keys
        return "" if is_ready else "This process cannot tell which keys have been revoked."

    async def authenticate(self, credential: str) -> Principal | None:
        # A token's tenant may have been rotated in the database.
        is_settled = not self.stored or (self.stored.is_complete and self.stored.follower.is_fresh)
        unchecked: CannotCheckError | None = None
        for authenticator in self._authenticators:
            try:
                if holder := await authenticator.authenticate(credential):
                    return holder if is_settled or not holder.tier else self._without_cache(holder)
            except CannotCheckError as error:
                unchecked = error
        if unchecked:
            raise unchecked
        return None

    def listed(self, name: str) -> Principal | None:
        """The tenant of this name in the config or, failing that, in the database."""
        if name in self._tenants:
            return self._tenants[name]
        row = self.stored.by_name.get(name) if self.stored else None
        return self._stored_tenant(row) if row and row.is_listed else None

    def is_credential(self, text: str) -> bool:
        """Whether it must be kept from logs and upstreams. A token need not be valid for that."""
        return bool(self.api_keys.holder_of(text) or (self.config.issuers and contains_token(text)))

    def rules_now(self, name: str, tier: str, gateway: str) -> TenantRules | None:
        """Of the tenant whose `Principal` had these fields. None if it has been removed."""
        if tier:
            return self._tiers.get(tier)
        if gateway in self.config.gateways:
            return self._behind_gateway(gateway, name).rules
        listed = None if gateway else self.listed(name)
        return listed.rules if listed else None

    def staff(self, role: Role, name: str) -> Principal:
        """A principal that is no tenant."""
        identity = self.secret.derive("staff", role, name)
        grant = Grant("", ("*",) if role in (Role.OPERATOR, Role.PUBLISHER) else ())
        return Principal(role, name, identity, identity, identity[:ID_BYTES], grants=(grant,))

    def is_public_adapter(self, adapter: str) -> bool:
        return Grant("", self.config.public_adapters).covers(adapter)

    def may_use(self, principal: Principal, adapter: str) -> bool:
        """It reads only names, so it cannot tell whether the adapter exists."""
        is_granted = all(grant.covers(adapter) for grant in self.grants_of(principal))
        return is_granted or self.is_public_adapter(adapter)

    def grants_of(self, principal: Principal) -> Iterator[Grant]:
        for grant in principal.grants:
            taken = grant.taken + self._spelt_out.beside(grant.owner)
            if stored := self.stored:
                # Until all of the database has been read, a tenant there may have spelt out any.
                is_known = stored.is_complete or principal.name in self._tenants
                taken += stored.spelt_out.beside(grant.owner) if is_known else ("*",)
            yield grant._replace(taken=taken)

    def behind_gateway(self, gateway: Principal, name: str) -> Principal:
        return self._unless_in_doubt(name, lambda: self._behind_gateway(gateway.name, name))

    def _behind_gateway(self, gateway: str, name: str) -> Principal:
        namesake, rules = self.listed(name), self.config.defaults
        listed = cast(Tenant, namesake.rules) if namesake else None
        if namesake and listed and listed.is_reached_through(gateway):
            return namesake
        identity = self.secret.derive("unlisted tenant", gateway, name, *self._rotations(name))
        # The bare name is its own only if it can mean nobody else.
        owner = f"{name}~{gateway}" if namesake or len(self.config.gateways) > 1 else name
        unlisted = replace(self._tenant(name, identity, identity, rules, owner), gateway=gateway)
        if namesake is None or listed is None:
            return unlisted
        # It may be the listed tenant after all, so it counts as that, and gets no looser rules.
        stricter: dict[str, str] = {
            "sharing": min(rules.sharing, listed.sharing, key=_SHARING_STRICTEST_FIRST.index),
            "scope": min(rules.scope, listed.scope, key=SCOPES.index),
        }
        if self.honours_salt(namesake) and not self.honours_salt(unlisted):
            stricter["client_salt"] = "subdivide"
        if self.is_preamble_only(listed):
            stricter["share"] = "preamble"
        rules = rules.model_copy(update=stricter)
        return replace(
            unlisted,
            sender=namesake.sender,
            counted_as=namesake.counted_as,
            rules=rules,
            is_guest=unlisted.is_guest or namesake.is_guest,
        )

    def narrowed(self, tenant: Principal, sharing: str, owner: str, scope: str) -> Principal:
        """A part of `tenant` with the stricter of two sharing levels."""
        sharing = min(sharing, tenant.rules.sharing, key=_SHARING_STRICTEST_FIRST.index)
        return replace(
            tenant,
            identity=self.secret.derive("narrowed owner", tenant.identity, owner),
            namespace_seed=self.secret.derive(
                "narrowed", tenant.namespace_seed, scope, str(sharing == "none")
            ),
            rules=tenant.rules.model_copy(update={"sharing": sharing}),
        )

    def with_colleagues(self, tenant: Principal, scope: str, common: str) -> Principal:
        """Under the stricter of two scopes. Call it before `narrowed`, which would hide them."""
        rules = tenant.rules.model_copy(
            update={"scope": min(scope, tenant.rules.scope, key=SCOPES.index)}
        )
        seed = self.secret.derive("colleagues", tenant.namespace_seed, common)
        return replace(tenant, common_seed=seed, rules=rules)

    def limited_to_preamble(self, tenant: Principal) -> Principal:
        return replace(tenant, rules=tenant.rules.model_copy(update={"share": "preamble"}))

    def requester(
        self, principal: Principal, user: str | None = None, client_salt: str | None = None
    ) -> Requester:
        """The cache scope of one request. `user` and `client_salt` can only subdivide it."""
        rules, user = principal.rules, principal.user or user
        if principal.role is Role.PUBLISHER:
            return one_off()._replace(sharing=Sharing.READ)
        if rules.scope == "request":
            return one_off()
        seed, sharing = principal.namespace_seed, Sharing(rules.sharing)
        preamble_only = self.is_preamble_only(rules) and sharing is not Sharing.NONE
        # An edit that shares less must leave the earlier namespace behind. Its blocks may have been
        # lent, or hold users' conversations.
        moves = ["unshared"] * (sharing is Sharing.NONE) + ["preamble only"] * preamble_only
        common = self._moved("common", principal.common_seed or seed, *moves)
        for move in moves + ["pooled"] * (rules.scope == "pooled"):
            seed = self._moved(move, seed)
        if user and rules.scope != "pooled":
            seed = self.secret.derive("user", seed, principal.identity, user)
        if client_salt and self.honours_salt(principal):
            seed = self.secret.derive("client salt", seed, client_salt)
            common = self.secret.derive("client salt", common, client_salt)
            sharing, preamble_only = Sharing.NONE, False
        requester = Requester(
            Namespace(seed[:ID_BYTES]),
            principal.sender,
            sharing,
            preamble_only=preamble_only,
            common=Namespace(common[:ID_BYTES]),
            shares_preamble=bool(user) and rules.scope == "tenant",
        )
        if rules.scope == "user" and not user:
            # It could be any user's request, so it gets a namespace of its own. It may still read
            # what is shared.
            sharing, nobody = Sharing.READ if sharing is Sharing.FULL else sharing, one_off()
            return requester._replace(
                namespace=nobody.namespace, sender=nobody.sender, sharing=sharing
            )
        return requester

    def is_preamble_only(self, rules: TenantRules) -> bool:
        return (rules.share or self.config.share) == "preamble"

    def counted_names(self) -> set[str]:
        """What the catalogue counts the listed tenants under."""
        return {each.counted_as for each in self._tenants.values() if _is_counted(each.rules)}

    def is_counted_as_itself(self, name: str) -> bool:
        tenant = self.listed(name)
        return tenant is not None and tenant.counted_as == name and _is_counted(tenant.rules)

    def honours_salt(self, principal: Principal) -> bool:
        return (principal.rules.client_salt or self.config.client_salt) == "subdivide"

    def _listed_tenants(self) -> dict[str, Principal]:
        tenants = self.config.tenants
        identities = {name: self._identity(name, tenant) for name, tenant in tenants.items()}
        members: dict[str | None, list[bytes]] = defaultdict(list)
        for name, tenant in tenants.items():
            members[tenant.group].append(identities[name])
        # A group's seed comes from its members, not its name. So a tenant that leaves can no longer
        # reach the group's cache, and a new group with an old name starts empty.
        groups = {
            group: self.secret.derive("group", *sorted(ids)) for group, ids in members.items()
        }
        return {
            name: self._tenant(
                name,
                identities[name],
                groups[tenant.group] if tenant.group else identities[name],
                tenant,
            )
            for name, tenant in tenants.items()
        }

    def _stored_key_holder(self, row: StoredTenant) -> Principal | None:
        if row.name in self._tenants:
            return None
        tenant = self._stored_tenant(row)
        return (
            tenant if self.stored and self.stored.follower.is_fresh else self._without_cache(tenant)
        )

    def _stored_tenant(self, row: StoredTenant) -> Principal:
        known = self._stored_tenants.get(row.name)
        if known is None or known[0] is not row:
            table = row.table.model_copy(update={"id": row.id, "keys": tuple(row.keys[:1])})
            identity = self._identity(row.name, table)
            seed = self.secret.derive("stored group", row.group_id) if row.group_id else identity
            # `row.table` is one object for all tenants with the same rules.
            tenant = replace(self._tenant(row.name, identity, seed, table), rules=row.table)
            if row.id in self._ids_in_file:
                # A table of another name has copied its id, so the two would have one cache.
                tenant = self._without_cache(tenant)
            known = self._stored_tenants[row.name] = row, tenant
        return known[1]

    def _rotations(self, name: str) -> tuple[str, ...]:
        """What has changed the namespace of a tenant that has no table."""
        row = self.stored.by_name.get(name) if self.stored else None
        return tuple(filter(None, (self.config.rotations.get(name), row.rotation if row else None)))

    def is_in_doubt(self, name: str) -> bool:
        """Whether the database may have stricter rules or a newer namespace for this name."""
        if (stored := self.stored) is None or name in self._tenants:
            return False
        return not stored.follower.is_fresh or not (stored.is_complete or name in stored.by_name)

    def _unless_in_doubt(self, name: str, find: Callable[[], Principal]) -> Principal:
        # Asked first, since the copy of the database may become complete at any moment.
        return self._without_cache(find()) if self.is_in_doubt(name) else find()

    def _without_cache(self, tenant: Principal) -> Principal:
        """It is served, but reaches nothing that was cached or stored for it."""
        rules = tenant.rules.model_copy(update={"scope": "request"})
        return replace(
            tenant, identity=self.secret.derive("in doubt", tenant.identity), rules=rules
        )

    def _tenant(
        self, name: str, identity: bytes, seed: bytes, rules: TenantRules, owner: str = ""
    ) -> Principal:
        group = rules.group if isinstance(rules, Tenant) else None
        counted_as = counted_name(name, group)
        sender = sender_of(self.secret, counted_as)
        grants = (Grant(owner or name, self.config.adapters_under(rules)),)
        fields = Role.TENANT, name, identity, seed, sender, rules, counted_as
        return Principal(*fields, grants=grants, is_guest=rules.sharing == "read")

    def _token_tenant(self, holder: TokenHolder, rotation: tuple[str, ...]) -> Principal:
        seed = self.secret.derive("token tenant", holder.name, *rotation)
        alias, rules = holder.alias(self.secret), self._tiers[holder.tier]
        tenant = self._tenant(alias, seed, seed, rules, owner_name(holder.name))
        # End users hold their own tokens, so each owns its stored responses under any scope.
        identity = self.secret.derive("token user", seed, holder.user) if holder.user else seed
        return replace(
            tenant, name=holder.name, identity=identity, user=holder.user, tier=holder.tier
        )

    def _identity(self, name: str, tenant: Tenant) -> bytes:
        if tenant.id:
            return self.secret.derive("tenant", tenant.id)
        # A table written by hand may have no id. Its first key is random too, and stands in.
        return self.secret.derive("tenant without id", name, *tenant.keys[:1])


def counted_name(name: str, group: str | None) -> str:
    return f"group:{group}"[:_MAX_NAME_CHARACTERS] if group else name


def sender_of(secret: Secret, counted_as: str) -> bytes:
    """By name alone, so that a rotation keeps it. Traces hold it, so its label cannot change."""
    return secret.derive("voter", "tenant", counted_as)[:ID_BYTES]


def _is_counted(rules: TenantRules) -> bool:
    return rules.sharing != "none" and rules.scope != "request"
