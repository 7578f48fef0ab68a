"""Turns each API's messages and tools into those that vLLM hands to a chat template."""

import hashlib
import json
from typing import Any

from prefixwall.approvals.bodies import BILLING_BLOCK, CACHE_MARKERS
from prefixwall.replay.traces.model import RecordError
from prefixwall.replay.traces.scopes import decoded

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


def is_chat(value: object) -> bool:
    """Tells messages, or the parts of one, from other data that a prompt may hold as JSON."""
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict):
        return False
    if first.get("type") in _ITEM_TYPES:
        return True
    return bool(_role(first)) and not first.keys().isdisjoint((*_CONTENT_FIELDS, "tool_calls"))


def chat_messages(items: object) -> list[Message]:
    """Takes chat messages, Anthropic's messages, Responses items, and OpenTelemetry's."""
    if not isinstance(items, list) or not items:
        raise RecordError('"messages" must be a list of at least one message')
    messages: list[Message] = []
    for item in items:
        if not isinstance(item, dict):
            raise RecordError('each message needs a "role"')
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


def chat_tools(tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Tools without a name run at the provider, and are in no prompt of vLLM's."""
    functions: list[Any] = []
    for tool in tools:
        group = tool.get("functionDeclarations") or tool.get("tools")
        functions += group if isinstance(group, list) else [tool.get("function") or tool]
    return [_tool(one) for one in functions if isinstance(one, dict) and one.get("name")]


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    definition = {
        "name": function["name"],
        "description": function.get("description"),
        "parameters": function.get("parameters", function.get("input_schema")),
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
    return next((item[name] for name in _CONTENT_FIELDS if item.get(name) is not None), None)


def _add_message(messages: list[Message], role: str, item: Message) -> None:
    message: Message = {"role": role}
    for name in ("name", "tool_call_id", "reasoning", "reasoning_content"):
        if isinstance(item.get(name), str):
            message[name] = item[name]
    if "reasoning" in message:
        message["reasoning_content"] = message["reasoning"]
    if isinstance(calls := item.get("tool_calls"), list):
        for call in calls:
            _add_call(message, call)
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
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _CALLS:
            _add_call(message, part)
        elif kind in _RESULTS:
            earlier.append(_result(part))
        elif kind in _THOUGHTS:
            _add_thought(message, part.get("thinking") or part.get("content"))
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
        text = message.get("reasoning", "") + _text(thought)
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
        part = {name: value for name, value in part.items() if name not in CACHE_MARKERS}
    if isinstance(part, str):
        return part
    return hashlib.sha256(json.dumps(part, sort_keys=True, default=str).encode()).hexdigest()
