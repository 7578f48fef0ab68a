"""The tables. A change here needs a migration in migrations/versions; a test compares the two.

Times are seconds since the epoch. `digests` holds a keyed digest for each block of a prefix, and
`sort_key` a few of them, so that prefixes that begin alike sort together.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    String,
    Table,
)

metadata = MetaData()

# One row.
catalogue = Table(
    "catalogue",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    # The catalogue's own key, encrypted under the deployment secret.
    Column("wrapped_key", LargeBinary, nullable=False),
    # Names that key, which stays the same when the secret changes.
    Column("key_id", String, nullable=False),
    # Raised by every decision, so that replicas read the entries only then.
    Column("revision", BigInteger, nullable=False),
    # Whether the template of the server that started last prints tools before system text.
    Column("tools_first", Boolean),
    # When an operator last asked the servers to measure the suggestions.
    Column("measures_asked", Double),
)

models = Table(
    "models",
    metadata,
    Column("id", String, primary_key=True),
    Column("name", String, nullable=False),
    Column("adapter", String, nullable=False),
    Column("tokenizer", String, nullable=False),
    Column("last_served", Double, nullable=False),
)

entries = Table(
    "entries",
    metadata,
    Column("id", String, primary_key=True),
    # The model that `tokens` were counted with. "" until a server has done that.
    Column("model", String, nullable=False),
    Column("blocks", Integer, nullable=False),
    # "approved", "denied", null, or "withdrawn" for one that a config still lists.
    Column("decision", String),
    Column("suggested", Boolean, nullable=False),
    Column("has_trusted_sender", Boolean, nullable=False),
    Column("last_seen", Double, nullable=False),
    Column("sort_key", LargeBinary, nullable=False),
    Column("digests", LargeBinary, nullable=False),
    # A keyed hash of its text. Null for a *token entry*: one of format 2, whose digests are of one
    # model's tokens, and whose source has not been recovered.
    Column("fingerprint", String),
    # These three are encrypted. A denial has only the outline, and a token entry at most the text
    # that its tokens decode to.
    Column("source", LargeBinary),
    Column("outline", LargeBinary),
    Column("text", LargeBinary),
    # The order of its strands, in `digests` and `marks`.
    Column("tools_first", Boolean),
    Column("tokens", Integer),
    # JSON: the position in its text at which each block of tokens ends.
    Column("marks", String),
    # Why no request can match it.
    Column("fault", String),
    Column("name", String),
    # Patterns for the models and adapters that it is limited to, with spaces between them.
    Column("only_for", String),
    # The one tenant that it is for. Null for everyone.
    Column("tenant", String),
    # What approved it: "review", "publisher" or "apply".
    Column("owner", String),
    # Whether servers are to keep its blocks cached. Then, in JSON, what they last found: until when
    # that stands, and why one of them does not keep it.
    Column("is_pinned", Boolean),
    Column("pin_fault", String),
    # Renewed by each server whose config lists it under `publish`.
    Column("listed_until", Double),
    # When a request with all of its text last got its tokens, and when one last did not.
    Column("last_matched", Double),
    Column("last_missed", Double),
    Index("entries_by_fingerprint", "fingerprint"),
    Index("entries_by_tenant", "tenant"),
    Index("entries_by_sort_key", "sort_key"),
    Index("entries_by_decision", "decision", "id"),
)

decisions = Table(
    "decisions",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("entry", String, nullable=False),
    Column("action", String, nullable=False),
    Column("decided_by", String, nullable=False),
    Column("time", Double, nullable=False),
    Index("decisions_by_entry", "entry"),
)

# A row says that one tenant has sent one preamble. It holds no text and no name.
sightings = Table(
    "sightings",
    metadata,
    Column("id", LargeBinary, primary_key=True),
    Column("sender", LargeBinary, nullable=False),
    Column("is_trusted", Boolean, nullable=False),
    Column("blocks", Integer, nullable=False),
    Column("last_seen", Double, nullable=False),
    # The requests that did not find all of it cached, and the blocks of tokens that they did find.
    Column("misses", BigInteger, nullable=False),
    Column("hit_blocks", BigInteger, nullable=False),
    Column("sort_key", LargeBinary, nullable=False),
    Column("digests", LargeBinary, nullable=False),
    # Keyed digests of its pieces, wherever they lie. See anchors.py. Null in a row of format 2.
    Column("anchors", LargeBinary),
    Index("sightings_by_sort_key", "sort_key"),
    Index("sightings_by_sender", "sender"),
    Index("sightings_by_age", "last_seen", "blocks"),
)

# The prompt tokens that each entry has saved, against a salt for each tenant. Servers add to it.
savings = Table(
    "savings",
    metadata,
    Column("entry", String, primary_key=True),
    Column("tokens", BigInteger, nullable=False),
)

# Every change to a tenant, decision and purge of the last 30 days, in order. Replicas follow it.
changes = Table(
    "changes",
    metadata,
    Column("revision", BigInteger, primary_key=True, autoincrement=False),
    # Random, so that a replica can tell this history from a restored one that is as long.
    Column("token", String, nullable=False),
    Column("action", String, nullable=False),
    # Null unless it concerns one tenant.
    Column("tenant", String),
    Column("changed_by", String, nullable=False),
    Column("time", Double, nullable=False),
    # JSON: what it took away. Null if nothing. See tightenings.py.
    Column("steps", String),
    Index("changes_by_token", "token"),
    Index("changes_by_tenant", "tenant", "revision"),
    Index("changes_by_action", "action", "revision"),
)

# A removed tenant's row stays as long as its change, so that replicas read the removal.
tenants = Table(
    "tenants",
    metadata,
    Column("name", String, primary_key=True),
    # JSON: what its table in the config would hold, but for `id` and `keys`. Null for a name that
    # is not listed, because it was removed or has only been rotated.
    Column("rules", String),
    Column("id", String),
    # Digests, oldest first, with spaces between them.
    Column("key_digests", String, nullable=False),
    Column("group_name", String),
    # Common to a group's members, and new whenever they change.
    Column("group_id", String),
    # For a gateway's or an issuer's tenant of this name, what `id` is for a listed one.
    Column("rotation", String),
    Column("revision", BigInteger, nullable=False),
    Index("tenants_by_id", "id", unique=True),
    Index("tenants_by_group", "group_name"),
    Index("tenants_by_revision", "revision"),
)

# Finds a key's holder, and keeps a key from having two.
tenant_keys = Table(
    "tenant_keys",
    metadata,
    Column("digest", String, primary_key=True),
    Column("tenant", String, nullable=False),
)

# The running servers and gateways, and how far each has followed `changes`.
replicas = Table(
    "replicas",
    metadata,
    Column("name", String, primary_key=True),
    Column("has_cache", Boolean, nullable=False),
    Column("revision", BigInteger, nullable=False),
    # The last purge that it has tried, and why that failed, if it did.
    Column("purged", BigInteger, nullable=False),
    Column("purge_fault", String, nullable=False),
    # The last change that it passed over, because its config file lists that tenant.
    Column("overruled", BigInteger, nullable=False),
    Column("last_seen", Double, nullable=False),
    # Its `max_database_outage`, and its config's hash. Null for a process of an older release.
    Column("outage_seconds", Double),
    Column("config_sha256", String),
    # JSON: what it has done for each recent `forget`.
    Column("receipts", String),
)
