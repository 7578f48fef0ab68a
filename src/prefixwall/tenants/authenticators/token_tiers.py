"""Which tier a token gets, when its roles may name several."""

from prefixwall.config.schema import Config, Issuer, TenantRules
from prefixwall.tenants.authenticators.base import CredentialError


def strictest_tier(roles: set[str], table: Issuer, config: Config) -> str:
    """The named tier that allows nothing that another forbids. Empty if none is named."""
    named = sorted(roles.intersection(table.tiers)) or [""]
    allowed = {tier: _allowed(table.rules(tier, config.defaults), config) for tier in named}
    for tier in named:
        if all(allowed[tier] <= other for other in allowed.values()):
            return tier
    raise CredentialError(
        f"The token names the tiers {', '.join(named)}, and none of them is the strictest in every "
        "rule. It needs fewer roles, or one whose tier is."
    )


def _allowed(rules: TenantRules, config: Config) -> set[str]:
    shares = rules.sharing != "none"
    uses = {
        "a cache": True,
        "one preamble for all users": rules.scope in ("tenant", "pooled"),
        "one cache for all users": rules.scope == "pooled",
        "one cache for all salts": (rules.client_salt or config.client_salt) == "ignore",
        "reading": shares,
        "lending": rules.sharing == "full",
        "sharing conversations": shares and (rules.share or config.share) == "prompt",
    }
    of_cache = {use for use, is_allowed in uses.items() if is_allowed and rules.scope != "request"}
    return of_cache | {f"adapters {pattern}" for pattern in config.adapters_under(rules)}
