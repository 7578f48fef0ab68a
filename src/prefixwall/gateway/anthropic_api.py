"""Anthropic: the cache belongs to the workspace, and holds only what comes before a marker."""

from prefixwall.asgi.bodies import Body
from prefixwall.gateway import usage
from prefixwall.gateway.prefixes import Published, restore_markers, take_markers
from prefixwall.gateway.providers import Provider
from prefixwall.gateway.structure import api_objects, objects_in

# The types of the tools that the client runs. Any other may run at Anthropic.
_CLIENT_TOOLS = ("custom", "bash_", "browser_", "computer_", "memory_", "text_editor_")
_SERVER_SIDE_STEPS = ("compaction", "container", "context_management", "mcp_servers")


def _confine_cache(route: str, body: Body, scope: str, published: Published) -> bool:
    markers = take_markers(body)
    server_side = any(body.get(name) for name in _SERVER_SIDE_STEPS) or not all(
        str(tool.get("type") or "custom").startswith(_CLIENT_TOOLS)
        for tool in objects_in(body.get("tools"))
    )
    for node in api_objects(body):
        # The advisor tool's switch for a cache of its own.
        node.pop("caching", None)
        server_side |= node.get("type") == "tool_addition"
    # With any marker present, Anthropic adds its own to the results of such steps.
    if markers and not server_side:
        restore_markers(markers, "cache_control", published.prefix_of(body))
    return True


ANTHROPIC = Provider(
    domain="api.anthropic.com",
    boundary="workspace",
    boundary_header="anthropic-workspace-id",
    model_routes={"POST /v1/messages"},
    cacheless_routes={"GET /v1/models", "POST /v1/messages/count_tokens"},
    confine_cache=_confine_cache,
    hide_cache_use=usage.hide_anthropic_cache_use,
)
