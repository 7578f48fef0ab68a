"""Tells the operator when the upstream refuses the gateway's own key or passes.

A tenant may be able to provoke a refusal, so one only raises a suspicion. What counts is the answer
to a request of the gateway's own, which is repeated until it is admitted.
"""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from starlette.datastructures import Headers

from prefixwall.gateway.calls import Incoming
from prefixwall.gateway.kinds import UpstreamKind
from prefixwall.gateway.upstreams.choice import IsolationChooser
from prefixwall.gateway.upstreams.vllm import Vllm
from prefixwall.http import passes
from prefixwall.http.bodies import Body
from prefixwall.http.refusals import RefusedError
from prefixwall.http.routes import MODEL_LIST
from prefixwall.tenants.deployment import Deployment
from prefixwall.tenants.directory import Directory
from prefixwall.tenants.principals import Principal

_REFUSALS = (401, 403)
# A key is checked before a body is, so an empty body tests the key and costs nothing.
_HOSTED_PATHS = {
    UpstreamKind.OPENAI: "/v1/chat/completions",
    UpstreamKind.ANTHROPIC: "/v1/messages",
}
# How OpenAI refuses a valid key on a route that it was not made for.
_RESTRICTED_KEY = b"Missing scopes"

# From a path, headers and a body to the status and body of the reply.
Ask = Callable[[str, dict[str, str], Body | None], Awaitable[tuple[int, bytes]]]

logger = logging.getLogger("prefixwall")


@dataclass
class _Suspicion:
    # These two lead to the same account and the same replica again.
    tenant: Principal
    routing: dict[str, str] = field(repr=False)
    problem: str = ""


class CredentialChecks:
    def __init__(self, chooser: IsolationChooser, ask: Ask) -> None:
        self._chooser, self._ask = chooser, ask
        # By the config's table that names the key, and the status. So tenants cannot add many.
        self._suspicions: dict[tuple[str, int], _Suspicion] = {}

    def note(
        self, directory: Directory, tenant: Principal, sent: dict[str, str], status: int
    ) -> None:
        """Takes the headers of a tenant's request as it went upstream, and the reply's status."""
        if status in _REFUSALS:
            settings = directory.config.upstream
            has_own = tenant.name in settings.accounts
            table = f"upstream.accounts.{tenant.name}" if has_own else "upstream"
            routing = {name: sent[name] for name in sent.keys() & {settings.routing_key_header}}
            self._suspicions.setdefault((table, status), _Suspicion(tenant, routing))

    async def reconcile(self, deployment: Deployment) -> list[str]:
        await asyncio.gather(*(self._check(deployment, each) for each in self._suspicions))
        return [each.problem for each in self._suspicions.values() if each.problem]

    async def _check(self, deployment: Deployment, key: tuple[str, int]) -> None:
        suspicion, table, started = self._suspicions[key], key[0], time.monotonic()
        try:
            status, reply = await self._try(deployment.directory, suspicion)
        except RefusedError:
            # Such as for an account that the config no longer has.
            status, reply = 200, b""
        if status in _REFUSALS and _RESTRICTED_KEY not in reply:
            suspicion.problem = _explain(table, status, reply, time.monotonic() - started)
        elif status < 500 and suspicion.problem:
            logger.info("The upstream no longer refuses the requests made under [%s].", table)
            suspicion.problem = ""
        if not suspicion.problem:
            del self._suspicions[key]

    async def _try(self, directory: Directory, suspicion: _Suspicion) -> tuple[int, bytes]:
        isolation = self._chooser.isolation

        async def ask(path: str, body: Body | None) -> tuple[int, bytes]:
            # A pass for the model list fits no other route, so our own replicas run nothing.
            listing = Incoming(directory, suspicion.tenant, MODEL_LIST, Headers(), b"")
            headers = (await isolation.rewrite(listing)).headers | suspicion.routing
            return await self._ask(path, headers, body)

        if not (isinstance(isolation, Vllm) and isolation.router):
            return await ask(_HOSTED_PATHS.get(self._chooser.kind, "/v1/completions"), {})
        # A router may list the models itself, and passes on only a well-formed request.
        status, reply = await ask("/v1/models", None)
        if status in _REFUSALS:
            return status, reply
        try:
            model = json.loads(reply)["data"][0]["id"]
        except (ValueError, LookupError, TypeError):
            return 502, b""
        return await ask("/v1/completions", {"model": model, "prompt": "x", "max_tokens": 1})


def _explain(table: str, status: int, reply: bytes, waited: float) -> str:
    """Never quotes the reply, which may quote the key. Empty if a pass was merely held up."""
    if b'"expired_pass"' in reply:
        fault = passes.clock_fault(reply.decode(errors="replace"), waited)
        return fault and f"A replica refuses the gateway's passes, as {fault}"
    if b'"invalid_pass"' in reply:
        return (
            f"A replica refuses the gateway's passes, as the key under [{table}] is no gateway key "
            "in force there. Name another, or add this one to that replica's config."
        )
    return (
        f"The upstream refuses the key under [{table}] with status {status}. Name a valid one with "
        "key_env or key_file."
    )
