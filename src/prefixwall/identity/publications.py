"""Request bodies that the operator publishes, and the route that each one belongs to."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx

from prefixwall.errors import PrefixWallError

# "publish" or "unpublish". With it, a key that cannot publish is refused and not simply served.
ACTION_HEADER = "x-prefixwall-action"
MAX_PUBLICATION_BYTES = 32 * 2**20

_OUTPUT_FIELDS = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")


@dataclass(frozen=True)
class Publication:
    file: Path = field(compare=False)
    body: dict[str, Any] = field(repr=False)

    @property
    def route(self) -> str:
        if "messages" not in self.body:
            return "/v1/completions" if "prompt" in self.body else "/v1/responses"
        tools = self.body.get("tools")
        anthropic_tools = isinstance(tools, list) and any(
            isinstance(tool, dict) and "input_schema" in tool for tool in tools
        )
        return (
            "/v1/messages" if "system" in self.body or anthropic_tools else "/v1/chat/completions"
        )

    async def send(self, client: httpx.AsyncClient, withdraw: bool = False) -> int:
        """Sends the prompt for one output token, and returns its length in tokens."""
        body = {key: value for key, value in self.body.items() if key not in _OUTPUT_FIELDS}
        if self.route == "/v1/responses":
            body |= {"max_output_tokens": 1, "store": False, "background": False}
        else:
            body["max_tokens"] = 1
        if "model" not in body:
            body["model"] = self._answer(await client.get("/v1/models"))["data"][0]["id"]
        headers = {ACTION_HEADER: "unpublish" if withdraw else "publish"}
        usage = self._answer(await client.post(self.route, json=body, headers=headers))["usage"]
        parts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        return int(usage.get("prompt_tokens") or sum(usage.get(part) or 0 for part in parts))

    def _answer(self, response: httpx.Response) -> Any:
        if response.is_success:
            return response.json()
        # The server's own message can quote the prompt, and this one is logged.
        remedy = {
            401: "Use a key from `prefixwall keys add NAME --role publisher`.",
            403: "Use a key from `prefixwall keys add NAME --role publisher`.",
            404: 'Check the URL and the body\'s "model".',
        }.get(response.status_code, "Send the file to that route yourself to see the reason.")
        raise PrefixWallError(
            f"{self.file}: {response.url.path} answered {response.status_code}. {remedy}"
        )


def read_publication(file: Path) -> Publication:
    try:
        if file.stat().st_size > MAX_PUBLICATION_BYTES:
            raise PrefixWallError(f"{file}: larger than the 32 MiB that a request body may have.")
        body = json.loads(file.read_bytes())
    except OSError as error:
        raise PrefixWallError(f"{file}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise PrefixWallError(f"{file}: not JSON ({error}). Save one request body in it.") from None
    if not isinstance(body, dict) or not body.keys() & {"messages", "prompt", "input"}:
        raise PrefixWallError(
            f'{file}: not a request body. It needs one object with "messages", "prompt" or "input".'
        )
    return Publication(file, body)
