"""Renders a body with SGLang's own code for that route, and the server's own template."""

import asyncio
from collections.abc import Sequence
from typing import Any

from prefixwall.approvals.bodies import COMPLETIONS, MESSAGES, RESPONSES, Body


async def render(handlers: Any, manager: Any, route: str, body: Body) -> Sequence[int]:
    """`handlers` is the state of SGLang's application, which holds each route's own renderer."""
    body["model"] = manager.served_model_name
    try:
        if route == COMPLETIONS:
            rendered = body["prompt"]
        elif route == RESPONSES:
            rendered = await _render_responses(handlers.openai_serving_responses, manager, body)
        else:
            rendered = await asyncio.to_thread(_render_chat, handlers, route, body)
        if isinstance(rendered, str):
            rendered = (await manager._tokenize_texts(rendered))[0]
    except ValueError:
        return ()
    tokens: Sequence[int] = rendered
    return tokens


def _render_chat(handlers: Any, route: str, body: Body) -> Any:
    from sglang.srt.entrypoints.anthropic.protocol import AnthropicMessagesRequest
    from sglang.srt.entrypoints.openai.protocol import ChatCompletionRequest

    if route == MESSAGES:
        body["max_tokens"] = body.get("thinking", {}).get("budget_tokens", 0) + 1
        convert = handlers.anthropic_serving._convert_to_chat_completion_request
        request = convert(AnthropicMessagesRequest.model_validate(body))
    else:
        request = ChatCompletionRequest.model_validate(body)
    rendered, _ = handlers.openai_serving_chat._convert_to_internal_request(request)
    return rendered.input_ids or rendered.text


async def _render_responses(handler: Any, manager: Any, body: Body) -> Any:
    from sglang.srt.entrypoints.openai.protocol import ResponsesRequest

    request = ResponsesRequest.model_validate(body)
    if handler.use_harmony:
        return handler._make_request_with_harmony(request, None)[2][0]
    return (await handler._make_request(request, None, manager.tokenizer))[2][0]
