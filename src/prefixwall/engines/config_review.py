"""The part of `prefixwall check` that is the same for every engine: what the config protects."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from prefixwall.config.database import database_url
from prefixwall.config.promises import SALT_COST, has_common_preambles, promise_of
from prefixwall.config.schema import Config, Tenant
from prefixwall.core.rule import PolicyName
from prefixwall.engines.findings import Finding, Status
from prefixwall.store.database import DatabaseError
from prefixwall.tenants.authenticators.token_kinds import KIND_CLAIMS
from prefixwall.tenants.stored.registry import count_by_rules
from prefixwall.tenants.unused_adapters import describe_unused


def review_config(
    config: Config, config_path: Path, salt_only: bool = False, adapters: Sequence[str] = ()
) -> Iterator[Finding]:
    """`adapters` are those on the command line."""
    text = "serve only their owners, or everyone if public_adapters lists them."
    unused = describe_unused(config, config_path, adapters)
    yield Finding(Status.PROTECTED, "LoRA adapters", f"{text} {unused}".strip())
    url, stored = database_url(config.database, config_path), Counter[Tenant]()
    try:
        stored = count_by_rules(url) if url else stored
    except DatabaseError as error:
        text = f"could not be read, so this list leaves them out. {error}"
        yield Finding(Status.EXPOSED, "Tenants in the database", text)
    yield from _findings(config, salt_only, bool(url), stored)


def _findings(
    config: Config, salt_only: bool, has_database: bool, stored: Counter[Tenant]
) -> Iterator[Finding]:
    """`stored` counts the tenants in the database that have each set of rules."""

    def finding(protected: bool, subject: str, text: str) -> Finding:
        return Finding(Status.PROTECTED if protected else Status.EXPOSED, subject, text)

    policy = PolicyName.ISOLATE if salt_only else config.policy
    sound = policy is PolicyName.ISOLATE
    line = "tenants share nothing." if salt_only else promise_of(config, has_database)
    yield finding(sound, "Prefix cache", line)
    if policy is PolicyName.SELECTIVE:
        wider = sum(count for rules, count in stored.items() if rules.share == "prompt")
        if wider and config.share == "preamble":
            text = (
                f'can be shared for {wider} tenants in the database, which have share = "prompt".'
            )
            yield finding(False, "Conversations", text)
    for subject, text in _token_risks(config):
        yield finding(False, subject, text)
    if has_database and salt_only:
        yield finding(False, "Catalogue", "needs the engine half, and has no effect.")
    elif has_database:
        text = "are public to every tenant, who can also see when they are in use."
        yield finding(False, "Approved prefixes", text)
    for warning in config.warnings():
        yield finding(False, "Gateways", warning)
    if config.shadow_trace:
        text = "shows which prompts begin alike, so a tenant who reads it can test guesses."
        yield finding(False, "shadow_trace", text)
    yield finding(True, "Routes", "need a key; metrics and administration need their own.")
    yield finding(True, "Stored responses", "belong to their creator.")
    risk = _end_user_risk(config, policy, stored)
    text = risk or "have their conversations to themselves, if their requests name them."
    cost = SALT_COST if salt_only and has_common_preambles(config, stored) else ""
    yield finding(not risk, "End users", f"{text} {cost}".strip())
    for field in sorted(config.allow_fields):
        yield finding(False, field, "is in allow_fields, so any tenant may set it.")
    for route in sorted(config.tenant_routes):
        yield finding(False, route, "is in tenant_routes, so any tenant may call it.")
    if salt_only:
        yield finding(False, "Grammar cache", "is shared: a schema in use compiles faster.")
    else:
        yield finding(True, "Grammar cache", "is scoped as prompts are.")
    text = "reach only public hosts and no files, unless the engine's flags allow more."
    yield finding(True, "Media URLs", text)
    yield finding(False, "Load", "and cache pressure show in every tenant's latency.")


def _end_user_risk(config: Config, policy: PolicyName, stored: Counter[Tenant]) -> str:
    if policy is PolicyName.OPEN:
        return "share one cache under policy open."
    count = sum(rules.scope == "pooled" for rules in (*config.tenants.values(), *stored.elements()))
    pooled = [f"{count} of the tenants"] if count else []
    if config.gateways and config.defaults.scope == "pooled":
        pooled.append("the unlisted tenants of gateways")
    if any(rules.scope == "pooled" for rules in config.tier_rules().values()):
        pooled.append("some tenants with tokens")
    if pooled:
        return f'share one cache in {" and ".join(pooled)}, which have scope = "pooled".'
    if policy is PolicyName.SELECTIVE:
        return (
            'have their conversations to themselves under scope = "tenant", if their requests '
            "name them. Other requests have only the protection of policy selective."
        )
    return ""


def _token_risks(config: Config) -> Iterator[tuple[str, str]]:
    """A subject and a sentence for each thing that `[issuers]` leaves open."""
    for name, table in config.issuers.items():
        subject = f"Tokens of {name}"
        true_of_all = {table.audience_claim, ("iss",), *((claim,) for claim in KIND_CLAIMS)}
        if true_of_all.issuperset(table.require):
            text = (
                "admit anyone who can get one for the audience, which may be every application of "
                "the provider or pod of the cluster. Set require to a scope or role that you grant."
            )
            yield subject, text
        scopes = {table.rules(tier, config.defaults).scope for tier in ("", *table.tiers)}
        if scopes & {"tenant", "pooled"}:
            remedy = 'scope = "user"' if table.user_claim else "user_claim"
            is_pooled = "pooled" in scopes or not table.user_claim
            shared = "cache" if is_pooled else "cache of system text"
            yield subject, f"can give a tenant's end users one {shared}. {remedy} separates them."
        if "user" in scopes and not table.user_claim:
            yield subject, "let their holder name any end user of its tenant. Set user_claim."
