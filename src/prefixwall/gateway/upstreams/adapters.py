"""Before a stock engine, the gateway itself keeps a tenant to its own adapters."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Iterator, Set

import httpx

from prefixwall.config.adapters import LONGEST_NAME
from prefixwall.gateway.calls import Incoming
from prefixwall.gateway.payloads import Payload
from prefixwall.http.bodies import Body
from prefixwall.http.json_walk import fields, walk
from prefixwall.http.model_list import is_adapter, no_such_model
from prefixwall.http.stored_responses import CREATE_RESPONSE

_RELIST_SECONDS = 2
# How the types of a message's parts begin.
_USUAL_KINDS = frozenset(
    {
        *("audio", "file", "image", "input", "output", "prompt", "reasoning", "refusal", "text"),
        *("thinking", "tool", "video"),
    }
)


class Models:
    """The upstream's models. Any name but a base model's may be an adapter's, listed or not."""

    def __init__(self, list_cards: Callable[[], Awaitable[list[Body]]]) -> None:
        self._list_cards = list_cards
        self._bases: Collection[str] = ()
        self.adapters: Collection[str] = ()
        self._next_listing, self._listing = 0.0, asyncio.Lock()

    async def require_allowed(self, request: Incoming, is_sglang: bool) -> None:
        """Another tenant's adapter and an unknown name get the same answer, after the same work."""
        if await self._names_others(request, is_sglang):
            # The upstream may have a new base model.
            await self.relist()
            if await self._names_others(request, is_sglang):
                raise no_such_model()

    async def relist(self) -> None:
        async with self._listing:
            if time.monotonic() < self._next_listing:
                return
            with contextlib.suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
                cards = await self._list_cards()
                self._bases = [card["id"] for card in cards if not is_adapter(card, cards)]
                self.adapters = [card["id"] for card in cards if is_adapter(card, cards)]
            self._next_listing = time.monotonic() + _RELIST_SECONDS

    async def _names_others(self, request: Incoming, is_sglang: bool) -> bool:
        usual = _USUAL_KINDS.difference(self.adapters)
        names = await request.work(_read_adapters, request.route, is_sglang, self._bases, usual)
        return not all(name and request.directory.may_use(request.tenant, name) for name in names)


def _read_adapters(
    payload: Payload, route: str, is_sglang: bool, bases: Collection[str], usual: Set[str]
) -> set[str]:
    """Each name that the engine may take for an adapter's. One that is no name comes as ""."""
    body = payload.body
    names = _on_sglang(body, bases, route) if is_sglang else _on_vllm(body, bases, route, usual)
    return {n if isinstance(n, str) and len(n) <= LONGEST_NAME else "" for n in names if n}


def _on_vllm(body: Body, bases: Collection[str], route: str, usual: Set[str]) -> Iterator[object]:
    if body.get("model") not in bases:
        yield body.get("model")
    # vLLM applies an adapter whose name is the start of a part's type. On Anthropic's routes it
    # takes only a fixed list of types, and turns them into its own.
    kinds = {"text", "image"} if "/v1/messages" in route else set()
    messages = () if kinds else walk([body.get("messages")], fields())
    for part in walk((message.get("content") for message in messages), fields()):
        kind = str(part.get("type") or "")
        kinds |= {kind.partition("_")[0], kind.removeprefix("input_").partition("_")[0]}
    yield from kinds - usual


def _on_sglang(body: Body, bases: Collection[str], route: str) -> Iterator[object]:
    paths, model = body.get("lora_path"), body.get("model")
    yield from paths if isinstance(paths, list) else [paths]
    if isinstance(model, str) and model not in bases:
        base = next((b for b in bases if model.startswith(f"{b}:")), model.partition(":")[0])
        yield model[len(base) + 1 :].strip()
        # Only this route looks at the part before the colon, and says if it is an adapter's name.
        if route == CREATE_RESPONSE and base not in bases:
            yield from (model, base.strip())
