"""Request bodies that the operator publishes, and the route that each one belongs to."""

import functools
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefixwall.errors import PrefixWallError

MAX_PUBLICATION_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Publication:
    file: Path = field(compare=False)
    body: dict[str, Any] = field(repr=False)

    @functools.cached_property
    def listing(self) -> str:
        """Names this version of the file."""
        return hashlib.sha256(json.dumps(self.body).encode()).hexdigest()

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
