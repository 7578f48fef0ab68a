"""Derives tokens from text, with the server's own template, and remembers them for a while."""

import asyncio
import contextvars
import hashlib
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence

from cachetools import TTLCache

from prefixwall.approvals.bodies import Body, Form, Sent, usual_form, write
from prefixwall.approvals.digests import TOKEN_BYTES, pack
from prefixwall.approvals.drafts import Shape, drafts, shape_for, spare_tokens
from prefixwall.approvals.index import common_bytes
from prefixwall.approvals.text import Text
from prefixwall.core.rule import Namespace
from prefixwall.engines.stand_ins import ABRIDGEMENTS
from prefixwall.logs import log_error

MAX_BYTES = 64 * 2**20
LIFETIME_SECONDS = 300
# What an item costs besides its tokens, rounded up.
_ITEM_BYTES = 1024

# Renders a body as that route would, for the base model. No tokens mean that it was refused.
Render = Callable[[str, Body], Awaitable[Sequence[int]]]
Decode = Callable[[Sequence[int]], str]
# Gives the same tokens more cheaply, or none.
Shortcut = Callable[[], Awaitable[bytes]] | None


def common_tokens(first: bytes, second: bytes) -> int:
    return common_bytes(first, second) // TOKEN_BYTES


class Renderings:
    """Tokens are packed, as `digests.pack` gives them.

    No scope uses another's renderings, or a quick answer would show what that one has sent.
    """

    def __init__(
        self,
        render: Render,
        decode: Decode | None = None,
        max_bytes: int = MAX_BYTES,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.render, self._max_bytes, self._clock = render, max_bytes, clock
        self._decode = decode
        self.forget()

    def forget(self) -> None:
        """A rendering that is under way goes into the old cache, and so is forgotten too."""
        self._known: TTLCache[Hashable, bytes] = TTLCache(
            self._max_bytes, LIFETIME_SECONDS, self._clock, _size
        )
        # Requests that arrive together, such as the choices of one with n > 1, share the work.
        self._under_way: dict[Hashable, asyncio.Task[bytes]] = {}

    async def usual(self, text: Text) -> bytes:
        """For a request that has this very text, and no switches."""
        return await self._derive(text, shape_for(text, text), usual_form(text))

    async def of_entry(self, name: Hashable, text: Text, sent: Sent, scope: Namespace) -> bytes:
        """`name` stands for the text."""
        return await self._cached((scope, name), text, sent)

    async def preamble_length(self, sent: Sent, scope: Namespace, prompt: Sequence[int]) -> int:
        """How many leading tokens follow from the request's own tools and opening turns alone."""
        opening = Sent(sent.text.opening, sent.form)

        async def shortcut() -> bytes:
            """Tokenizing a long text twice more would treble the cost of a request."""
            text, decode = opening.text, self._decode
            for each in ABRIDGEMENTS:
                if not decode or (abridged := each.of(text)) == text:
                    break
                short = await self._of_opening(Sent(abridged, sent.form), scope)
                found = await asyncio.to_thread(each.find_in, prompt, text, short, decode)
                if found is not None:
                    return found
            return b""

        tokens = await self._of_opening(opening, scope, shortcut)
        return common_tokens(tokens, pack(prompt[: len(tokens) // TOKEN_BYTES]))

    async def _of_opening(self, sent: Sent, scope: Namespace, shortcut: Shortcut = None) -> bytes:
        digest = hashlib.sha256(sent.text.identity().encode()).digest()
        return await self._cached((scope, digest), sent.text, sent, shortcut)

    async def _cached(
        self, name: Hashable, text: Text, sent: Sent, shortcut: Shortcut = None
    ) -> bytes:
        shape, known, under_way = shape_for(text, sent.text), self._known, self._under_way
        # A hash, since a client can make the switches as long as it likes.
        key = name, shape, sent.form._replace(switches=hashlib.sha256(sent.form.switches).digest())
        if (tokens := known.get(key)) is not None:
            return tokens

        async def learn(form: Form) -> bytes:
            try:
                tokens = await shortcut() if shortcut else b""
                tokens = tokens or await self._derive(text, shape, form)
            except Exception as error:
                log_error(error)
                return b""
            finally:
                del under_way[key]
            if _size(tokens) <= known.maxsize:
                known[key] = tokens
            return tokens

        if key not in under_way:
            # In a context of its own, so that nothing of the current request reaches the renderer.
            under_way[key] = asyncio.create_task(learn(sent.form), context=contextvars.Context())
        # One client that hangs up must not cancel the work for the others.
        return await asyncio.shield(under_way[key])

    async def _derive(self, text: Text, shape: Shape, form: Form) -> bytes:
        bodies = [write(draft, form) for draft in drafts(text, shape)]
        first, *others = [pack(await self.render(form.route, body)) for body in bodies]
        if not others:
            return first
        length = common_tokens(first, others[0])
        # If the renderings never differ, nothing shows where the template puts the dummies.
        if length * TOKEN_BYTES == min(len(first), len(others[0])):
            return b""
        return first[: max(length - spare_tokens(shape), 0) * TOKEN_BYTES]


def _size(tokens: bytes) -> int:
    return len(tokens) + _ITEM_BYTES
