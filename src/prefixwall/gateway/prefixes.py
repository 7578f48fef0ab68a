"""How much of a hosted API's prompt is published.

The gateway cannot see how a provider renders a request, so it compares the request itself, piece
by piece in the order of rendering. A field that it does not know might be rendered anywhere, and
counts as coming first.
"""

from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import takewhile
from typing import Any, NamedTuple

from prefixwall.asgi.bodies import Body
from prefixwall.gateway.structure import api_objects

# Both are removed for either provider, since relays translate one into the other.
MARKERS = ("cache_control", "prompt_cache_breakpoint")

_IN_ORDER = ("tools", "system", "messages", "input")
# These put no text of the client's into the prompt.
_NOT_TEXT = frozenset(
    {
        *("frequency_penalty", "logit_bias", "presence_penalty", "seed", "temperature"),
        *("top_k", "top_p", "n", "logprobs", "top_logprobs", "stop", "stop_sequences"),
        *("max_completion_tokens", "max_output_tokens", "max_tokens", "max_tool_calls"),
        *("reasoning", "reasoning_effort", "thinking", "verbosity", "truncation"),
        *("parallel_tool_calls", "tool_choice", "include", "stream", "stream_options"),
        *("metadata", "safety_identifier", "user", "model", "store", "background"),
        *("inference_geo", "service_tier", "speed", "diagnostics"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    }
)
# Of these, only the output schema is text.
_WITH_A_FORMAT = ("output_config", "text")
_TEXT_TYPES = ("text", "input_text")


class Piece(NamedTuple):
    """`holder[key]` is the piece in the request: a tool, a content part or a whole text."""

    value: object
    holder: Any = None
    key: int | str = 0
    role: object = None


class Marker(NamedTuple):
    node: Body
    name: str
    value: object


class Published:
    def __init__(self, bodies: Iterable[Body]) -> None:
        self._prompts: list[list[object]] = []
        for body in map(deepcopy, bodies):
            take_markers(body)
            self._prompts.append([piece.value for piece in _pieces(body)])

    def prefix_of(self, body: Body) -> list[Piece]:
        """The longest run of first pieces that a publication has too. `body` has no markers."""
        runs = (
            [piece for piece, _ in takewhile(_alike, zip(_pieces(body), prompt, strict=False))]
            for prompt in self._prompts
        )
        return max(runs, key=len, default=[])


def take_markers(body: Body) -> list[Marker]:
    return [
        Marker(node, name, node.pop(name))
        for node in api_objects(body)
        for name in MARKERS
        if name in node
    ]


def restore_markers(markers: list[Marker], name: str, prefix: list[Piece]) -> bool:
    """Puts back those of one name that lie within `prefix`, and tells whether there were any."""
    parts = [piece.holder[piece.key] for piece in prefix if piece.holder] if markers else []
    inside = {id(node) for node in api_objects({"parts": parts})}
    kept = [
        each for each in markers if each.name == name and each.value and id(each.node) in inside
    ]
    for marker in kept:
        marker.node[name] = marker.value
    return bool(kept)


def _alike(pair: tuple[Piece, object]) -> bool:
    return pair[0].value == pair[1]


def _pieces(body: Body) -> Iterator[Piece]:
    yield Piece(_preamble(body))
    for name in _IN_ORDER:
        items = body.get(name)
        if name in ("tools", "system") or not isinstance(items, list):
            yield from _parts(body, name, name)
        else:
            for item in items:
                yield from _message(item)


def _preamble(body: Body) -> Body:
    fields = {name: body[name] for name in body.keys() - _NOT_TEXT if name not in _IN_ORDER}
    for name in _WITH_A_FORMAT:
        if isinstance(fields.get(name), dict):
            fields[name] = fields[name].get("format")
    # The format that is the default.
    return {name: value for name, value in fields.items() if value not in (None, {"type": "text"})}


def _message(item: object) -> Iterator[Piece]:
    if not isinstance(item, dict):
        yield Piece(item)
        return
    heading = {name: value for name, value in item.items() if name != "content"}
    yield Piece({"type": "message"} | heading)
    yield from _parts(item, "content", item.get("role"))


def _parts(holder: Body, key: str, role: object) -> Iterator[Piece]:
    content = holder.get(key)
    if isinstance(content, list):
        for index, part in enumerate(content):
            yield Piece((key, _plain(part)), content, index, role)
    elif content is not None:
        yield Piece((key, content), holder, key, role)


def _plain(part: object) -> object:
    """A text part says the same as its bare text."""
    if isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] in _TEXT_TYPES:
        return part["text"]
    return part
