"""A publisher's requests: carried out in the replicas' database, or passed on to the one server."""

import asyncio
import functools
import logging

from sqlalchemy import ColumnElement, delete, select, update
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from prefixwall.approvals import rows
from prefixwall.approvals.bodies import CHAT, COMPLETIONS, MESSAGES, RESPONSES, texts_of
from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.entries import Change, State
from prefixwall.approvals.text import Text
from prefixwall.core.rule import Action
from prefixwall.errors import PrefixWallError
from prefixwall.gateway.calls import Isolation, Outgoing
from prefixwall.gateway.hosted.isolation import Hosted
from prefixwall.gateway.relay import Relay
from prefixwall.gateway.upstreams.own_server import OwnServer, RoutedServer
from prefixwall.http import publisher
from prefixwall.http.bodies import parse_body, read_body, replay_body
from prefixwall.http.buffering import buffered
from prefixwall.http.caller import identify_caller
from prefixwall.http.credentials import KEY_HEADERS
from prefixwall.http.fleet_routes import tenant_routes
from prefixwall.http.publishing import (
    ACTION_HEADER,
    GATEWAY_REFUSALS,
    PIN_HEADER,
    RECEIPT_HEADER,
    Confirmation,
    PublishOutcome,
    least_as_asked,
    pin_asked,
)
from prefixwall.http.refusals import RefusedError
from prefixwall.http.routes import FOR_TENANT, MODEL_LIST, for_tenant_path, route_of, route_path
from prefixwall.store.database import Database
from prefixwall.store.presence import confirm_latest, running_replicas
from prefixwall.store.tables import entries
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.principals import Principal

_ROUTES = {f"POST {path}" for path in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)}
_PASSED_HEADERS = {*KEY_HEADERS, ACTION_HEADER, PIN_HEADER, "content-type", "content-encoding"}
_MEASURING_SECONDS = 30

logger = logging.getLogger("prefixwall")


def is_publishing(route: str, headers: Headers) -> bool:
    """`prefixwall publish` first lists the models, if its file names none."""
    if FOR_TENANT.fullmatch(route):
        return True
    return route in _ROUTES if ACTION_HEADER in headers else route == MODEL_LIST


class Publishing:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        # Otherwise a locked database would tie up the threads that reload the config.
        self._one_at_a_time = asyncio.Lock()

    async def answer(
        self,
        directory: Directory,
        isolation: Isolation,
        principal: Principal,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> int:
        """Returns the status."""
        headers, receipt = Headers(scope=scope), None
        action = identify_caller(directory, principal, headers, {}).requester.action
        for_tenant, pin = FOR_TENANT.fullmatch(route_of(scope)), pin_asked(headers)
        raw = await read_body(headers, receive, directory.config.max_body)
        async with self._one_at_a_time:
            try:
                database = await asyncio.to_thread(_replicas_database, directory, isolation)
                if database and action is not Action.SERVE and not for_tenant:
                    if not (texts := texts_of(route_path(scope), parse_body(headers, raw))):
                        message = "This request has no text to publish."
                        raise RefusedError(400, "invalid_value", message)
                    publish = functools.partial(_publish, pin=pin)
                    act = publish if action is Action.PUBLISH else _unpublish
                    opened = await asyncio.to_thread(Catalogue.open_in, database, directory.secret)
                    by = f"publisher {principal.name}"
                    receipt = await asyncio.to_thread(act, opened, texts, by)
            except PrefixWallError as error:
                logger.error("A publisher's request failed. %s", error)
                raise _refusal("gateway_database_failed", 503) from None
        if not database:
            passed = {name: value for name, value in headers.items() if name in _PASSED_HEADERS}
            seconds = directory.config.upstream.timeout_seconds
            path = for_tenant_path(*for_tenant.groups()) if for_tenant else route_path(scope)
            return await self._relay.exchange(
                scope["method"], path, Outgoing(passed, raw), seconds, send, _check_key
            )
        response: Response
        if for_tenant:
            routes = tenant_routes(directory, principal)
            response = await buffered(routes, scope, replay_body(raw, receive))
        elif receipt:
            response = JSONResponse({}, headers={RECEIPT_HEADER: receipt.header(pin)})
        else:
            # An entry holds for every model, so a publisher needs to name none.
            response = JSONResponse({"object": "list", "data": []})
        await response(scope, receive, send)
        return response.status_code


def _replicas_database(directory: Directory, isolation: Isolation) -> Database | None:
    """None if the upstream is one server that keeps its entries elsewhere."""
    if not isinstance(isolation, OwnServer):
        raise _refusal("hosted_upstream" if isinstance(isolation, Hosted) else "stock_upstream")
    database = directory.stored.follower.database if directory.stored else None
    if isinstance(isolation, RoutedServer):
        # A router would see the publisher's key, and would reach one replica only.
        if database is None:
            raise _refusal("router_without_database")
    elif database and not any(each.has_cache for each in running_replicas(database)):
        return None
    return database


def _publish(catalogue: Catalogue, texts: list[Text], by: str, pin: bool | None) -> Confirmation:
    """Has a server measure the texts while they are undecided, so a refused one is never public."""
    database, key, row = catalogue.database, catalogue.key, entries.c
    these, made = row.fingerprint.in_([key.fingerprint(text) for text in texts]), []
    with database.writing() as connection:
        # A denial of tokens may be of any text. Only a server, which has the tokenizer and the
        # template, can rule that out.
        unreadable = select(row.id).where(row.decision == State.DENIED, row.fingerprint.is_(None))
        if connection.scalar(unreadable) or any(rows.denial_of(connection, key, t) for t in texts):
            return Confirmation(PublishOutcome.DENIED, 0, 0)
        tools_first = rows.are_tools_first(connection)
        for text in texts:
            known = connection.scalar(
                select(row.id).where(row.fingerprint == key.fingerprint(text))
            )
            values = rows.text_row(key, text, tools_first, known or "")
            if known:
                # A repeated withdrawal leaves a row with no text.
                blank = row.id == known, row.source.is_(None), row.decision == State.WITHDRAWN
                connection.execute(update(entries).where(*blank).values(values))
            else:
                connection.execute(database.insert(entries).values(values).on_conflict_do_nothing())
                made.append(values["id"])
    try:
        catalogue.wait_for_measures(these, _MEASURING_SECONDS)
        if declined := _declined(database, these):
            return Confirmation(declined, 0, 0)
        outcome, changes = publisher.publish(catalogue, texts, by, pin)
    finally:
        unused = row.decision.is_(None), row.listed_until.is_(None), ~row.suggested
        with database.writing() as connection:
            connection.execute(delete(entries).where(row.id.in_(made), *unused))
    # So that the next request finds it. A replica that is late only loses hits.
    confirm_latest(database)
    return _receipt(outcome, changes)


def _declined(database: Database, these: ColumnElement[bool]) -> PublishOutcome | None:
    with database.reading() as connection:
        measures = connection.execute(select(entries.c.tokens, entries.c.fault).where(these)).all()
    for tokens, fault in measures:
        if (fault or "").startswith(rows.DENIED_AS_TOKENS):
            return PublishOutcome.DENIED
        if not tokens:
            return PublishOutcome.TOO_SHORT if fault else PublishOutcome.UNMEASURED
    return None if measures else PublishOutcome.UNMEASURED


def _unpublish(catalogue: Catalogue, texts: list[Text], by: str) -> Confirmation:
    return _receipt(*publisher.unpublish(catalogue, texts, by))


def _receipt(outcome: PublishOutcome, changes: list[Change]) -> Confirmation:
    receipts = (
        # With no tokenizer, nothing shows how much of it an overlapping token entry keeps public.
        Confirmation(outcome, each.tokens, each.tokens if each.overlaps else each.public_tokens)
        for each in changes
    )
    return least_as_asked(outcome, receipts)


def _check_key(status: int) -> None:
    if status in (401, 403):
        raise _refusal("publisher_unknown_upstream")


def _refusal(code: str, status: int = 409) -> RefusedError:
    message = GATEWAY_REFUSALS[code]
    return RefusedError(status, code, message[0].upper() + message[1:])
