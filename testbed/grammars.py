"""Schemas and tools that no other test sends, and requests that an engine compiles them for."""

import os
import time


def _name():
    return f"n{os.urandom(5).hex()}"


def fresh_schema(fields=8):
    """Each field has a pattern of its own, so that no rule of it is common to all schemas."""
    properties = {
        _name(): {"type": "string", "pattern": f"^{_name()}[a-z ]{{2,9}}{_name()}$"}
        for _ in range(fields)
    }
    return {"type": "object", "properties": properties, "required": list(properties)}


def fresh_tool(fields=8):
    content = {"type": "json_schema", "json_schema": fresh_schema(fields)}
    return {"begin": f"<call>{_name()}", "content": content, "end": "</call>"}


def with_schema(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def with_tools(tools):
    """What an engine makes of strict tools. Their text stays out of the prompt and its cache."""
    tags = {"type": "triggered_tags", "triggers": ["<call>"], "tags": tools}
    return {"type": "structural_tag", "format": tags}


def ask(server, key, response_format, **fields):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"messages": messages, "max_tokens": 1, "response_format": response_format}
    return server.post("/v1/chat/completions", key, **body, **fields)


def seconds(server, key, response_format):
    start = time.perf_counter()
    ask(server, key, response_format).raise_for_status()
    return time.perf_counter() - start
