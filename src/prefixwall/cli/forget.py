"""`prefixwall forget`: removes what the deployment holds of a tenant, and prints a receipt."""

import asyncio
import json
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import httpx
import msgspec
import typer

from prefixwall.cli.options import DEFAULT_CONFIG, ConfigOption
from prefixwall.cli.remote import OperatorKey
from prefixwall.cli.stored import open_registry
from prefixwall.config.database import database_url
from prefixwall.config.editing import revoke_keys, rotate_namespace
from prefixwall.config.keys import Role
from prefixwall.config.reading import load_config, read_config_text
from prefixwall.config.reloading import text_sha256
from prefixwall.config.secret import load_secret
from prefixwall.errors import PrefixWallError
from prefixwall.http.routes import for_tenant_path
from prefixwall.store import presence
from prefixwall.store.forgets import Confirmation
from prefixwall.suggestions.forgetting import Receipt, checked_name, forget_everywhere

_LOOK_SECONDS = 0.1


def forget(
    tenant: Annotated[str, typer.Argument(help="The tenant. A token's is ISSUER#CLAIM.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print the receipt as JSON.")] = False,
    urls: Annotated[
        list[str] | None,
        typer.Option("--url", help="A server. Without a database, repeat it for each replica."),
    ] = None,
    key: OperatorKey = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Revoke a tenant's keys, and remove what it has cached or stored on every replica."""
    name = checked_name(tenant)
    if urls and key is None:
        raise PrefixWallError("--url needs an operator's key, in PREFIXWALL_OPERATOR_KEY or --key.")
    # With --url there may be no config at hand. The file comes first, so that nothing delays it.
    before = _hash(config) if config.exists() or not urls else ""
    revoked = _edit(config, name, bool(urls)) if before else 0
    is_edited = bool(before) and _hash(config) != before
    if urls and key:
        receipt = _at_each(urls, key, name, before if is_edited else "")
    else:
        receipt = _through_database(config, name, before)
    receipt.revoked_keys += revoked
    receipt.has_new_namespace |= is_edited
    receipt.is_complete = not receipt.unconfirmed
    print(json.dumps(asdict(receipt), indent=2) if as_json else _as_text(receipt))
    if not receipt.is_complete:
        raise PrefixWallError(f"{name} is not wholly forgotten: {'; '.join(receipt.unconfirmed)}")
    if not receipt.is_known:
        raise PrefixWallError(f"Nothing here knows a tenant {name!r}. Check the spelling.")


def _hash(path: Path) -> str:
    return text_sha256(read_config_text(path))


def _edit(path: Path, name: str, has_urls: bool) -> int:
    """Returns how many keys it has revoked."""
    config = load_config(path)
    has_database = database_url(config.database, path) is not None
    if not (has_database or has_urls):
        raise PrefixWallError(f"{path} has no database, so name each server with --url.")
    revoked = revoke_keys(path, name, Role.TENANT, None) if name in config.tenants else 0
    can_be_named = config.issuers if "#" in name else config.gateways
    if name in config.tenants or (can_be_named and not has_database):
        rotate_namespace(path, name)
    return revoked


def _through_database(path: Path, name: str, before: str) -> Receipt:
    config = load_config(path)
    with open_registry(path, config, create=True) as registry:
        assert registry
        missing: tuple[str, ...] = ()
        if (after := _hash(path)) != before:
            missing = presence.confirm_edit(registry.database, registry.by, before, after).missing
        secret = load_secret(path, path.parent / config.secret_file)
        receipt = forget_everywhere(registry, secret, name)
    receipt.unconfirmed += (f"{each}: it lacks the edited {path.name}" for each in missing)
    return receipt


def _at_each(urls: list[str], key: str, name: str, outdated: str) -> Receipt:
    """One server that is down must not keep the others from forgetting."""
    total = Receipt(name)
    for url in urls:
        try:
            one = asyncio.run(_at(url, key.strip(), name, outdated))
        except PrefixWallError as error:
            total.unconfirmed.append(f"{url}: {error}")
            continue
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            # Its text could quote the key.
            total.unconfirmed.append(f"{url}: {type(error).__name__}. Check the URL and the key")
            continue
        for count in ("revoked_keys", "sightings", "own_entries", "suggestions"):
            setattr(total, count, getattr(total, count) + getattr(one, count))
        total.is_known |= one.is_known
        total.has_new_namespace |= one.has_new_namespace
        total.replicas += (replace(r, replica=f"{url}, {r.replica}") for r in one.replicas)
        total.unconfirmed += (f"{url}, {each}" for each in one.unconfirmed)
        total.remains = [*dict.fromkeys(total.remains + one.remains)]
    return total


async def _at(url: str, key: str, name: str, outdated: str) -> Receipt:
    async with httpx.AsyncClient(
        base_url=url.rstrip("/").removesuffix("/v1"),
        headers={"authorization": f"Bearer {key}"},
        timeout=httpx.Timeout(600, connect=10),
    ) as client:
        deadline = time.monotonic() + presence.CONFIRM_SECONDS
        while outdated and outdated in (await client.get("/prefixwall/status")).text:
            if time.monotonic() > deadline:
                raise PrefixWallError("it lacks the edited config")
            await asyncio.sleep(_LOOK_SECONDS)
        response = await client.post(for_tenant_path(name, "/forget"))
    if response.status_code in (401, 403):
        raise PrefixWallError("use a key from `prefixwall keys add NAME --role operator`")
    if not response.is_success:
        raise PrefixWallError(f"answered {response.status_code}: {response.text[:500]!r}")
    try:
        return msgspec.json.decode(response.content, type=Receipt)
    except msgspec.DecodeError:
        raise PrefixWallError("the answer is not that of `prefixwall serve`") from None


def _as_text(receipt: Receipt) -> str:
    namespace = "It has a new namespace." if receipt.has_new_namespace else "Same namespace."
    lines = [
        f"Tenant {receipt.tenant}. Keys revoked: {receipt.revoked_keys}. {namespace}",
        f"Deleted: {receipt.sightings} sightings, {receipt.own_entries} own entries and "
        f"{receipt.suggestions} suggestions.",
        *(f"{each.replica}: {_described(each)}." for each in receipt.replicas),
    ]
    if not any(each.has_seen for each in receipt.replicas):
        lines.append("No running replica has seen this name.")
    # Unless a replica that has not answered may know the name, it is likely a typing error.
    if receipt.is_known or not receipt.is_complete:
        lines += ["What remains:", *(f"- {each}" for each in receipt.remains)]
    return "\n".join(lines)


def _described(told: Confirmation) -> str:
    parts = ["NOT confirmed" if told.fault or not told.is_done else "confirmed", told.fault]
    if told.has_cache:
        parts.append(f"removed {told.blocks} blocks and {told.stored_responses} stored responses")
    if told.blocks:
        parts.append(f"the blocks were {'' if told.is_overwritten else 'not '}overwritten")
    if not told.is_done:
        parts.append(f"it waits for {told.requests_left} requests and {told.blocks_left} blocks")
    if told.is_still_sending:
        parts.append("the tenant or its group is still sending")
    return "; ".join(filter(None, parts))
