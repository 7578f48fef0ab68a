"""Models of OpenAI's and Anthropic's prompt caches, after their SDKs' documentation.

A token is a word. Both cache whole pieces of a prompt, per organization or workspace. Where the
documentation leaves room they take the worst reading: `prompt_cache_key` separates nothing, and
`client_metadata` and a billing block are part of the prompt. Compiled grammars are kept as well,
and `compiled` says whether the last request had to wait for one.
"""

import json

from starlette.responses import JSONResponse, Response, StreamingResponse

from testbed.gateways import UPSTREAM_KEY

OWN_KEY = "sk-own-9876543210zyxwvutsrq"
BOUNDARIES = {UPSTREAM_KEY: "shared", OWN_KEY: "own"}


def _events(*events):
    lines = [
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    ]
    return StreamingResponse(iter(lines), media_type="text/event-stream")


class Cache:
    def __init__(self):
        self.prefixes, self.grammars = set(), set()

    def compile(self, boundary, output, tools, strict_by_default=False):
        tools = [tool.get("function") or tool.get("custom") or tool for tool in tools]
        strict = any(
            tool.get("strict", strict_by_default) or tool.get("format", {}).get("type") == "grammar"
            for tool in tools
        )
        key = json.dumps([boundary, output, tools])
        has_grammar = strict or (output or {}).get("type") == "json_schema"
        self.compiled = has_grammar and key not in self.grammars
        if has_grammar:
            self.grammars.add(key)

    def use(self, boundary, pieces):
        """`pieces` are (text, is a breakpoint). Returns tokens in all, read and written."""
        prefix, size, read, marked, new = (boundary,), 0, 0, 0, []
        for text, is_breakpoint in pieces:
            prefix, size = (*prefix, text), size + len(text.split())
            if is_breakpoint:
                read, marked = size if prefix in self.prefixes else read, size
                new.append(prefix)
        self.prefixes.update(new)
        return size, read, marked - read


def _parts(content, marker):
    if isinstance(content, str):
        return [(content, False)]
    return [(part.get("text") or json.dumps(part), marker in part) for part in content or ()]


class OpenAi(Cache):
    async def __call__(self, request, body):
        boundary = BOUNDARIES[request.headers["authorization"].removeprefix("Bearer ")]
        assert request.headers.get("openai-organization", boundary) == boundary
        if request.url.path not in ("/v1/chat/completions", "/v1/responses"):
            return JSONResponse({"object": "list", "data": [], "id": "file-1"})
        is_new = body["model"].startswith(("gpt-5.6", "gpt-6"))
        assert is_new or "prompt_cache_options" not in body
        assert len(body.get("prompt_cache_key", "")) <= 64
        output = body.get("response_format") or body.get("text", {}).get("format")
        self.compile(boundary, output, body.get("tools", ()), "input" in body)
        first = ("client_metadata", "tools", "instructions")
        pieces = [(json.dumps(body.get(name)), False) for name in first]
        items = body.get("messages") or body["input"]
        for item in [{"content": items}] if isinstance(items, str) else items:
            pieces += _parts(item.get("content"), "prompt_cache_breakpoint")
        if not is_new:
            pieces = [(text, True) for text, _ in pieces]
        elif body.get("prompt_cache_options", {}).get("mode") != "explicit":
            pieces[-1] = (pieces[-1][0], True)
        size, self.read, written = self.use(boundary, pieces)
        details = {"cached_tokens": self.read, "cache_write_tokens": written}
        answer = self._chat if "messages" in body else self._response
        response = answer(body, size, details)
        response.headers.update(
            {"openai-organization": boundary, "x-ratelimit-remaining-tokens": str(written)}
        )
        return response

    def _chat(self, body, size, details):
        usage = {"prompt_tokens": size, "completion_tokens": 1, "total_tokens": size + 1}
        usage |= {"prompt_tokens_details": details, "cost": size - 0.9 * self.read}
        head = {"id": "chatcmpl-1", "created": 1, "model": body["model"]}
        message = {"role": "assistant", "content": "Hello"}
        if not body.get("stream"):
            return JSONResponse(head | {"choices": [{"message": message}], "usage": usage})
        return _events(
            head | {"choices": [{"index": 0, "delta": message}], "usage": None},
            head | {"choices": [], "usage": usage},
        )

    def _response(self, body, size, details):
        usage = {"input_tokens": size, "output_tokens": 1, "input_tokens_details": details}
        response = {"id": "resp_1", "object": "response", "output": [], "usage": usage}
        response["prompt_cache_key"] = body.get("prompt_cache_key")
        response["prompt_cache_diagnostics"] = {"type": "cache_hit" if self.read else "cache_miss"}
        if body.get("stream"):
            return _events({"type": "response.completed", "response": response})
        return JSONResponse(response)


class Anthropic(Cache):
    async def __call__(self, request, body):
        boundary = BOUNDARIES[request.headers["authorization"].removeprefix("Bearer ")]
        assert request.headers.get("anthropic-workspace-id", boundary) == boundary
        assert request.headers["anthropic-version"]
        if request.url.path.endswith("/results"):
            line = {"custom_id": "first", "result": {"type": "canceled"}}
            return Response(json.dumps(line), media_type="application/binary")
        if request.url.path.startswith("/v1/messages/batches/"):
            return JSONResponse({"results_url": f"{request.url}/results"})
        if request.url.path != "/v1/messages":
            return JSONResponse({"data": [], "has_more": False, "input_tokens": 1})
        tools = body.get("tools", ())
        self.compile(boundary, body.get("output_config", {}).get("format"), tools)
        pieces = [(tool["name"], "cache_control" in tool) for tool in tools]
        for content in (body.get("system"), *(each["content"] for each in body["messages"])):
            pieces += _parts(content, "cache_control")
        searches = any(tool.get("type", "").startswith("web_search") for tool in tools)
        if "cache_control" in body or (searches and any(marked for _, marked in pieces)):
            pieces[-1] = (pieces[-1][0], True)
        size, self.read, written = self.use(boundary, pieces)
        counts = {
            "input_tokens": size - self.read - written,
            "cache_read_input_tokens": self.read,
            "cache_creation_input_tokens": written,
            "output_tokens": 1,
        }
        usage = counts | {"cache_creation": {"ephemeral_5m_input_tokens": written}}
        message = {"id": "msg_1", "type": "message", "role": "assistant", "content": []}
        message["usage"] = usage | {"iterations": [usage | {"type": "message"}]}
        if not body.get("stream"):
            return JSONResponse(message)
        return _events(
            {"type": "message_start", "message": message},
            {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": counts},
            {"type": "message_stop"},
        )
