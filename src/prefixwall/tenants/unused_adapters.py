"""Finds the adapters that no tenant can use, for start-up and for `prefixwall check`."""

import contextlib
import logging
from collections.abc import Collection
from pathlib import Path

from prefixwall.config.adapters import Grant, SpeltOut, owner_under
from prefixwall.config.database import database_url
from prefixwall.config.schema import NAME_PATTERN, Config, TenantRules
from prefixwall.store.database import DatabaseError
from prefixwall.tenants.stored.registry import count_by_rules


def describe_unused(config: Config, config_path: Path, adapters: Collection[str]) -> str:
    """Their names and the remedy, or "" if there are none."""
    public = Grant("", config.public_adapters)
    unused = [name for name in adapters if not public.covers(name)]
    if unused := unused and _without_owner(config, config_path, unused):
        return (
            f"No tenant can use {', '.join(map(repr, unused))}. Name an adapter TENANT/NAME, give "
            "it to a tenant with `prefixwall keys add TENANT --adapter NAME`, or list it in "
            "public_adapters."
        )
    return ""


def warn_of_unused(config: Config, config_path: Path, adapters: Collection[str]) -> None:
    if text := describe_unused(config, config_path, adapters):
        logging.getLogger("prefixwall").warning("%s", text)


def _without_owner(config: Config, config_path: Path, adapters: list[str]) -> list[str]:
    url, spelt_out = database_url(config.database, config_path), SpeltOut()

    def stored(name: str | None = None) -> list[TenantRules]:
        with contextlib.suppress(DatabaseError):
            return list(count_by_rules(url, name)) if url else []
        return []

    def rules_of(owner: str) -> list[TenantRules]:
        if "#" in owner:
            tables = [each for each in config.issuers.values() if f"{each.issuer}#" in owner]
            return [t.rules(tier, config.defaults) for t in tables for tier in ("", *t.tiers)]
        # A gateway may name anyone.
        name, _, gateway = owner.partition("~")
        is_named = gateway in config.gateways if gateway else len(config.gateways) == 1
        unlisted = [config.defaults] if is_named and NAME_PATTERN.fullmatch(name) else []
        return [config.tenants[owner]] if owner in config.tenants else stored(owner) or unlisted

    in_use = [*config.tenants.values(), *config.tier_rules().values(), *stored()]
    in_use += [config.defaults] if config.gateways else []
    patterns = {pattern for rules in in_use for pattern in config.adapters_under(rules)}
    spelt_out.add(patterns)

    def has_owner(adapter: str) -> bool:
        owners = {owner_under(pattern, adapter) for pattern in patterns}
        return "" in owners or any(
            Grant(owner, config.adapters_under(rules), spelt_out.beside(owner)).covers(adapter)
            for owner in filter(None, owners)
            for rules in rules_of(owner)
        )

    return [adapter for adapter in adapters if not has_owner(adapter)]
