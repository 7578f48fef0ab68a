"""The `[upstream]` table of prefixwall.toml, for `prefixwall gateway`. See docs/reference.md."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

AccountId = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,128}$")]

# The routing key must not replace a credential, or a header that HTTP, the gateway, an engine or a
# router already acts on.
_TAKEN_HEADER = re.compile(
    r"""(?:accept|anthropic|content|openai|proxy|x-forwarded|x-prefixwall|x-vllm)(?:-.*)?
    |api-key|authorization|cookie|x-api-key
    |connection|expect|host|keep-alive|te|trailer|transfer-encoding|upgrade|user-agent
    |traceparent|tracestate|x-client-request-id|x-request-id
    |endpoint-load-metrics-format|x-data-parallel-rank|x-smg-target-worker""",
    re.VERBOSE,
)


class UpstreamAccount(BaseModel):
    """Says where a key is kept. The key itself never goes in the config."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    key_env: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    key_file: Path | None = None
    organization: AccountId | None = None
    workspace: AccountId | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.key_env and self.key_file:
            raise ValueError("has both key_env and key_file. Remove one")
        return self


class Upstream(UpstreamAccount):
    """Its own key is the one for all tenants that have no entry in `accounts`."""

    accounts: dict[str, UpstreamAccount] = Field(default_factory=dict)
    relay: bool | None = None
    accept_shared_cache: tuple[str, ...] = ()
    timeout_seconds: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 600
    tenant_header: Annotated[str, Field(pattern=r"^[A-Za-z0-9-]+$")] | None = None
    routing: Literal["conversation", "prefix", "tenant"] | None = None
    routing_header: Annotated[str, Field(pattern=r"^[A-Za-z0-9-]+$")] | None = None

    @field_validator("routing", "routing_header", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @model_validator(mode="after")
    def _routing_header_is_free(self) -> Self:
        header = self.routing_key_header
        is_taken = _TAKEN_HEADER.fullmatch(header) or header == (self.tenant_header or "").lower()
        if self.is_routed and is_taken:
            raise ValueError(
                f"the routing key cannot go in {header}, which has another use. Set routing_header "
                "to the header that your router hashes on"
            )
        return self

    @property
    def is_routed(self) -> bool:
        """Whether the upstream is a router, with replicas behind it."""
        return bool(self.routing or self.routing_header)

    @property
    def routing_key_header(self) -> str:
        return self.routing_header or "x-session-id"
