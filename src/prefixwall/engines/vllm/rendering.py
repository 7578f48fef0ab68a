"""Renders a body with vLLM's own code for that route, and the server's own template."""

from collections.abc import Sequence
from typing import Any

from prefixwall.approvals.bodies import COMPLETIONS, MESSAGES, RESPONSES, Body


async def render(state: Any, route: str, body: Body) -> Sequence[int]:
    """`state` is that of vLLM's application."""
    from jinja2 import TemplateError
    from vllm.exceptions import VLLMValidationError

    body["model"] = state.engine_client.model_config.served_model_name
    try:
        engine_input = await _engine_input(state, route, body)
    except (ValueError, TemplateError, VLLMValidationError):
        return ()
    return engine_input.get("prompt_token_ids") or ()


async def _engine_input(state: Any, route: str, body: Body) -> Any:
    """Each of vLLM's renderers returns an error response for a request that it refuses."""
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest
    from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

    renderer = state.online_renderer
    if route == COMPLETIONS:
        result = await renderer.render_completion(CompletionRequest(**body, max_tokens=1))
        return result[0] if isinstance(result, list) else {}
    if route == RESPONSES:
        tool_server = getattr(getattr(state, "openai_serving_responses", None), "tool_server", None)
        result = await renderer.render_responses(ResponsesRequest(**body), tool_server=tool_server)
        return getattr(result, "engine_input", {})
    request = await _as_chat(state, body) if route == MESSAGES else ChatCompletionRequest(**body)
    result = await renderer.render_chat(request)
    return result[1][0] if isinstance(result, tuple) else {}


async def _as_chat(state: Any, body: Body) -> Any:
    from vllm.entrypoints.anthropic.protocol import AnthropicCountTokensRequest

    handler, request = state.anthropic_serving_messages, AnthropicCountTokensRequest(**body)
    options = {"merge_inline_system": handler._merge_inline_system}
    # vLLM 0.32 has no resolver.
    if resolver := getattr(handler, "disabled_thinking_effort_resolver", None):
        options["disabled_thinking_effort"] = await resolver.resolve_for(request)
    elif body.get("thinking") == {"type": "disabled"}:
        options["disabled_thinking_effort"] = await handler._get_disabled_thinking_effort()
    return handler.to_chat_completion_request(request, **options)
