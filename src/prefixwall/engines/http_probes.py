"""Sends the start-up proof's prompts over HTTP, as token ids or as text."""

import math
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx

from prefixwall.core.rule import Requester, one_off
from prefixwall.engines.proof import Probe
from prefixwall.errors import PrefixWallError
from prefixwall.http.bodies import Body
from prefixwall.http.usage_fields import cached_tokens, prompt_tokens

# The headers for a route, a body and a cache scope.
Credentials = Callable[[str, Body, Requester], dict[str, str]]


def _chat(text: str) -> Body:
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 1}


COMPLETIONS = "/v1/completions"
# For each route that generates, the least body that sends it a text.
TEXT_BODIES: dict[str, Callable[[str], Body]] = {
    COMPLETIONS: lambda text: {"prompt": text, "max_tokens": 1, "user": "proof"},
    "/v1/chat/completions": _chat,
    "/v1/messages": _chat,
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1, "store": False},
}

_ASSUMED_CONTEXT = 2048
# Every letter once, when sent as text.
_SAMPLE = list(range(100, 126))


@dataclass
class HttpSender:
    client: httpx.AsyncClient
    credentials: Credentials = lambda route, body, requester: {}
    # If not, the credentials alone must keep two scopes apart.
    salted: bool = True
    model: str = ""
    longest: int = 0

    def read_model(self, listing: httpx.Response) -> None:
        model = answer_of(listing)["data"][0]
        self.model, self.longest = model["id"], (model.get("max_model_len") or _ASSUMED_CONTEXT) - 2

    async def post(self, path: str, requester: Requester, fields: Body) -> httpx.Response:
        body = {"model": self.model, **fields}
        if self.salted:
            body["cache_salt"] = requester.salt
        headers = self.credentials(f"POST {path}", body, requester)
        return await self.client.post(path, json=body, headers=headers)

    async def complete(self, requester: Requester, tokens: list[int]) -> Any:
        fields = TEXT_BODIES[COMPLETIONS]("") | {"prompt": tokens}
        return answer_of(await self.post(COMPLETIONS, requester, fields))

    async def token_probe(self, requester: Requester, tokens: list[int]) -> int:
        return cached_tokens(await self.complete(requester, tokens)) or 0

    async def text_probe(self, path: str) -> tuple[Probe, int]:
        """A probe that sends one letter for each token id, and how many letters fit."""

        async def send(requester: Requester, tokens: list[int]) -> tuple[int, int]:
            text = " ".join(string.ascii_lowercase[token % 26] for token in tokens)
            reply = answer_of(await self.post(path, requester, TEXT_BODIES[path](text)))
            if (prompt := prompt_tokens(reply)) is None:
                raise LookupError("the reply counts no prompt tokens")
            return prompt, cached_tokens(reply) or 0

        # The proof may fill the context, so measure what the chat template and a letter take of it.
        once, _ = await send(one_off(), _SAMPLE)
        twice, _ = await send(one_off(), _SAMPLE * 2)
        template = max(0, 2 * once - twice)
        tokens_per_letter = max(1, math.ceil((twice - once) / len(_SAMPLE)))

        async def probe(requester: Requester, tokens: list[int]) -> int:
            _, cached = await send(requester, tokens)
            return math.ceil(max(0, cached - template) / tokens_per_letter)

        return probe, (self.longest - template) // tokens_per_letter


def answer_of(response: httpx.Response) -> Any:
    if not response.is_success:
        raise PrefixWallError(
            f"The start-up proof needs {response.url.path}, which answered {response.status_code}."
        )
    return response.json()
