"""The model list as a tenant sees it: with no path, and no adapter that it may not use."""

import json
from datetime import UTC, datetime

from starlette.datastructures import Headers
from starlette.types import Message, Send

from prefixwall.config.keys import Role
from prefixwall.http.bodies import Body, encode_body
from prefixwall.http.refusals import RefusedError
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.principals import Principal

_PUBLIC = "public"


class ModelList:
    """Ask the engine for its list with `keep` as the `send`, then call `answer`.

    `wanted` is the id of one model to answer with, since vLLM has no route for that.
    """

    def __init__(self, directory: Directory, asker: Principal, wanted: str | None) -> None:
        self._directory, self._asker, self._wanted = directory, asker, wanted
        self._messages: list[Message] = []

    async def keep(self, message: Message) -> None:
        self._messages.append(message)

    async def answer(self, request_headers: Headers, send: Send) -> None:
        """A failure to list the models is passed on as it is."""
        start, *parts = self._messages
        raw = b"".join(part.get("body", b"") for part in parts)
        if start["status"] == 200:
            try:
                raw = encode_body(self._chosen(json.loads(raw), request_headers))
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                message = "The model list is unreadable."
                raise RefusedError(502, "upstream_failed", message) from None
        headers = [header for header in start["headers"] if header[0] != b"content-length"]
        await send({**start, "headers": [*headers, (b"content-length", b"%d" % len(raw))]})
        await send({"type": "http.response.body", "body": raw})

    def _chosen(self, listing: Body, request_headers: Headers) -> Body:
        cards = [
            shown
            for card in listing["data"]
            if (shown := self._shown(card, is_adapter(card, listing["data"])))
        ]
        if self._wanted is None:
            return listing | {"data": cards}
        for card in cards:
            if card["id"] == self._wanted:
                is_anthropic = "anthropic-version" in request_headers
                return _with_anthropic_fields(card) if is_anthropic else card
        raise no_such_model()

    def _shown(self, card: Body, needs_owner: bool) -> Body | None:
        if self._asker.role is Role.OPERATOR:
            return card
        # A server behind the gateway marks its own public ones.
        if needs_owner and card.get("owned_by") != _PUBLIC:
            if self._directory.is_public_adapter(card["id"]):
                card["owned_by"] = _PUBLIC
            elif not self._directory.may_use(self._asker, card["id"]):
                return None
        return card | {"root": card["id"]} if "root" in card else card


def is_adapter(card: Body, cards: list[Body]) -> bool:
    """An engine gives a base model a null parent. A router may not say, and then any may be one."""
    return bool(card.get("parent", len(cards) > 1))


def no_such_model() -> RefusedError:
    return RefusedError(404, "model_not_found", "No model has that id.", "model")


def _with_anthropic_fields(card: Body) -> Body:
    created = datetime.fromtimestamp(card.get("created") or 0, UTC).isoformat()
    return {"type": "model", "display_name": card["id"], "created_at": created} | card
