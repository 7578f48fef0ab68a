"""`publish` and `unpublish` on a server. Each engine also computes what is published."""

import asyncio
import logging
from collections.abc import Awaitable, Callable

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope

from prefixwall.approvals.bodies import Body, texts_of, usual_form, write
from prefixwall.approvals.digests import TOKEN_BYTES, PrefixDigests, entry_id, pack
from prefixwall.approvals.rows import DENIED_AS_TOKENS
from prefixwall.approvals.shelf import Shelf
from prefixwall.approvals.text import Text
from prefixwall.core.rule import Action
from prefixwall.engines.api_half import CONFIG_PUBLISHER, PublisherClient
from prefixwall.engines.catalogue_link import CatalogueLink, Prompt
from prefixwall.engines.upkeep import Measure, Upkeep
from prefixwall.errors import PrefixWallError
from prefixwall.http import publisher
from prefixwall.http.bodies import parse_body, read_body, replay_body
from prefixwall.http.buffering import buffered
from prefixwall.http.caller import Caller
from prefixwall.http.publishing import (
    RECEIPT_HEADER,
    Confirmation,
    PublishOutcome,
    least_as_asked,
    pin_asked,
    send_publication,
)
from prefixwall.http.refusals import RefusedError
from prefixwall.http.routes import RANK_HEADER, route_path
from prefixwall.tenants.deployment import Deployment, LiveDeployment

logger = logging.getLogger("prefixwall")


class Publishing:
    def __init__(
        self,
        live: LiveDeployment,
        catalogue: CatalogueLink,
        upkeep: Upkeep,
        client: PublisherClient,
        ranks: Callable[[], int],
    ) -> None:
        self._live, self._catalogue, self._upkeep = live, catalogue, upkeep
        self._client, self._ranks = client, ranks
        # Otherwise a locked database would tie up the threads that reload the config.
        self._one_at_a_time = asyncio.Lock()
        self._warmed: set[str] = set()

    async def warm_files(self, deployment: Deployment, is_starting: bool = False) -> list[str]:
        """Says which files under `publish` are not public. Start-up ends if one is no request.

        Only sending a file shows that. It is sent once, and from then on its pin keeps it warm.
        """
        await self._upkeep.derive()
        if (shelf := self._catalogue.shelf) is None:
            return []
        held_back = dict(shelf.held_back)
        for entry, file in shelf.listed.items():
            if (measure := self._upkeep.measures.get(entry.fingerprint)) and measure.fault:
                held_back[file] = f"{measure.fault}."
        problems = [f"Not published: {file}: {why}" for file, why in held_back.items()]
        public = [each for each in deployment.publications if each.file not in held_back]
        self._warmed &= {each.listing for each in public}
        for each in public:
            if each.listing in self._warmed or self._live.current is not deployment:
                continue
            try:
                async with self._client() as client:
                    receipt = await send_publication(client, each)
            except PrefixWallError as error:
                if is_starting:
                    raise
                problems.append(f"Its text is public, but the server refuses the request: {error}")
            else:
                self._warmed.add(each.listing)
                logger.info("Published %s (%d tokens).", each.file, receipt.tokens)
        return problems

    async def answer(
        self, caller: Caller, app: ASGIApp, scope: Scope, receive: Receive
    ) -> Response:
        """The engine's answer to the request, with a receipt."""
        headers, route = Headers(scope=scope), route_path(scope)
        raw = await read_body(headers, receive, self._live.current.config.max_body)
        body, pin = parse_body(headers, raw), pin_asked(headers)
        if not (texts := texts_of(route, body)):
            raise RefusedError(400, "invalid_value", "This request has no text to publish.")
        others = [header for header in scope["headers"] if header[0] != RANK_HEADER.encode()]

        async def compute(ranks: int) -> Response:
            for rank in range(ranks):
                pinned = [(RANK_HEADER.encode(), b"%d" % rank)] if self._ranks() > 1 else []
                at_rank = {**scope, "headers": [*others, *pinned]}
                response = await buffered(app, at_rank, replay_body(raw, receive))
                if response.status_code != 200:
                    break
            return response

        if caller.name == CONFIG_PUBLISHER:
            outcome, response = PublishOutcome.PUBLISHED, await compute(self._ranks())
        elif caller.requester.action is Action.UNPUBLISH:
            outcome = await self._decide(lambda shelf: self._unpublish(shelf, texts, body, caller))
            response = Response("{}", media_type="application/json")
        else:
            # First in private, so that a request that the engine refuses publishes nothing.
            if (response := await compute(1)).status_code != 200:
                return response
            outcome = await self._decide(lambda shelf: self._publish(shelf, texts, caller, pin))
            if outcome is PublishOutcome.PUBLISHED:
                await compute(self._ranks())
        if response.status_code == 200:
            receipt = await self._receipt(outcome, texts, body)
            response.headers[RECEIPT_HEADER] = receipt.header(pin)
        return response

    async def _decide(self, act: Callable[[Shelf], Awaitable[PublishOutcome]]) -> PublishOutcome:
        async with self._one_at_a_time:
            shelf, replica = self._catalogue.shelf, self._catalogue.replica
            if not (shelf and replica) or replica.fault:
                return PublishOutcome.DATABASE_FAILED
            try:
                outcome = await act(shelf)
            except PrefixWallError as error:
                logger.error("A publisher's request changed nothing. %s", error)
                return PublishOutcome.DATABASE_FAILED
            # Now, so that the receipt is of what is so.
            await asyncio.to_thread(replica.follower.refresh)
            await self._upkeep.derive()
            is_read = not replica.fault and self._catalogue.replica is replica
            return outcome if is_read and self._catalogue.view else PublishOutcome.DATABASE_FAILED

    async def _publish(
        self, shelf: Shelf, texts: list[Text], caller: Caller, pin: bool | None
    ) -> PublishOutcome:
        if shelf.has_unreadable_denial:
            return PublishOutcome.DENIED
        for text in texts:
            if fault := (await self._upkeep.measure(shelf, text)).fault:
                is_denied = fault.startswith(DENIED_AS_TOKENS)
                return PublishOutcome.DENIED if is_denied else PublishOutcome.TOO_SHORT
        catalogue, by = shelf.view.catalogue, f"publisher {caller.name}"
        return (await asyncio.to_thread(publisher.publish, catalogue, texts, by, pin))[0]

    async def _unpublish(
        self, shelf: Shelf, texts: list[Text], body: Body, caller: Caller
    ) -> PublishOutcome:
        catalogue, served, ids = shelf.view.catalogue, self._catalogue.served, []
        if shelf.listed:
            # A file that has just been listed has no row yet to mark.
            await self._upkeep.write_down(at_once=True)
        # Format 2 knew a published body by all of its tokens.
        seed = catalogue.key.seed(served.model_of(self._prompt(body)))
        for text in texts:
            form = usual_form(text)
            packed = pack(await self._catalogue.renderings.render(form.route, write(text, form)))
            whole = packed[: served.whole_blocks(packed) * TOKEN_BYTES]
            ids.append(entry_id(PrefixDigests(seed, whole).joined()))
        by = f"publisher {caller.name}"
        return (await asyncio.to_thread(publisher.unpublish, catalogue, texts, by, ids))[0]

    async def _receipt(
        self, outcome: PublishOutcome, texts: list[Text], body: Body
    ) -> Confirmation:
        shelf = self._catalogue.shelf
        measures = [await self._upkeep.measure(shelf, text) for text in texts] if shelf else []
        receipts = (Confirmation(outcome, m.tokens, self._public_tokens(m, body)) for m in measures)
        return least_as_asked(outcome, receipts)

    def _public_tokens(self, measure: Measure, body: Body) -> int:
        if (shelf := self._catalogue.shelf) is None:
            return 0
        public = self._catalogue.look_up_tokens(shelf, self._prompt(body), measure.packed, "")
        return self._catalogue.served.whole_blocks(measure.packed[: public.tokens * TOKEN_BYTES])

    def _prompt(self, body: Body) -> Prompt:
        """Only for the adapter that the body names."""
        model = str(body.get("model") or "")
        return Prompt((), "" if model in self._catalogue.served.names else model)
