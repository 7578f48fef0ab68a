"""From a key to a principal, and from a principal to a cache scope."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from prefixwall.identity.config import Config, Tenant, TenantRules
from prefixwall.identity.keys import Role, digest
from prefixwall.identity.secret import Secret
from prefixwall.identity.stamps import Stamper, one_off
from prefixwall.policy.model import ID_BYTES, Namespace, Requester, Sharing, Voter


@dataclass(frozen=True)
class Principal:
    role: Role
    name: str
    # Of the principal itself, where a group's tenants share `cache`. Both change on rotation.
    identity: bytes = field(repr=False)
    cache: bytes = field(repr=False)
    voter: Voter = field(repr=False)
    rules: TenantRules = field(default_factory=lambda: TenantRules(scope="request"))


class Directory:
    def __init__(self, config: Config, secret: Secret) -> None:
        self.config = config
        self.secret = secret
        self.stamper = Stamper(secret.derive("stamp key"))
        self._tenants = self._listed_tenants()
        self._by_digest = {
            key: self._tenants[name] if role is Role.TENANT else self.staff(role, name)
            for role, name, holder in config.holders()
            for key in holder.keys
        }

    def authenticate(self, key: str) -> Principal | None:
        return self._by_digest.get(digest(key))

    def staff(self, role: Role, name: str) -> Principal:
        """A principal that is no tenant."""
        identity = self.secret.derive("staff", role, name)
        return Principal(role, name, identity, identity, Voter(identity[:ID_BYTES]))

    def behind_gateway(self, gateway: Principal, name: str) -> Principal:
        if listed := self._tenants.get(name):
            return listed
        identity = self.secret.derive("unlisted tenant", gateway.name, name)
        voter = self._voter("unlisted tenant", gateway.name, name)
        return Principal(Role.TENANT, name, identity, identity, voter, self.config.defaults)

    def narrowed(self, tenant: Principal, sharing: str, owner: str, scope: str) -> Principal:
        """A part of `tenant` with the same one vote, and the stricter of two sharing levels."""
        sharing = min(sharing, tenant.rules.sharing, key=("none", "read", "full").index)
        return replace(
            tenant,
            identity=self.secret.derive("narrowed owner", tenant.identity, owner),
            cache=self.secret.derive("narrowed", tenant.cache, scope, str(sharing == "none")),
            rules=tenant.rules.model_copy(update={"sharing": sharing}),
        )

    def requester(
        self, principal: Principal, user: str | None = None, client_salt: str | None = None
    ) -> Requester:
        """The cache scope of one request. `user` and `client_salt` can only subdivide it."""
        rules = principal.rules
        if principal.role is Role.PUBLISHER:
            return one_off()._replace(sharing=Sharing.PUBLISH)
        if rules.scope == "request" or (rules.scope == "user" and not user):
            return one_off()
        cache, sharing = principal.cache, Sharing(rules.sharing)
        if user and rules.scope == "user":
            cache = self.secret.derive("user", cache, principal.identity, user)
        if client_salt and self.honours_salt(principal):
            cache, sharing = self.secret.derive("client salt", cache, client_salt), Sharing.NONE
        return Requester(Namespace(cache[:ID_BYTES]), principal.voter, sharing)

    def honours_salt(self, principal: Principal) -> bool:
        return (principal.rules.client_salt or self.config.client_salt) == "subdivide"

    def _listed_tenants(self) -> dict[str, Principal]:
        tenants = self.config.tenants
        identities = {name: self._identity(name, tenant) for name, tenant in tenants.items()}
        members: dict[str | None, list[bytes]] = defaultdict(list)
        for name, tenant in tenants.items():
            members[tenant.group].append(identities[name])
        # Built on the members, so that one who leaves, or a reused name, inherits nothing.
        groups = {
            group: self.secret.derive("group", *sorted(ids)) for group, ids in members.items()
        }
        return {
            name: Principal(
                Role.TENANT,
                name,
                identities[name],
                groups[tenant.group] if tenant.group else identities[name],
                self._voter("group", tenant.group) if tenant.group else self._voter("tenant", name),
                tenant,
            )
            for name, tenant in tenants.items()
        }

    def _identity(self, name: str, tenant: Tenant) -> bytes:
        if tenant.id:
            return self.secret.derive("tenant", tenant.id)
        # A table written by hand may have no id. Its first key is as random.
        return self.secret.derive("tenant without id", name, *tenant.keys[:1])

    def _voter(self, *name: str) -> Voter:
        """By name, not id: rotating a namespace must not hand out a second vote."""
        return Voter(self.secret.derive("voter", *name)[:ID_BYTES])
