"""Asks a server to publish or withdraw a prompt, and reads its receipt."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, NamedTuple

import httpx

from prefixwall.config.publications import Publication
from prefixwall.core.rule import Action
from prefixwall.errors import PrefixWallError
from prefixwall.http.refusals import RefusedError

# "publish" or "unpublish". With it, a key that cannot publish is refused and not simply served.
ACTION_HEADER = "x-prefixwall-action"
# "true" or "false". Without it, a prompt that is published again keeps its pin.
PIN_HEADER = "x-prefixwall-pin"
# In the answer to such a request: what the server did, as JSON.
RECEIPT_HEADER = "x-prefixwall-receipt"

_OUTPUT_FIELDS = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")


class PublishOutcome(StrEnum):
    PUBLISHED = "published"
    TOO_SHORT = "too_short"
    OVER_LIMIT = "over_limit"
    DENIED = "denied"
    DATABASE_FAILED = "database_failed"
    WITHDRAWN = "withdrawn"
    WITHDRAWN_BUT_LISTED = "withdrawn_but_listed"
    NOT_PUBLISHED = "not_published"
    UNCONFIRMED = "unconfirmed"
    UNMEASURED = "unmeasured"

    @property
    def is_success(self) -> bool:
        return self not in _REMEDIES


_REMEDIES = {
    PublishOutcome.TOO_SHORT: (
        "not published: it is shorter than one block, or the server cannot render it."
    ),
    PublishOutcome.UNMEASURED: (
        "not published, as no server on the gateway's database has measured it. Check that the "
        "replicas are running, with the same `database`."
    ),
    PublishOutcome.OVER_LIMIT: (
        "not published, as it would pass the limit on published blocks. Withdraw another prompt."
    ),
    PublishOutcome.DENIED: (
        "it is denied, or a denied token entry may be of it. See `prefixwall prefixes list --state "
        "denied`."
    ),
    PublishOutcome.DATABASE_FAILED: "the server could not write to its database. See its log.",
    PublishOutcome.UNCONFIRMED: "withdrawn here, but a replica has not confirmed it. See the log.",
    PublishOutcome.NOT_PUBLISHED: (
        "this prompt is not published. Use the body that was published, or withdraw its entry with "
        "`prefixwall prefixes withdraw`."
    ),
}
# By the error's code.
GATEWAY_REFUSALS = {
    "hosted_upstream": (
        "before a hosted API, only the files under `publish` in the gateway's config are public. "
        "Edit that list."
    ),
    "stock_upstream": (
        "tenants share nothing on a stock engine. To publish, run it with `prefixwall serve`."
    ),
    "router_without_database": (
        "behind a router, the gateway publishes through the replicas' `database`. Put that in its "
        "config, or name each replica with --url."
    ),
    "publisher_unknown_upstream": (
        "no server is running on the gateway's `database`, and its upstream does not take this "
        "publisher's key. Give both the same database or publisher, or name the server with --url."
    ),
    "gateway_database_failed": "the gateway could not use its database. See its log.",
}


class DeclinedError(PrefixWallError):
    """The server took the request and changed nothing. Sending it again would not help."""


class Confirmation(NamedTuple):
    """The server's receipt, in tokens of whole blocks."""

    outcome: PublishOutcome
    tokens: int
    public_tokens: int

    def header(self, pin: bool | None) -> str:
        """It repeats the pin, since an older server or a proxy would drop that unseen."""
        return json.dumps(self._asdict() | ({} if pin is None else {"pin": pin}))


def pin_asked(headers: Mapping[str, str]) -> bool | None:
    if (pin := headers.get(PIN_HEADER)) not in (None, "true", "false"):
        raise RefusedError(400, "invalid_value", f'{PIN_HEADER} must be "true" or "false".')
    return None if pin is None else pin == "true"


def least_as_asked(outcome: PublishOutcome, receipts: Iterable[Confirmation]) -> Confirmation:
    """Of a request's several prompts, that one speaks for all."""
    is_published = outcome is PublishOutcome.PUBLISHED
    return min(
        receipts,
        key=lambda each: (each.tokens == each.public_tokens) == is_published,
        default=Confirmation(outcome, 0, 0),
    )


async def send_publication(
    client: httpx.AsyncClient,
    publication: Publication,
    withdraw: bool = False,
    pin: bool | None = None,
) -> Confirmation:
    """Sends the prompt for one output token. Raises unless the server confirms a change."""
    body = {key: value for key, value in publication.body.items() if key not in _OUTPUT_FIELDS}
    if publication.route == "/v1/responses":
        body |= {"max_output_tokens": 1, "store": False, "background": False}
    else:
        body["max_tokens"] = 1
    if "model" not in body:
        # A gateway may list none.
        for card in _answer(publication, await client.get("/v1/models"))["data"][:1]:
            body["model"] = card["id"]
    headers: dict[str, str] = {ACTION_HEADER: Action.UNPUBLISH if withdraw else Action.PUBLISH}
    if pin is not None:
        headers[PIN_HEADER] = json.dumps(pin)
    response = await client.post(publication.route, json=body, headers=headers)
    if RECEIPT_HEADER not in response.headers:
        _answer(publication, response)
        raise PrefixWallError(
            f"{publication.file}: the server did not confirm it. Check that the URL is that of "
            "`prefixwall serve` or `prefixwall gateway`."
        )
    receipt = json.loads(response.headers[RECEIPT_HEADER])
    outcome = PublishOutcome(receipt["outcome"])
    if not outcome.is_success:
        raise DeclinedError(f"{publication.file}: {_REMEDIES[outcome]}")
    if receipt.get("pin") != pin:
        raise PrefixWallError(
            f"{publication.file}: published, but its pin is unchanged. The server or gateway is of "
            f"an older release, or a proxy drops {PIN_HEADER}."
        )
    return Confirmation(outcome, receipt["tokens"], receipt["public_tokens"])


def _answer(publication: Publication, response: httpx.Response) -> Any:
    if response.is_success:
        return response.json()
    # The server's own message can quote the prompt, and this one is logged.
    with contextlib.suppress(ValueError, LookupError, TypeError):
        refusal = GATEWAY_REFUSALS[response.json()["error"]["code"]]
        raise PrefixWallError(f"{publication.file}: {refusal}")
    remedy = {
        401: "Use a key from `prefixwall keys add NAME --role publisher`.",
        403: "Use a key from `prefixwall keys add NAME --role publisher`.",
        404: 'Check the URL and the body\'s "model".',
    }.get(response.status_code, "Send the file to that route yourself to see the reason.")
    raise PrefixWallError(
        f"{publication.file}: {response.url.path} answered {response.status_code}. {remedy}"
    )
