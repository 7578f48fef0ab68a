"""From a request's body to its text and form, and back.

Only listed fields are read. Whatever else a template can print, such as a response format or a
later release's field, is missing from a body that is written here, and so is never public.
"""

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from prefixwall.approvals import text as kinds
from prefixwall.approvals.text import Part, Text

Body = dict[str, Any]

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
COMPLETIONS = "/v1/completions"
OPENING_ROLES = (kinds.SYSTEM, kinds.DEVELOPER)
# Clients move these to the latest turn.
CACHE_MARKERS = ("cache_control", "prompt_cache_breakpoint")
# Claude Code's first system block. It varies, and vLLM keeps it out of the prompt.
BILLING_BLOCK = "x-anthropic-billing-header"

# Other requests wait while a body is read.
_MOST_PARTS = 1024
_TEXT_TYPES = ("text", "input_text", "output_text")
# With any other key or type, an engine may find a URL to fetch.
_HARMLESS_TYPES = (*_TEXT_TYPES, "tool_use", "tool_result", "thinking")
_HARMLESS_KEYS = {"type", "text", "id", "name", "input", "tool_use_id", "content", "is_error"}
_HARMLESS_KEYS |= {"thinking", "signature", "annotations", *CACHE_MARKERS}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_THINKING = ("enabled", "disabled", "adaptive")
_LEAST_THINKING_BUDGET = 1024


class Form(NamedTuple):
    """All else that decides how a text is rendered. It holds no free text but a switch's name."""

    route: str = CHAT
    # Fields of the body, as JSON.
    switches: bytes = b"{}"
    # Its first system turn is in `system` or `instructions`.
    has_top_system: bool = False


class Sent(NamedTuple):
    text: Text
    form: Form


def read(route: str, body: Body) -> Sent | None:
    """None for a route with no template, and for a body of a shape that no engine takes."""
    if route not in (CHAT, MESSAGES, RESPONSES):
        return None
    try:
        return _read(route, body)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        return None


def texts_of(route: str, body: Body) -> list[Text]:
    """What publishing or denying the body stands for. A raw request may have several prompts."""
    if route != COMPLETIONS:
        sent = read(route, body)
        return [sent.text] if sent and not sent.text.is_empty else []
    prompt = body.get("prompt")
    is_several = isinstance(prompt, list) and not all(type(each) is int for each in prompt)
    texts = []
    for each in prompt if isinstance(prompt, list) and is_several else [prompt]:
        if isinstance(each, list) and all(type(token) is int and token >= 0 for token in each):
            part = Part(kinds.TOKENS, "".join(f"{token} " for token in each))
        elif isinstance(each, str):
            part = Part(kinds.PROMPT, each)
        else:
            return []
        texts += [Text(conversation=(part,))] if each else []
    return texts


def usual_form(text: Text) -> Form:
    """A part that only one API has is labelled with that API's route."""
    if text.is_raw:
        return Form(COMPLETIONS)
    foreign = (part.kind for part in (*text.tools, *text.conversation) if part.kind[0] == "/")
    route = next(foreign, CHAT)
    return Form(route, has_top_system=route == MESSAGES)


def write(text: Text, form: Form) -> Body:
    """A new body each time, since engines change a request as they render it."""
    if text.is_raw:
        (part,) = text.conversation
        is_text = part.kind == kinds.PROMPT
        return {"prompt": part.text if is_text else [*map(int, part.text.split())]}
    route, body = form.route, json.loads(form.switches)
    turns = _write_turns(route, text.system)
    if turns and form.has_top_system:
        content = turns.pop(0)["content"]
        if route == RESPONSES and not isinstance(content, str):
            content = "".join(each["text"] for each in content)
        body["system" if route == MESSAGES else "instructions"] = content
    body["input" if route == RESPONSES else "messages"] = turns
    turns += _write_turns(route, text.conversation)
    if text.tools:
        body["tools"] = _write_tools(route, text.tools)
    else:
        body.pop("tool_choice", None)
    for part in text.options:
        for name, value in json.loads(part.text).items():
            body[name] = body.get(name, {}) | value if isinstance(value, dict) else value
    written: Body = body
    return written


def _read(route: str, body: Body) -> Sent:
    top = {MESSAGES: body.get("system"), RESPONSES: body.get("instructions")}.get(route)
    turns = body.get("input" if route == RESPONSES else "messages") or []
    if route == RESPONSES and (
        body.get("previous_response_id") or "previous_input_messages" in body
    ):
        # Even the first item of the input is then in mid-conversation.
        turns = []
    elif isinstance(turns, str):
        turns = [{"role": kinds.USER, "content": turns}]
    system, is_whole = _read_content(kinds.SYSTEM, top) if top else ([], True)
    has_top_system, count = bool(system), 0
    for turn in turns:
        if not is_whole or turn.get("role") not in OPENING_ROLES:
            break
        parts, is_whole = _read_content(turn["role"], turn.get("content"))
        system, count = system + parts, count + 1
        is_whole = is_whole and max(len(system), count) < _MOST_PARTS
    rest = _read_turns(route, turns[count : count + _MOST_PARTS]) if is_whole else ()
    tools = (body.get("tools") or [])[:_MOST_PARTS]
    switches, options = _read_switches(route, body)
    text = Text(
        tuple(system),
        tuple(part for tool in tools for part in _read_tool(route, tool)),
        tuple(itertools.islice(rest, _MOST_PARTS)),
        (Part(kinds.OPTIONS, _json(options)),) if options else (),
        "" if is_whole else "system",
    )
    encoded = msgspec.json.encode(switches, order="sorted")
    return Sent(text, Form(route, encoded, has_top_system))


def _read_content(role: str, content: Any) -> tuple[list[Part], bool]:
    """Up to its first piece that is not text, and whether that is all of it."""
    if not isinstance(content, list):
        return ([Part(role, content)], True) if isinstance(content, str) else ([], False)
    parts: list[Part] = []
    for piece in content[:_MOST_PARTS]:
        if isinstance(piece, dict) and piece.get("type") in _TEXT_TYPES:
            piece = piece.get("text")
        if not isinstance(piece, str):
            return parts, False
        if not piece.startswith(BILLING_BLOCK):
            parts.append(Part(kinds.MORE if parts else role, piece))
    return parts, len(content) <= _MOST_PARTS


def _read_turns(route: str, turns: list[Any]) -> Iterator[Part]:
    for turn in turns:
        role, content = turn.get("role"), turn.get("content")
        if role in (kinds.USER, kinds.ASSISTANT) and turn.keys() <= {"role", "content", "type"}:
            parts, is_whole = _read_content(role, content)
            if is_whole or not _is_harmless(content):
                yield from parts
                if is_whole:
                    continue
        if not (_is_harmless(content) and _is_harmless(turn.get("output"))):
            return
        yield Part(route, _json(turn))


def _is_harmless(content: Any) -> bool:
    if not isinstance(content, list):
        return content is None or isinstance(content, str)
    return all(
        isinstance(piece, dict)
        and piece.get("type") in _HARMLESS_TYPES
        and piece.keys() <= _HARMLESS_KEYS
        and _is_harmless(piece.get("content"))
        for piece in content
    )


def _read_tool(route: str, tool: Body) -> tuple[Part, ...]:
    rest = {key: value for key, value in tool.items() if key not in CACHE_MARKERS}
    is_function = rest.get("type") in (None, "custom" if route == MESSAGES else "function")
    function = dict(rest.get("function") or {}) if route == CHAT else dict(rest)
    name, description = function.pop("name", None), function.pop("description", None)
    has_name = isinstance(name, str) and "\n" not in name
    if not (is_function and has_name and isinstance(description, str | None)):
        return (Part(route, _json(rest)),)
    function.pop("type", None)
    if "input_schema" in function:
        function = {"parameters": function.pop("input_schema")} | function
    head = f"{name}" if description is None else f"{name}\n{description}"
    return Part(kinds.TOOL, head), Part(kinds.SCHEMA, _json(function))


def _read_switches(route: str, body: Body) -> tuple[Body, Body]:
    """The fields that have a few fixed values, and those that hold free text."""
    switches, options = dict[str, Any](), dict[str, Any]()
    for name, value in (body.get("chat_template_kwargs") or {}).items():
        is_switch = isinstance(value, bool) or (name == "reasoning_effort" and value in _EFFORTS)
        (switches if is_switch else options).setdefault("chat_template_kwargs", {})[name] = value
    if documents := body.get("documents"):
        options["documents"] = documents
    if body.get("reasoning_effort") in _EFFORTS:
        switches["reasoning_effort"] = body["reasoning_effort"]
    if isinstance(body.get("add_special_tokens"), bool):
        switches["add_special_tokens"] = body["add_special_tokens"]
    # Which tool a turn must call is part of the conversation.
    if body.get("tool_choice") in ("none", {"type": "none"}):
        switches["tool_choice"] = body["tool_choice"]
    for name, key, values in (
        ("reasoning", "effort", _EFFORTS),
        ("output_config", "effort", _EFFORTS),
        ("thinking", "type", _THINKING),
    ):
        if isinstance(table := body.get(name), dict) and table.get(key) in values:
            switches[name] = {key: table[key]}
    if route == MESSAGES and switches.get("thinking") == {"type": "enabled"}:
        switches["thinking"]["budget_tokens"] = _LEAST_THINKING_BUDGET
    return switches, options


def _write_turns(route: str, strand: kinds.Strand) -> list[Body]:
    turns: list[Body] = []
    for kind, text in strand:
        if kind == kinds.MORE:
            turn, piece = turns[-1], "text"
            if route == RESPONSES:
                piece = "output_text" if turn["role"] == kinds.ASSISTANT else "input_text"
            if isinstance(turn["content"], str):
                turn["content"] = [{"type": piece, "text": turn["content"]}]
            turn["content"].append({"type": piece, "text": text})
        elif kind in kinds.PLAIN_KINDS:
            turns.append({"role": kind, "content": text})
        else:
            turns.append(json.loads(text))
    return turns


def _write_tools(route: str, strand: kinds.Strand) -> list[Body]:
    tools = []
    for part, following in zip(strand, (*strand[1:], None), strict=True):
        if part.kind == kinds.TOOL:
            name, has_description, description = part.text.partition("\n")
            tool: Body = {"name": name} | ({"description": description} if has_description else {})
            # A cut may have taken the schema away.
            tool |= json.loads(following.text) if following else {"parameters": {"type": "object"}}
            if route == MESSAGES:
                tool["input_schema"] = tool.pop("parameters", None) or {"type": "object"}
            else:
                tool = {"type": "function"} | ({"function": tool} if route == CHAT else tool)
            tools.append(tool)
        elif part.kind != kinds.SCHEMA:
            tools.append(json.loads(part.text))
    return tools


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
