"""A LiteLLM proxy hook that names the authenticated team, or else user, as PrefixWall's tenant.

It also names the request's end user, since LiteLLM drops `user` from most calls to this provider.

Copy it beside LiteLLM's config. It needs nothing from PrefixWall.

Only this hook holds the gateway key, and it adds the key only where it has also set the headers.
So a route that skips the hook, in this release of LiteLLM or a later one, goes without the key.
"""

import hashlib
import os
import re
from typing import Any

from fastapi import HTTPException
from litellm.integrations.custom_logger import CustomLogger

TENANT_HEADER = "x-prefixwall-tenant"
USER_HEADER = "x-prefixwall-user"

_GATEWAY_KEY = os.environ["PREFIXWALL_GATEWAY_KEY"]
# The key goes to these addresses alone. Name further replicas PREFIXWALL_URL_2 and so on.
_SERVERS = {os.environ["PREFIXWALL_URL"].rstrip("/")} | {
    url.rstrip("/") for name, url in os.environ.items() if name.startswith("PREFIXWALL_URL_")
}
# These calls carry the headers that the hook sets. Pass-through calls add a client's on top, and
# others, such as rerank, drop them.
_CALL_TYPES = frozenset(
    {
        *("acompletion", "atext_completion", "anthropic_messages"),
        *("aresponses", "aget_responses", "acancel_responses"),
        *("aembedding", "agenerate_content", "agenerate_content_stream"),
    }
)

# Through each of these a request body can set the headers that go upstream.
_HEADER_FIELDS = ("headers", "default_headers", "provider_specific_header")
_DEPLOYMENT_FIELDS = ("litellm_params", "user_config", "router_settings_override")
_FALLBACK_FIELDS = ("fallbacks", "context_window_fallbacks", "content_policy_fallbacks")


class FromThisHook(str):
    """A header's value that this hook set. Nothing in a request parses to this type."""


def tenant_of(key: Any) -> str:
    for kind, name in (("team", key.team_id), ("user", key.user_id), ("key", key.token)):
        if name:
            if kind != "key" and re.fullmatch(r"[A-Za-z0-9._@|+-]{1,100}", name):
                return f"{kind}:{name}"
            return f"{kind}:sha256:{hashlib.sha256(name.encode()).hexdigest()}"
    raise HTTPException(403, "This key belongs to no team or user.")


def user_of(data: dict[str, Any]) -> str | None:
    """A digest, since a header cannot hold every name."""
    metadata = data["metadata"] if isinstance(data.get("metadata"), dict) else {}
    # Every field counts, so a client cannot replace the name that its backend has set.
    given = data.get("safety_identifier"), data.get("user"), metadata.get("user_id")
    names = sorted({str(name) for name in given if name not in (None, "")})
    return hashlib.sha256(ascii(names).encode()).hexdigest() if names else None


class NameTheTenant(CustomLogger):
    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        """Runs once the client is authenticated, before a deployment is chosen."""
        for field in (*_HEADER_FIELDS, *_DEPLOYMENT_FIELDS, *_FALLBACK_FIELDS):
            data.pop(field, None)
        names = {TENANT_HEADER: tenant_of(user_api_key_dict), USER_HEADER: user_of(data)}
        data["extra_headers"] = {key: FromThisHook(name) for key, name in names.items() if name}
        return data

    async def async_pre_call_deployment_hook(
        self, kwargs: dict[str, Any], call_type: Any
    ) -> dict[str, Any]:
        """Runs for each attempt, fallbacks included, once its address is known."""
        addresses = {str(kwargs[f]).rstrip("/") for f in ("api_base", "base_url") if kwargs.get(f)}
        if not addresses or not addresses <= _SERVERS:
            return kwargs
        extra = kwargs.get("extra_headers") or {}
        headers = {key: name for key, name in extra.items() if isinstance(name, FromThisHook)}
        if TENANT_HEADER not in headers or call_type not in _CALL_TYPES:
            raise HTTPException(403, "This route is closed for models behind PrefixWall.")
        kept = {name: value for name, value in kwargs.items() if name not in _HEADER_FIELDS}
        return kept | {"api_key": _GATEWAY_KEY, "extra_headers": headers}


hook = NameTheTenant()
