"""OpenAI: the cache belongs to the organization, and GPT-5.6 and later cache only where told."""

import re

from prefixwall.asgi.bodies import Body
from prefixwall.asgi.refusals import RefusedError
from prefixwall.gateway import usage
from prefixwall.gateway.prefixes import Piece, Published, restore_markers, take_markers
from prefixwall.gateway.providers import Provider

_BREAKPOINT = "prompt_cache_breakpoint"
_OLDEST_WITH_EXPLICIT_MODE = (5, 6)
# One digit, as "gpt-35-turbo" is a name for 3.5.
_RELEASE = re.compile(r"(?:openai/|ft:)?gpt-(\d)(?:\.(\d{1,3}))?(?:[-:]|$)")
# The routes with cache options, and what each calls a text part.
_TEXT_PART = {
    "POST /v1/chat/completions": "text",
    "POST /v1/responses": "input_text",
    "POST /v1/responses/compact": "input_text",
}


def has_explicit_mode(model: object) -> bool:
    match = _RELEASE.match(model) if isinstance(model, str) else None
    return match is not None and (int(match[1]), int(match[2] or 0)) >= _OLDEST_WITH_EXPLICIT_MODE


def _confine_cache(route: str, body: Body, scope: str, published: Published) -> bool:
    markers = take_markers(body)
    if route not in _TEXT_PART:
        return False
    body["prompt_cache_key"] = scope
    if not has_explicit_mode(body.get("model")):
        return False
    options = body.get("prompt_cache_options") or {}
    if not isinstance(options, dict):
        name = "prompt_cache_options"
        raise RefusedError(400, "invalid_value", f"{name} must be an object.", name)
    body["prompt_cache_options"] = options | {"mode": "explicit"}
    prefix = published.prefix_of(body)
    if not restore_markers(markers, _BREAKPOINT, prefix) and options.get("mode") != "explicit":
        # The client counted on the implicit breakpoint, so it gets the nearest safe one.
        _mark_last_text(prefix, _TEXT_PART[route])
    return True


def _mark_last_text(prefix: list[Piece], text_type: str) -> None:
    breakpoint_ = {_BREAKPOINT: {"mode": "explicit"}}
    for _, holder, key, role in reversed(prefix):
        if role not in ("system", "developer", "user"):
            continue
        part = holder[key]
        if isinstance(part, str) and isinstance(holder, dict):
            holder[key] = [{"type": text_type, "text": part} | breakpoint_]
            return
        if isinstance(part, dict) and part.get("type") == text_type:
            part |= breakpoint_
            return


OPENAI = Provider(
    domain="api.openai.com",
    boundary="organization",
    boundary_header="openai-organization",
    model_routes={
        *_TEXT_PART,
        "POST /v1/completions",
        "POST /v1/embeddings",
        "POST /v1/moderations",
    },
    cacheless_routes={"GET /v1/models", "POST /v1/responses/input_tokens"},
    confine_cache=_confine_cache,
    hide_cache_use=usage.hide_openai_cache_use,
)
