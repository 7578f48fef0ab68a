"""The one who makes a request."""

from dataclasses import dataclass, field

from prefixwall.config.adapters import Grant
from prefixwall.config.keys import Role
from prefixwall.config.schema import TenantRules


@dataclass(frozen=True)
class Principal:
    role: Role
    name: str
    # Its own, even within a group. Changes on rotation. Stored responses belong to it.
    identity: bytes = field(repr=False)
    # What its namespaces are derived from. Common to a group; changes on rotation.
    namespace_seed: bytes = field(repr=False)
    # Common to a group, and unchanged by rotation.
    sender: bytes = field(repr=False)
    # The default is for staff, such as operators: their prompts are never reused.
    rules: TenantRules = field(default_factory=lambda: TenantRules(scope="request"))
    # The name that the catalogue counts it under, and a server behind `prefixwall gateway` knows it
    # by: its own, or its group's.
    counted_as: str = ""
    # The end user that its token names. No request body can name another.
    user: str = field(default="", repr=False)
    # Which of an issuer's rules its token selects, for `Directory.rules_now`.
    tier: str = ""
    # For a tenant that has a cache of its own behind each gateway: the one that named it.
    gateway: str = ""
    # It may use an adapter that is public, or that all of these cover.
    grants: tuple[Grant, ...] = (Grant("", ()),)
    # Set where a gateway has narrowed `namespace_seed` to one user: what its colleagues have too.
    common_seed: bytes = field(default=b"", repr=False)
    # Whether it has `sharing = "read"`, here or at a gateway. No salt of its own can change that.
    is_guest: bool = False

    @property
    def addressee(self) -> str:
        """The name under which it has adapters and entries of its own.

        Staff have none, nor has a tenant that a gateway and this process know by different names.
        """
        owner = self.grants[0].owner
        return owner if all(grant.owner == owner for grant in self.grants) else ""
