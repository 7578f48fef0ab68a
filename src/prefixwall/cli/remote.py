"""Commands for a running server: `publish`, `unpublish` and `purge`."""

import asyncio
import functools
import json
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prefixwall.cli.options import DEFAULT_CONFIG, ConfigOption
from prefixwall.errors import PrefixWallError

if TYPE_CHECKING:
    import httpx

    from prefixwall.config.publications import Publication

File = Annotated[Path, typer.Argument(help="A request body, as JSON.")]
Urls = Annotated[
    list[str],
    typer.Option("--url", help="A server or gateway. With no database, repeat for each replica."),
]
PublisherKey = Annotated[
    str, typer.Option("--key", envvar="PREFIXWALL_PUBLISHER_KEY", help="A publisher's key.")
]
For = Annotated[
    str | None,
    typer.Option("--for", metavar="TENANT", help="Only for this tenant's users, and not public."),
]
PinOption = Annotated[
    bool | None,
    typer.Option("--pin/--no-pin", help="Keep it cached on every server. Default: as it is."),
]
Send = Callable[["httpx.AsyncClient"], Awaitable[str]]
OperatorKey = Annotated[
    str | None, typer.Option("--key", envvar="PREFIXWALL_OPERATOR_KEY", help="An operator's key.")
]
_PIN_NOTES = {
    None: "",
    True: " Its pin is stored. `prefixes list` and the status route say whether it is held.",
    False: " It has no pin, unless a config lists it.",
}


def publish(
    file: File, urls: Urls, key: PublisherKey, tenant: For = None, pin: PinOption = None
) -> None:
    """Make a prompt public: for good on every replica with a database, or else until a restart."""
    _on_each(urls, key, _sender(file, tenant, withdraw=False, pin=pin))


def unpublish(file: File, urls: Urls, key: PublisherKey, tenant: For = None) -> None:
    """Withdraw a published prompt."""
    _on_each(urls, key, _sender(file, tenant, withdraw=True))


def purge(
    urls: Annotated[
        list[str] | None,
        typer.Option("--url", help="A server. Without a database, repeat it for each replica."),
    ] = None,
    key: OperatorKey = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Empty the prefix, processor and encoder caches. With a database, on every replica."""
    if not urls:
        _purge_through_database(config)
        return
    if key is None:
        raise PrefixWallError("--url needs an operator's key, in PREFIXWALL_OPERATOR_KEY or --key.")

    async def send(client: "httpx.AsyncClient") -> str:
        response = await client.post("/prefixwall/purge")
        if response.status_code in (401, 403):
            raise PrefixWallError("Use a key from `prefixwall keys add NAME --role operator`.")
        if not response.is_success:
            raise PrefixWallError(f"Not purged ({response.status_code}): {response.text[:500]!r}")
        if response.text.replace(" ", "") != '{"purged":true}':
            raise PrefixWallError("The answer is not that of `prefixwall serve`. Check the URL.")
        return "purged."

    _on_each(urls, key, send)


def _purge_through_database(path: Path) -> None:
    from prefixwall.cli.stored import open_registry
    from prefixwall.config.reading import load_config
    from prefixwall.store.presence import purge_fleet

    with open_registry(path, load_config(path)) as registry:
        if registry is None:
            raise PrefixWallError(f"{path} has no database, so name each server with --url.")
        print(f"Purged every running server ({purge_fleet(registry.database, registry.by)}).")


def _sender(file: Path, tenant: str | None, withdraw: bool, pin: bool | None = None) -> Send:
    from prefixwall.approvals.addressees import addressee
    from prefixwall.config.publications import read_publication
    from prefixwall.http.publishing import PublishOutcome, send_publication

    publication = read_publication(file)
    if tenant is not None:
        return functools.partial(_send_for_tenant, publication, addressee(tenant), withdraw, pin)

    async def send(client: "httpx.AsyncClient") -> str:
        outcome, tokens, public_tokens = await send_publication(client, publication, withdraw, pin)
        if not withdraw and public_tokens < tokens:
            raise PrefixWallError("it was published, but has just been denied or withdrawn.")
        if not withdraw:
            return f"published {tokens} tokens, the prompt's whole blocks.{_PIN_NOTES[pin]}"
        if tokens and public_tokens == tokens:
            raise PrefixWallError(
                "it stays public, as a longer published prompt begins with it. Withdraw that too."
            )
        report = f"withdrew {tokens - public_tokens} tokens."
        if public_tokens:
            report += f" The first {public_tokens} stay public as part of another prompt."
        if outcome is PublishOutcome.WITHDRAWN_BUT_LISTED:
            report += " A config still lists it: remove it from `publish`."
        return report

    return send


async def _send_for_tenant(
    publication: "Publication",
    tenant: str,
    withdraw: bool,
    pin: bool | None,
    client: "httpx.AsyncClient",
) -> str:
    """By a route of its own, so that no older server or proxy can take it for a public one."""
    from prefixwall.approvals.addressees import unlisted
    from prefixwall.http.routes import for_tenant_path

    path = for_tenant_path(tenant, "/entries/withdraw" if withdraw else "/entries")
    body = {"request": publication.body} | ({} if pin is None else {"pin": pin})
    response = await client.post(path, content=json.dumps(body))
    advice = (
        "It needs a key from `prefixwall keys add NAME --role publisher`, and `prefixwall serve` "
        "or `prefixwall gateway` in a release that has --for."
    )
    try:
        answer = response.json()
        if not response.is_success or answer.get("tenant") != tenant:
            # What an older server says of a route that it lacks would mislead.
            error = answer["error"]
            if response.status_code not in (401, 403) and error["code"] != "invalid_request":
                advice = f"{error['message']!r:.500}"
            raise ValueError
        missing = "; ".join(answer["unconfirmed"])
        tokens = answer["kept_tokens"] if withdraw else sum(e["tokens"] for e in answer["entries"])
    except (ValueError, LookupError, TypeError, AttributeError):
        raise PrefixWallError(
            f"{publication.file}: answered {response.status_code}. {advice}"
        ) from None
    if missing:
        raise PrefixWallError(f"it is stored, but not confirmed by: {missing}. Try again.")
    if withdraw:
        kept = f" Its other entries may keep {tokens} of the tokens shared." if tokens else ""
        return f"withdrew the entry of {tenant}.{kept}"
    if not answer.get("listed"):
        typer.echo(unlisted(tenant), err=True)
    return f"shared {tokens} tokens among the users of {tenant}, and nobody else.{_PIN_NOTES[pin]}"


def _on_each(urls: list[str], key: str, send: Send) -> None:
    """Tries every URL before it reports failures.

    One replica that is down must not keep a purge or a withdrawal from the others.
    """
    import httpx

    if not (key := key.strip()).isascii() or not key.isprintable():
        raise PrefixWallError("The key has characters that no key has. Copy it again.")

    async def at(url: str) -> str:
        async with httpx.AsyncClient(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"authorization": f"Bearer {key}"},
            timeout=httpx.Timeout(600, connect=10),
        ) as client:
            return await send(client)

    failures = []
    for url in urls:
        try:
            print(f"{url}: {asyncio.run(at(url))}")
        except (PrefixWallError, httpx.HTTPError, httpx.InvalidURL) as error:
            failures.append(f"{url}: {str(error) or type(error).__name__}")
    if failures:
        raise PrefixWallError("\n".join(failures))
