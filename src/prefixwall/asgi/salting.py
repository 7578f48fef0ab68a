"""Isolation through the request body alone, for an engine that runs none of our code."""

import hmac

from prefixwall.asgi.bodies import Body

_MEDIA_CARRIERS = (
    "messages",
    "input",
    "query",
    "queries",
    "documents",
    "text_1",
    "text_2",
    "data_1",
    "data_2",
    "items",
)


def salt_body(body: Body, salt: str) -> None:
    """Sets the salt. A media `uuid` is a cache key that no salt covers, so it is scoped too."""
    body["cache_salt"] = salt
    pending = [body[field] for field in _MEDIA_CARRIERS if field in body]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            pending += (item for item in node if isinstance(item, dict | list))
        elif isinstance(node, dict):
            if node.get("uuid") is not None:
                name = str(node["uuid"]).encode(errors="surrogatepass")
                node["uuid"] = hmac.digest(salt.encode(), name, "sha256").hex()
            # Other keys, such as a tool call's arguments, are the client's own data.
            pending += (node[field] for field in ("content", "output") if field in node)
