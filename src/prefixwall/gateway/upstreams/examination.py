"""Finds out what a self-hosted upstream is, and opens what the start-up proof shows to be safe."""

import asyncio
import functools
import logging
import secrets
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import httpx

from prefixwall.config.schema import DEFAULT_TENANT_HEADER
from prefixwall.core.rule import PolicyName, Requester, one_off
from prefixwall.engines.findings import parse_release
from prefixwall.engines.http_probes import COMPLETIONS, TEXT_BODIES, HttpSender, answer_of
from prefixwall.engines.proof import Probe, prove_isolation, random_tokens
from prefixwall.engines.sglang import routes as sglang_plugin
from prefixwall.engines.vllm.routes import VLLM_ROUTES
from prefixwall.engines.vllm.switches import OLDEST_WITH_SOUND_SALTS
from prefixwall.errors import PrefixWallError
from prefixwall.gateway.address import Address
from prefixwall.gateway.kinds import UpstreamKind
from prefixwall.gateway.upstreams import sglang
from prefixwall.gateway.upstreams.adapters import Models
from prefixwall.gateway.upstreams.keys import bearer
from prefixwall.gateway.upstreams.own_server import OwnServer, RoutedServer
from prefixwall.gateway.upstreams.vllm import UNSALTED_IN_OLD_VLLM, Vllm
from prefixwall.http import passes
from prefixwall.http.bodies import Body
from prefixwall.http.routes import MODEL_LIST
from prefixwall.http.usage_fields import value_at
from prefixwall.tenants.directory import Directory

_VLLM_WITH_KNOWN_ROUTES, _SGLANG_WITH_KNOWN_ROUTES = (0, 32), (1, 0)
# vllm-router and smg both write these bodies anew, without the salt.
_UNSALTED_BY_ROUTERS = frozenset({"POST /rerank", "POST /v1/embeddings", "POST /v1/rerank"})
# Routing keys with which to look for a replica that is unlike the rest.
_SURVEYED_KEYS = 16
# A router under load may send the odd request elsewhere, so not every trial has to hit. One that
# picks between two replicas by chance gets this many once in a thousand proofs.
_AFFINITY_TRIALS, _AFFINITY_HITS = 32, 25
# Both scopes of a proof are this tenant's, so that only the scope header keeps them apart.
_PROOF_TENANT = "prefixwall-gateway-proof"

_SET_ROUTING = "set `routing` under [upstream]; see docs/fleet.md."
_USE_GATEWAY_KEY = (
    "On that server, run `prefixwall keys add NAME --role gateway`, and name the key with key_env "
    "or key_file under [upstream]."
)
_PASS_REFUSALS = {
    "invalid_pass": f"the key is no gateway key of every replica. {_USE_GATEWAY_KEY}",
    "invalid_api_key": "no pass reaches it. Have the router pass on `Authorization` or `baggage`. "
    "If [upstream] names no key, name a gateway key.",
    "invalid_tenant": f"its replies lack {passes.ACCEPTED_HEADER}. Have the router pass that on.",
}

logger = logging.getLogger("prefixwall")


async def examine(
    kind: UpstreamKind, address: Address, key: str | None, directory: Directory
) -> Vllm:
    settings = directory.config.upstream
    # One routing key keeps the proof on one replica.
    pinned = {settings.routing_key_header: secrets.token_hex(16)}
    connect = functools.partial(
        httpx.AsyncClient, base_url=address.root, trust_env=address.uses_tls
    )

    async def list_cards() -> list[Body]:
        async with connect(headers=bearer(key)) as client:
            return list((await client.get("/v1/models")).json()["data"])

    async with connect(
        headers=pinned if settings.is_routed else bearer(key),
        timeout=httpx.Timeout(settings.timeout_seconds, connect=10),
    ) as client:
        examiner = _Examiner(client, key, directory, kind is UpstreamKind.SGLANG)
        try:
            upstream = await (examiner.routed() if settings.is_routed else examiner.direct())
        except httpx.HTTPError as error:
            raise PrefixWallError(
                f"No answer from {address.root} ({type(error).__name__}). Start the upstream "
                "first, and check --upstream."
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise PrefixWallError(
                f"{address.root} does not answer as {kind} does. Check --upstream and --kind."
            ) from None
    if isinstance(upstream, OwnServer):
        return upstream
    await (models := Models(list_cards)).relist()
    return replace(upstream, models=models)


@dataclass(frozen=True, repr=False)
class _Examiner:
    """Salts must share nothing at all. The proof of `prefixwall serve` allows for `selective`."""

    client: httpx.AsyncClient
    key: str | None
    directory: Directory
    is_sglang: bool

    async def direct(self) -> Vllm:
        """The config names no router, but there may be one. vllm-router and smg list workers."""
        if (listing := await self.client.get("/v1/models")).status_code in (401, 403):
            raise self._key_refused()
        owners = [value_at(model, "owned_by") for model in _field_of(listing, "data") or ()]
        # Whatever --kind says, since `vllm` is the default and stands for `prefixwall serve` too.
        if "sglang" in owners and await self._is_own_server():
            server = await self._own_server(listing, sglang.SGLANG_RESERVED_TOKENS)
            return replace(server, routes=sglang_plugin.SGLANG_ROUTES)
        is_router = isinstance(await self._get("/workers", "workers"), list)
        try:
            engine = await (self._sglang(listing) if self.is_sglang else self._vllm(listing))
        except PrefixWallError as error:
            if is_router:
                raise PrefixWallError(f"The upstream is a router, so {_SET_ROUTING}") from None
            raise PrefixWallError(f"{error} If the upstream is a router, {_SET_ROUTING}") from None
        if is_router and type(engine) is Vllm:
            logger.warning("The upstream is a router, so %s", _SET_ROUTING)
            return replace(engine, closed=_UNSALTED_BY_ROUTERS.union(engine.closed))
        return engine

    async def _vllm(self, listing: httpx.Response) -> Vllm:
        _require_sound(version := await self._vllm_version())
        if await self._is_own_server():
            return replace(await self._own_server(listing), closed=_closed_in(version))
        sender, repeated = HttpSender(self.client), (one_off(), random_tokens(130))
        sender.read_model(listing)
        # Twice, since some releases of vLLM leave the details out on a miss.
        usage = [(await sender.complete(*repeated))["usage"] for _ in range(2)][-1]
        if usage.get("prompt_tokens_details") is not None:
            await prove_isolation(sender.token_probe, sender.longest, PolicyName.ISOLATE)
        else:
            # Without --enable-prompt-tokens-details, this is the one route that reports hits.
            await prove_isolation(*await sender.text_probe("/v1/responses"), PolicyName.ISOLATE)
        return Vllm(self.key, closed=_closed_in(version))

    async def _sglang(self, listing: httpx.Response) -> Vllm:
        sender, info = HttpSender(self.client), await self.client.get("/server_info")
        sender.read_model(listing)
        sender.longest -= sglang.SGLANG_RESERVED_TOKENS
        # Where the cache is smaller than the context, SGLang takes only shorter prompts.
        if too_long := _field_of(info, "max_req_input_len"):
            sender.longest = min(sender.longest, too_long - 1)
        await prove_isolation(sender.token_probe, sender.longest, PolicyName.ISOLATE)
        if parse_release(str(_field_of(info, "version"))) >= _SGLANG_WITH_KNOWN_ROUTES:
            return sglang.Sglang(self.key, sglang.SGLANG_ROUTES)
        # An older or unknown SGLang may ignore the salt on any route, so only proved ones open.
        await prove_isolation(*await sender.text_probe("/v1/chat/completions"), PolicyName.ISOLATE)
        return sglang.Sglang(self.key, sglang.OLD_SGLANG_ROUTES)

    async def _own_server(self, listing: httpx.Response, reserved_tokens: int = 0) -> OwnServer:
        header = self.directory.config.upstream.tenant_header or DEFAULT_TENANT_HEADER
        server = OwnServer(self.key, header.lower())

        async def wants_a_tenant(headers: dict[str, str]) -> bool:
            response = await self.client.post("/tokenize", json={"prompt": "x"}, headers=headers)
            return bool(_field_of(response, "error.code") == "invalid_tenant")

        if not await wants_a_tenant({}):
            problem = "The upstream is `prefixwall serve`, and the key is no gateway key."
            raise PrefixWallError(f"{problem} {_USE_GATEWAY_KEY}")
        if await wants_a_tenant({header: _PROOF_TENANT}):
            raise PrefixWallError(
                f"The upstream does not read the tenant from {header}. Set tenant_header under "
                "[upstream] to the `header` of this gateway in the upstream's config."
            )
        sender = HttpSender(self.client, lambda _, __, scope: self._identify(server, scope), False)
        sender.read_model(listing)
        await prove_isolation(sender.token_probe, sender.longest - reserved_tokens)
        return server

    async def routed(self) -> Vllm:
        """Routers hide routes, refuse token ids and rewrite bodies. So this sends only text."""
        if self.key and (server := await self._own_replicas()):
            return server
        router = self.directory.config.upstream
        sender = HttpSender(self.client, lambda *_: bearer(self.key))
        if not (replies := await self._survey(sender)):
            raise self._key_refused()
        for reply in replies:
            answer_of(reply)
        if self.is_sglang:
            sender.longest -= sglang.SGLANG_RESERVED_TOKENS
        else:
            _require_sound(await self._vllm_version(replies))
        await self._prove_one_replica(sender, PolicyName.ISOLATE)
        proved = {f"POST {COMPLETIONS}"}
        for path in sorted(TEXT_BODIES.keys() - {COMPLETIONS}):
            try:
                probe, longest = await sender.text_probe(path)
                await prove_isolation(probe, longest, PolicyName.ISOLATE, one_tier=True)
                proved.add(f"POST {path}")
            except PrefixWallError as error:
                logger.warning("%s stays closed. %s", path, error)
        if self.is_sglang:
            return sglang.Sglang(self.key, {MODEL_LIST, *proved}, router=router)
        return Vllm(self.key, closed=VLLM_ROUTES.salted_inference - proved, router=router)

    async def _own_replicas(self) -> RoutedServer | None:
        """None if no replica knows what a pass is."""
        server = RoutedServer(
            self.key, DEFAULT_TENANT_HEADER, router=self.directory.config.upstream
        )

        def credentials(route: str, body: Body, requester: Requester) -> dict[str, str]:
            identity = self._identify(server, requester)
            return passes.carriers(server.pass_for(route, passes.prompt_digest(body), identity))

        sender = HttpSender(self.client, credentials, salted=False)
        replies = await self._survey(sender)
        if not any(accepted := [passes.ACCEPTED_HEADER in reply.headers for reply in replies]):
            return None
        for reply in replies:
            answer_of(reply)
        if not all(accepted):
            raise PrefixWallError(
                "Some replicas behind the router are `prefixwall serve`, and some are not. Take "
                "the others out of the router."
            )
        # A router hides which engines are behind it, and they may be of both kinds.
        sender.longest -= sglang.SGLANG_RESERVED_TOKENS
        await self._prove_one_replica(sender, PolicyName.SELECTIVE)
        path = "/v1/responses"
        salted = await replace(sender, salted=True).post(path, one_off(), TEXT_BODIES[path]("x"))
        refuses_salt = salted.is_client_error and "cache_salt" in salted.text
        closed = _closed_in(await self._vllm_version(replies))
        if self.is_sglang:
            # A pass's digest does not cover this route's prompt, so a stolen one would fit any.
            closed = {*closed, "POST /generate"}
            server = replace(server, routes=sglang_plugin.SGLANG_ROUTES)
        return replace(server, closed=closed, salts_responses=not refuses_salt)

    async def _survey(self, sender: HttpSender) -> list[httpx.Response]:
        """Replies to a short prompt from many replicas. Empty if the credentials are not taken."""
        headers = sender.credentials(MODEL_LIST, {}, one_off())
        if not _is_admitted(listing := await self.client.get("/v1/models", headers=headers)):
            return []
        sender.read_model(listing)
        body = {"model": sender.model, **TEXT_BODIES[COMPLETIONS]("x")}

        async def ask() -> httpx.Response:
            headers = sender.credentials(f"POST {COMPLETIONS}", body, one_off())
            headers[self.directory.config.upstream.routing_key_header] = secrets.token_hex(16)
            return await self.client.post(COMPLETIONS, json=body, headers=headers)

        replies = await asyncio.gather(*(ask() for _ in range(_SURVEYED_KEYS)))
        if not any([_is_admitted(reply) for reply in replies]):  # noqa: C419 (each may raise)
            return []
        if sender.model == "unknown" and not replies[0].is_success:
            raise PrefixWallError(
                'The router calls the model "unknown", as smg does if its workers want a key. '
                "Register each worker with its model; see docs/fleet.md."
            )
        return replies

    async def _prove_one_replica(self, sender: HttpSender, policy: PolicyName) -> None:
        probe, longest = await sender.text_probe(COMPLETIONS)

        async def require_one_cache(prompt: list[int]) -> None:
            if not await one_cache_answers(probe, len(prompt)):
                header = self.directory.config.upstream.routing_key_header
                raise PrefixWallError(
                    f"The router does not send requests with the same {header} header to the same "
                    "replica, so the start-up proof cannot show isolation. Have it hash on that "
                    "header, or set routing_header under [upstream] to the one that it reads."
                )

        await prove_isolation(probe, longest, policy, check=require_one_cache)

    def _identify(self, server: OwnServer, requester: Requester) -> dict[str, str]:
        return server.identify(self.directory.secret, _PROOF_TENANT, b"", requester)

    async def _is_own_server(self) -> bool:
        status = await self.client.get("/prefixwall/status")
        return status.is_success or _field_of(status, "error.code") == "route_forbidden"

    async def _vllm_version(self, replies: Sequence[httpx.Response] = ()) -> str:
        """Some routers hide /version, but vLLM also names its release in each reply, by default."""
        prints = (str(_field_of(reply, "system_fingerprint")) for reply in replies)
        if versions := [each.removeprefix("vllm-") for each in prints if each.startswith("vllm-")]:
            return min(versions, key=parse_release)
        return str(await self._get("/version", "version"))

    async def _get(self, path: str, field: str) -> Any:
        return _field_of(await self.client.get(path), field)

    def _key_refused(self) -> PrefixWallError:
        return PrefixWallError(
            f"{self.client.base_url} refuses the gateway's key. Name a valid one with key_env or "
            "key_file under [upstream] in the config."
        )


async def one_cache_answers(probe: Probe, length: int) -> bool:
    """Whether a prompt finds the one sent before it, as it must for a miss to prove anything.

    The two differ in their last token, so that a router which hashes the text parts them.
    """
    loner, hits = one_off(), 0
    for _ in range(_AFFINITY_TRIALS):
        await probe(loner, prompt := random_tokens(length))
        hits += await probe(loner, [*prompt[:-1], prompt[-1] + 1]) > 0
    return hits >= _AFFINITY_HITS


def _is_admitted(response: httpx.Response) -> bool:
    """Raises if it is `prefixwall serve` that refuses, since nothing else is then worth trying."""
    reason = _PASS_REFUSALS.get(code := str(_field_of(response, "error.code")))
    if code == "expired_pass":
        waited = response.elapsed.total_seconds()
        reason = passes.clock_fault(response.text, waited) or "a pass came too late. Try again."
    if reason:
        raise PrefixWallError(f"Behind the router is `prefixwall serve`, and {reason}")
    return response.status_code not in (401, 403)


def _require_sound(version: str) -> None:
    if (release := parse_release(version)) < OLDEST_WITH_SOUND_SALTS:
        found = "is vLLM {}.{}".format(*release) if any(release) else "names no release at /version"
        sound = "{}.{}".format(*OLDEST_WITH_SOUND_SALTS)
        raise PrefixWallError(
            f"The upstream {found}, and vLLM before {sound} has known bugs in cache_salt. "
            "Upgrade it, or check --kind."
        )


def _closed_in(version: str) -> Collection[str]:
    return UNSALTED_IN_OLD_VLLM if parse_release(version) < _VLLM_WITH_KNOWN_ROUTES else ()


def _field_of(response: httpx.Response, path: str) -> Any:
    """None unless the answer is JSON with that field."""
    try:
        return value_at(response.json(), path)
    except ValueError:
        return None
