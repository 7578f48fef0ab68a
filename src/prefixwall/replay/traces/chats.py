"""Turns each API's messages and tools into those that vLLM hands to a chat template."""

import hashlib
import json
from typing import Any

from prefixwall.approvals.bodies import BILLING_BLOCK, CACHE_MARKERS
from prefixwall.replay.traces.fields import decoded, unflattened
from prefixwall.replay.traces.model import RecordError

Message = dict[str, Any]

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "bard", "bing", "model", "ai"), "assistant"),
    "system": "system",
}
_CONTENT_FIELDS = ("content", "parts", "value", "text", "message")
_CALLS = ("tool_use", "tool_call", "function_call", "custom_tool_call")
_RESULTS = ("tool_result", "tool_call_response", "function_call_output", "custom_tool_call_output")
_THOUGHTS = ("thinking", "reasoning", "redacted_thinking")
_ITEM_TYPES = (*_CALLS, *_RESULTS, *_THOUGHTS, "message", "text", "input_text", "item_reference")
_UNTYPED_PARTS = {
    **dict.fromkeys(("toolUse", "functionCall", "function_call"), "tool_use"),
    **dict.fromkeys(("toolResult", "functionResponse", "function_response"), "tool_result"),
    "reasoningContent": "thinking",
}
_TOOL_HOLDERS = ("function", "toolSpec", "functionDeclarations", "function_declarations", "tools")
_SCHEMA_FIELDS = (
    *("parameters", "input_schema", "inputSchema"),
    *("parametersJsonSchema", "parameters_json_schema"),
)


def is_chat(value: object) -> bool:
    """Tells messages, or the parts of one, from other data that a prompt may hold as JSON."""
    first = _message(value[0]) if isinstance(value, list) and value else None
    if not isinstance(first, dict):
        return False
    if first.get("type") in _ITEM_TYPES:
        return True
    return bool(_role(first)) and not first.keys().isdisjoint((*_CONTENT_FIELDS, "tool_calls"))


def is_one_message(value: object) -> bool:
    """Tells it from a template's variables, which may have the same names."""
    if not isinstance(value, dict) or value.keys() != {"role", "content"}:
        return False
    return str(value["role"]).lower() in _ROLES


def are_parts(value: object) -> bool:
    """Tells system text that is given in blocks from text that is JSON of its own."""
    first = value[0] if isinstance(value, list) and value else value
    return is_chat([first]) or (isinstance(first, dict) and first.keys() == {"text"})


def chat_messages(items: object) -> list[Message]:
    """Takes the messages of OpenAI, Anthropic, Gemini, Bedrock and the tracers."""
    if not isinstance(items, list) or not items:
        raise RecordError('"messages" must be a list of at least one message')
    messages: list[Message] = []
    for item in map(_message, items):
        if not isinstance(item, dict):
            raise RecordError('each message must be an object with a "role"')
        if role := _role(item):
            _add_message(messages, role, item)
        else:
            _add_item(messages, item)
    for message in messages:
        message.setdefault("content", "")
    return messages


def conversation_messages(turns: object) -> list[dict[str, str]]:
    """Takes ShareGPT's turns."""
    if not isinstance(turns, list):
        raise RecordError('"conversations" must be a list of turns')
    messages = []
    for turn in turns:
        fields = turn if isinstance(turn, dict) else {}
        role = _ROLES.get(str(fields.get("from", fields.get("role"))).lower())
        text = fields.get("value", fields.get("content"))
        if not role or not isinstance(text, str):
            raise RecordError('each turn needs "from" (human, gpt or system) and a text "value"')
        messages.append({"role": role, "content": text})
    return messages


def system_text(system: object) -> str:
    """Of a field beside the messages. vLLM joins its blocks with nothing between them."""
    if isinstance(system, dict):
        system = _content(system) or [system]
    if not isinstance(system, list):
        return _system_content(system)
    return "".join(text for text in map(_part_text, system) if not text.startswith(BILLING_BLOCK))


def chat_tools(tools: object) -> list[dict[str, Any]]:
    """Tools without a name run at the provider, and are in no prompt of vLLM's."""
    if isinstance(tools, dict):
        # Langfuse keys them by name.
        tools = [{"name": k} | one for k, v in tools.items() if isinstance(one := decoded(v), dict)]
    found = []
    for tool in map(decoded, tools if isinstance(tools, list) else ()):
        if not isinstance(tool := _inside(tool, "tool"), dict):
            continue
        if isinstance(schema := decoded(tool.get("json_schema")), dict):
            # OpenInference has the provider's definition there, or only the parameters.
            found += chat_tools([schema]) or chat_tools(
                [tool | {"json_schema": 0, "parameters": schema}]
            )
        elif isinstance(inner := _first(tool, *_TOOL_HOLDERS), dict | list):
            found += chat_tools(inner if isinstance(inner, list) else [inner])
        elif tool.get("name"):
            found.append(_tool(tool))
    return found


def split_tools(items: list[Any]) -> tuple[list[Any], list[dict[str, Any]]]:
    """Langfuse's handler for LangChain logs each tool as a message, after the real ones."""
    count = len(items)
    while count and isinstance(item := items[count - 1], dict):
        is_bare = item.keys() == {"role", "content"} and item["role"] == "tool"
        if not (is_bare and isinstance(item["content"], dict) and chat_tools([item["content"]])):
            break
        count -= 1
    return items[:count], chat_tools([item["content"] for item in items[count:]])


def listed_texts(value: Any) -> Any:
    """OpenInference wraps each text of a batch. Any other value stays as it is."""
    if not isinstance(value, list) or not all(isinstance(one, dict) for one in value):
        return value
    texts = [_inside(_inside(one, "prompt"), "embedding").get("text") for one in value]
    return texts if all(texts) else value


def _first(holder: dict[str, Any], *names: str) -> Any:
    return next((holder[name] for name in names if holder.get(name) is not None), None)


def _inside(item: Any, wrapper: str) -> Any:
    """OpenInference writes `{"message.role": ...}` or `{"message": {"role": ...}}`."""
    if not isinstance(item, dict) or not any(key.startswith(wrapper) for key in item):
        return item
    inner = unflattened(item).get(wrapper)
    return inner if isinstance(inner, dict) else item


def _message(item: Any) -> Any:
    if not isinstance(item, dict) or "role" in item or (inner := _inside(item, "message")) is item:
        return item
    listed = inner.get("contents")
    parts = [_inside(one, "message_content") for one in listed] if isinstance(listed, list) else []
    # A part of this type only repeats one of `tool_calls`.
    parts = [one for one in parts if isinstance(one, dict) and one.get("type") != "tool_use"]
    return inner | {"content": inner.get("content") or parts}


def _typed(part: Any) -> Any:
    """A part from Bedrock's Converse, Gemini or the Vercel AI SDK, as Anthropic would write it."""
    if not isinstance(part, dict):
        return part
    if part.get("type") in ("tool-call", "tool-result"):
        output = _first(part, "output", "result")
        return part | {
            "type": part["type"].replace("-", "_"),
            "id": part.get("toolCallId"),
            "name": part.get("toolName"),
            "output": output.get("value", output) if isinstance(output, dict) else output,
        }
    if "type" in part:
        return part
    for name, kind in _UNTYPED_PARTS.items():
        if isinstance(inner := part.get(name), dict):
            return {"type": kind, "id": inner.get("toolUseId")} | inner
    return part | {"type": "thinking"} if part.get("thought") else part


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    parameters = decoded(_first(function, *_SCHEMA_FIELDS))
    if isinstance(parameters, dict) and parameters.keys() == {"json"}:
        parameters = parameters["json"]
    definition = {
        "name": function["name"],
        "description": function.get("description"),
        "parameters": parameters,
    }
    options = {k: function[k] for k in ("strict", "defer_loading") if function.get(k) is not None}
    return {"type": "function", "function": definition | options}


def _role(item: Message) -> str | None:
    role = item.get("role")
    if isinstance(role, str):
        return _ROLES.get(role.strip().lower(), role)
    # LangChain has the role under "type", and Gemini may leave the user's out.
    other = str(item.get("from") or item.get("type") or ("user" if "parts" in item else ""))
    return "tool" if other == "tool" else _ROLES.get(other.lower())


def _content(item: Message) -> Any:
    return _first(item, *_CONTENT_FIELDS)


def _add_message(messages: list[Message], role: str, item: Message) -> None:
    message: Message = {"role": role}
    for name in ("name", "tool_call_id", "reasoning", "reasoning_content"):
        if isinstance(item.get(name), str):
            message[name] = item[name]
    if "reasoning" in message:
        message["reasoning_content"] = message["reasoning"]
    if isinstance(calls := item.get("tool_calls"), list):
        for call in calls:
            _add_call(message, _inside(call, "tool_call"))
    content = _content(item)
    if content is None and role in ("user", "system") and "content" not in item:
        raise RecordError('each message needs a "content"')
    if role == "system":
        message["content"] = _system_content(content)
    elif isinstance(content, list):
        before = len(messages)
        texts = _take_parts(content, message, messages)
        if not texts and len(messages) > before and role != "assistant":
            return
        message["content"] = "\n".join(texts)
    else:
        message["content"] = _text(content)
    if role == "assistant" and messages and "content" not in messages[-1]:
        messages[-1] |= message
    else:
        messages.append(message)


def _take_parts(parts: list[Any], message: Message, earlier: list[Message]) -> list[str]:
    """Moves calls and thoughts into `message`, and results before it. Returns the rest."""
    texts = []
    for part in map(_typed, parts):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _CALLS:
            _add_call(message, part)
        elif kind in _RESULTS:
            earlier.append(_result(part))
        elif kind in _THOUGHTS:
            _add_thought(message, _first(part, "thinking", "content", "text", "reasoningText"))
        elif text := _part_text(part):
            texts.append(text)
    return texts


def _add_item(messages: list[Message], item: Message) -> None:
    """The Responses API spreads one turn of the assistant over several items."""
    kind = item.get("type")
    if not isinstance(kind, str) or kind == "message":
        raise RecordError('each message needs a "role"')
    if kind in _RESULTS:
        messages.append(_result(item))
        return
    if kind in ("input_text", "text"):
        messages.append({"role": "user", "content": _part_text(item)})
        return
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (kind in _THOUGHTS and "reasoning" in last):
        messages.append({"role": "assistant"})
    if kind in _CALLS:
        _add_call(messages[-1], item)
    elif kind in _THOUGHTS:
        thoughts = item.get("content") or item.get("summary")
        _add_thought(messages[-1], thoughts[:1] if isinstance(thoughts, list) else thoughts)
    else:
        messages[-1]["content"] = messages[-1].get("content", "") + _part_text(item)


def _add_call(message: Message, call: object) -> None:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(call, dict) or not isinstance(function, dict):
        raise RecordError('"tool_calls" must be a list of objects')
    arguments = function.get("arguments") or function.get("input") or function.get("args")
    if call.get("type") == "custom_tool_call":
        arguments = {"input": arguments}
    if not isinstance(arguments := decoded(arguments), dict):
        arguments = {}
    message.setdefault("tool_calls", []).append(
        {
            "id": call.get("call_id") or call.get("id") or "",
            "type": "function",
            "function": {"name": function.get("name") or "", "arguments": arguments},
        }
    )


def _add_thought(message: Message, thought: object) -> None:
    if thought:
        text = message.get("reasoning", "") + _text(
            [thought] if isinstance(thought, dict) else thought
        )
        message["reasoning"] = message["reasoning_content"] = text


def _result(part: Message) -> Message:
    call = part.get("tool_use_id") or part.get("call_id") or part.get("id") or ""
    output = part.get("content") or part.get("output") or part.get("response")
    return {"role": "tool", "tool_call_id": call, "content": _text(output)}


def _system_content(content: object) -> str:
    """Inside a message, vLLM drops only the line that holds the billing header."""
    texts = map(_part_text, content) if isinstance(content, list) else [_text(content)]
    kept = (text.partition("\n")[2] if text.startswith(BILLING_BLOCK) else text for text in texts)
    return "\n".join(filter(None, kept))


def _text(content: object) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(map(_part_text, content))
    return "" if content is None else json.dumps(content, ensure_ascii=False, default=str)


def _part_text(part: object) -> str:
    """Media is replaced by its digest, so that equal media gives equal tokens."""
    if isinstance(part, dict):
        for name in ("text", "content", "refusal"):
            if isinstance(text := part.get(name), str):
                return text
        if isinstance(guarded := part.get("guardContent"), dict):
            return _part_text(guarded.get("text", guarded))
        if "cachePoint" in part:
            return ""
        if part.keys() == {"json"}:
            return json.dumps(part["json"], ensure_ascii=False, default=str)
        part = {name: value for name, value in part.items() if name not in CACHE_MARKERS}
    if isinstance(part, str):
        return part
    return hashlib.sha256(json.dumps(part, sort_keys=True, default=str).encode()).hexdigest()
