"""How much of a hosted API's prompt is published, or common to a tenant's users.

The gateway cannot see how a provider renders a request, so it compares the request itself, piece
by piece in the order of rendering. A field that it does not know might be rendered anywhere, and
counts as coming first.
"""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from prefixwall.approvals.bodies import OPENING_ROLES
from prefixwall.gateway.hosted.grammars import grammar_sources
from prefixwall.http.bodies import Body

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
# Within these fields, only the output schema under "format" reaches the prompt.
_WITH_A_FORMAT = ("output_config", "text")
_TEXT_TYPES = ("text", "input_text")
# The log names only these, as the name of any other field is the client's own text.
_NAMED_IN_LOG = (
    *("context_management", "fallbacks", "functions", "instructions", "output_config"),
    *("output_format", "prediction", "prompt", "response_format", "text", "web_search_options"),
)
# How models are known to spell the start of a turn. No provider says that it escapes these.
_FORGED_TURN = re.compile(r"<\||(\n\n|\\n\\n)(Human|Assistant):")
_LONGEST_FORGERY = 16


class Piece(NamedTuple):
    """One unit of the comparison: the top-level fields, a tool, a message's head or a part."""

    # What is compared, and where it is, as in "system[1]".
    value: object
    place: str
    # Set only for a tool, a content part or a whole text, which is `holder[key]` in the request.
    holder: Any = None
    key: int | str = 0
    role: object = None

    @property
    def part(self) -> object:
        return self.holder[self.key] if self.holder else None


class Prefix(NamedTuple):
    pieces: list[Piece]
    # Where the first unpublished piece is, and a sentence that says so for the log.
    end: str = ""
    reason: str = "the request is published, but no part of it can keep a marker"


@dataclass
class _Node:
    """Publications form a tree, so that what they have in common is compared only once."""

    value: object = None
    children: list["_Node"] = field(default_factory=list)

    def child(self, value: object) -> "_Node | None":
        return next((child for child in self.children if child.value == value), None)


class PublishedBodies:
    """The published request bodies, which must have had their markers taken out.

    Nothing changes after construction, so threads may share it.
    """

    def __init__(self, bodies: Iterable[Body]) -> None:
        self._root, self._has_own_preamble = _Node(), False
        self._preambles: list[Body] = []
        self._grammars: list[list[Body]] = []
        for body in bodies:
            self._grammars.append(grammar_sources(body))
            self._preambles.append(_preamble(body))
            node = self._root
            for piece in _pieces(body):
                if (child := node.child(piece.value)) is None:
                    node.children.append(child := _Node(piece.value))
                node = child

    def and_own_preamble(self) -> Self:
        """For an account that only one tenant's users have: their preambles count as published."""
        wider = copy.copy(self)
        wider._has_own_preamble = True
        return wider

    def prefix_of(self, body: Body) -> Prefix:
        """The run of first pieces that may be cached."""
        published = self._published_prefix(body)
        own = [*_opening(body)] if self._has_own_preamble else []
        if len(own) <= max(len(published.pieces), 1):
            return published
        return Prefix(own, "messages", "a named user's conversation is never cached")

    def _published_prefix(self, body: Body) -> Prefix:
        if not self._root.children:
            return Prefix([], reason="nothing is published")
        node = self._root
        pieces: list[Piece] = []
        for piece in _pieces(body):
            if (child := node.child(piece.value)) is None:
                place = piece.place or self._differing_field(body)
                return Prefix(pieces, place, f"it differs from every publication at {place}")
            pieces.append(piece)
            node = child
        return Prefix(pieces)

    def lacks_grammar_of(self, body: Body) -> bool:
        """Whether the request has a grammar that no publication has."""
        sources = grammar_sources(body)
        if self._has_own_preamble and sources == grammar_sources({"tools": body.get("tools")}):
            return False
        return bool(sources) and sources not in self._grammars

    def _differing_field(self, body: Body) -> str:
        preamble = _preamble(body)
        for name in _NAMED_IN_LOG:
            if all(each.get(name) != preamble.get(name) for each in self._preambles):
                return name
        return "a top-level field that may be part of the prompt"


def _opening(body: Body) -> Iterator[Piece]:
    """The tools and system text, as far as they cannot pass for a turn."""
    before = ""
    for piece in _pieces(body):
        value: Any = piece.value
        if not piece.place:
            is_opening, texts = value.keys() <= {"instructions"}, value.values()
        elif piece.holder is None:
            is_opening, texts = isinstance(value, dict) and value.get("role") in OPENING_ROLES, ()
        else:
            is_text = piece.role in OPENING_ROLES and isinstance(value[1], str)
            is_opening, texts = is_text or piece.role == "tools", value[1:]
        # A provider may join parts with nothing between them, or with an empty line.
        text = "".join(each if isinstance(each, str) else json.dumps(each) for each in texts)
        if not is_opening or any(_FORGED_TURN.search(before + gap + text) for gap in ("", "\n\n")):
            return
        before = (before + text)[-_LONGEST_FORGERY:]
        yield piece


def _pieces(body: Body) -> Iterator[Piece]:
    yield Piece(_preamble(body), "")
    for name in _IN_ORDER:
        items = body.get(name)
        if name in ("tools", "system") or not isinstance(items, list):
            yield from _parts(body, name, name, name)
        else:
            for index, item in enumerate(items):
                yield from _message(item, f"{name}[{index}]")


def _preamble(body: Body) -> Body:
    """The top-level fields that may be rendered into the prompt, which count as coming first."""
    fields = {name: body[name] for name in body.keys() - _NOT_TEXT if name not in _IN_ORDER}
    for name in _WITH_A_FORMAT:
        if isinstance(fields.get(name), dict):
            fields[name] = fields[name].get("format")
    # {"type": "text"} is the default format, so it equals a missing field.
    return {name: value for name, value in fields.items() if value not in (None, {"type": "text"})}


def _message(item: object, place: str) -> Iterator[Piece]:
    if not isinstance(item, dict):
        yield Piece(item, place)
        return
    heading = {name: value for name, value in item.items() if name != "content"}
    yield Piece({"type": "message"} | heading, place)
    yield from _parts(item, "content", f"{place}.content", item.get("role"))


def _parts(holder: Body, key: str, place: str, role: object) -> Iterator[Piece]:
    content = holder.get(key)
    if isinstance(content, list):
        for index, part in enumerate(content):
            yield Piece((key, _plain(part)), f"{place}[{index}]", content, index, role)
    elif content is not None:
        yield Piece((key, content), place, holder, key, role)


def _plain(part: object) -> object:
    """A text part says the same as its bare text."""
    if isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] in _TEXT_TYPES:
        return part["text"]
    return part
