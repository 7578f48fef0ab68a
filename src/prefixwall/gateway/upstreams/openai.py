"""OpenAI: the cache belongs to the organization, and GPT-5.6 and later cache only where told."""

import re

from prefixwall.gateway.hosted import usage
from prefixwall.gateway.hosted.markers import markers_named, restore_markers, take_markers
from prefixwall.gateway.hosted.prefixes import Piece, PublishedBodies
from prefixwall.gateway.hosted.providers import CacheKeys, Confinement, Provider, SetAside
from prefixwall.gateway.hosted.structure import api_objects
from prefixwall.http.bodies import Body
from prefixwall.http.refusals import RefusedError

_BREAKPOINT = "prompt_cache_breakpoint"
_OLDEST_WITH_EXPLICIT_MODE = (5, 6)
# The major release is one digit, since "gpt-35-turbo" means 3.5.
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


def _set_aside(body: Body) -> SetAside:
    # Codex's ids for analytics, new on each turn. OpenAI's reference does not list the field, so
    # nothing promises that it stays out of the prompt. It goes upstream only if nothing is marked.
    fields = {"client_metadata": body.pop("client_metadata")} if "client_metadata" in body else {}
    # The Responses API compiles a function's schema unless told not to. It promises nothing to a
    # client that leaves `strict` out, so such a tool can do without, and need not be refused.
    for node in api_objects({name: body.get(name) for name in ("tools", "input")}):
        if node.get("type") == "function" and "name" in node and node.get("strict") is None:
            node["strict"] = False
    return SetAside(take_markers(body), fields)


def _confine_cache(
    route: str, body: Body, keys: CacheKeys, published: PublishedBodies
) -> Confinement:
    if route not in _TEXT_PART or not has_explicit_mode(body.get("model")):
        take_markers(body)
        if route in _TEXT_PART:
            body["prompt_cache_key"] = keys.any_text
        return Confinement(holds=False)
    aside = _set_aside(body)
    options = body.get("prompt_cache_options") or {}
    if not isinstance(options, dict):
        name = "prompt_cache_options"
        raise RefusedError(400, "invalid_value", f"{name} must be an object.", name)
    body["prompt_cache_key"] = keys.published_text
    body["prompt_cache_options"] = options | {"mode": "explicit"}
    prefix, markers = published.prefix_of(body), markers_named(_BREAKPOINT, aside.markers)
    if restore_markers(markers, [piece.part for piece in prefix.pieces]):
        return Confinement(holds=True)
    # The client relied on automatic caching, which is now off. Mark the last published text for it
    # instead.
    is_implicit = options.get("mode") != "explicit"
    if is_implicit and _mark_last_text(prefix.pieces, _TEXT_PART[route]):
        return Confinement(holds=True)
    body |= aside.fields
    return Confinement(holds=True, loss=prefix.reason if is_implicit or markers else None)


def _mark_last_text(pieces: list[Piece], text_type: str) -> bool:
    breakpoint_ = {_BREAKPOINT: {"mode": "explicit"}}
    for piece in reversed(pieces):
        if piece.role not in ("system", "developer", "user"):
            continue
        part = piece.part
        if isinstance(part, str) and isinstance(piece.holder, dict):
            piece.holder[piece.key] = [{"type": text_type, "text": part} | breakpoint_]
            return True
        if isinstance(part, dict) and part.get("type") == text_type:
            part |= breakpoint_
            return True
    return False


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
    set_aside=_set_aside,
    confine_cache=_confine_cache,
    hide_cache_use=usage.hide_openai_cache_use,
)
