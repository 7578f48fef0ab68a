"""A LiteLLM proxy hook that names the authenticated team, or else user, as PrefixWall's tenant.

Copy it beside LiteLLM's config. It needs nothing from PrefixWall.
"""

import hashlib
import re
from typing import Any

from fastapi import HTTPException
from litellm.integrations.custom_logger import CustomLogger

TENANT_HEADER = "x-prefixwall-tenant"

# Through each of these a request body can set the headers that go upstream.
_HEADER_FIELDS = ("headers", "default_headers", "provider_specific_header")
_DEPLOYMENT_FIELDS = ("litellm_params", "user_config", "router_settings_override")
_FALLBACK_FIELDS = ("fallbacks", "context_window_fallbacks", "content_policy_fallbacks")


def tenant_of(key: Any) -> str:
    for kind, name in (("team", key.team_id), ("user", key.user_id), ("key", key.token)):
        if name:
            if kind != "key" and re.fullmatch(r"[A-Za-z0-9._@|+-]{1,100}", name):
                return f"{kind}:{name}"
            return f"{kind}:sha256:{hashlib.sha256(name.encode()).hexdigest()}"
    raise HTTPException(403, "This key belongs to no team or user.")


class NameTheTenant(CustomLogger):
    async def async_pre_call_hook(
        self, user_api_key_dict: Any, cache: Any, data: dict[str, Any], call_type: str
    ) -> dict[str, Any]:
        for field in (*_HEADER_FIELDS, *_DEPLOYMENT_FIELDS, *_FALLBACK_FIELDS):
            data.pop(field, None)
        data["extra_headers"] = {TENANT_HEADER: tenant_of(user_api_key_dict)}
        return data


hook = NameTheTenant()
