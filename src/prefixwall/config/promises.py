"""What each policy promises, in one line for the log, `check` and reports."""

from collections.abc import Iterable

from prefixwall.config.schema import Config, TenantRules
from prefixwall.core.rule import PolicyName

POOLING = "Where a tenant's users may learn of each other's prompts, set scope = \"pooled\"."
SALT_COST = (
    "A salt covers a whole prompt, so a tenant's tools and system text are computed again for each "
    f"end user that it names. {POOLING}"
)


def promise(policy: PolicyName, theta: float | None = None) -> str:
    if policy is PolicyName.OPEN:
        return "policy open: NO PROTECTION. Any tenant can test guesses about another's prompts."
    if policy is PolicyName.ISOLATE:
        return (
            "policy isolate: tenants share the prefixes that the operator has approved or "
            "published and nothing else, whatever the number of accounts."
        )
    suspension = "" if theta is None else " Nothing is promised while the Activator suspends it."
    return (
        "policy selective: one wrong guess ends sharing at that point; a prompt's first block, "
        f"a right first guess and planted guesses are NOT protected.{suspension}"
    )


def promise_of(config: Config, has_database: bool) -> str:
    line = promise(config.policy, config.theta)
    if config.policy is PolicyName.SELECTIVE and not _shares_conversations(config, has_database):
        line += " Conversations are never shared, only system text and tools."
        if has_database:
            line += ' A tenant in the database can opt out of that, with share = "prompt".'
    return line


def has_common_preambles(config: Config, stored: Iterable[TenantRules]) -> bool:
    """Whether any tenant's users would share a preamble, on an engine that can split a prompt."""
    tables = [*config.tenants.values(), *([config.defaults] if config.gateways else [])]
    return any(each.scope == "tenant" for each in (*tables, *config.tier_rules().values(), *stored))


def _shares_conversations(config: Config, has_database: bool) -> bool:
    """Whether any tenant has `share = "prompt"`. A database's are taken to follow the file."""
    tables = [*config.tenants.values(), *([config.defaults] if config.gateways else [])]
    tables += config.tier_rules().values()
    shares = {table.share or config.share for table in tables}
    if has_database or not shares:
        shares.add(config.share)
    return "prompt" in shares
