"""One approval as TOML that people can read and edit. It holds nothing of the catalogue's key."""

import json
import re
import tomllib
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from prefixwall.approvals import bodies
from prefixwall.approvals import text as kinds
from prefixwall.approvals.addressees import addressee
from prefixwall.approvals.text import Part, Strand, Text
from prefixwall.errors import PrefixWallError
from prefixwall.suggestions.display.escaping import visible

_Api = Literal["/v1/chat/completions", "/v1/messages", "/v1/responses"]
_RAW = (kinds.PROMPT, kinds.TOKENS)


class Approval(NamedTuple):
    text: Text
    # None stands for the file's name.
    name: str | None = None
    # None if the file cannot say, as a request body cannot.
    only: tuple[str, ...] | None = None
    # It says nothing if `only` is None.
    pin: bool = False


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    """A later release's key may narrow who shares the text, so an unknown one is refused."""


class _System(_Table):
    text: str
    role: Literal["system", "developer", "more"] = "system"


class _Tool(_Table):
    name: str | None = None
    description: str | None = None
    schema: str | None = None
    # For a tool that is no function.
    api: _Api | None = None
    json: str | None = None


class _Turn(_Table):
    text: str | None = None
    role: Literal["user", "assistant", "more", "prompt", "tokens"] = "user"
    # For a turn that is more than text, such as a tool call.
    api: _Api | None = None
    json: str | None = None


class _File(_Table):
    tenant: str | None = msgspec.field(default=None, name="for")
    name: str | None = None
    only: Annotated[tuple[str, ...], msgspec.Meta(min_length=1)] | None = None
    pin: bool = False
    cut: Literal["", "system", "tools", "conversation", "options"] = ""
    options: str | None = None
    system: tuple[_System, ...] = ()
    tools: tuple[_Tool, ...] = ()
    conversation: tuple[_Turn, ...] = ()


def checked_patterns(patterns: Sequence[str]) -> tuple[str, ...]:
    """Empty if they set no limit."""
    if not all(re.fullmatch(r"[^\s,]+", each) and each.isprintable() for each in patterns):
        raise PrefixWallError(
            "Each pattern of `only` names models or adapters, such as sql-*. Give each apart, and "
            "write ? for a space or a comma in a name."
        )
    return () if "*" in patterns else tuple(dict.fromkeys(patterns))


def dump(approval: Approval) -> str:
    text, only = approval.text, approval.only
    top = _fields(**{"for": text.tenant or None}, name=approval.name)
    top += f"only = [{', '.join(map(_one_line, only))}]\n" if only else ""
    top += "pin = true\n" * approval.pin
    top += f'cut = "{text.cut}"  # Requests go on from where this ends.\n' if text.cut else ""
    top += "".join(_fields(options=_indented(part)) for part in text.options)
    tables = [
        *(f"[[system]]\n{_turn_fields(part)}" for part in text.system),
        *(f"[[tools]]\n{fields}" for fields in _tool_fields(text.tools)),
        *(f"[[conversation]]\n{_turn_fields(part)}" for part in text.conversation),
    ]
    return "\n".join([top, *tables] if top else tables)


def load(source: str) -> Approval:
    try:
        file = msgspec.convert(tomllib.loads(source), _File)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise PrefixWallError(f"not valid TOML: {error}.") from None
    except msgspec.ValidationError as error:
        raise PrefixWallError(
            f"not an entry: {str(error).replace('$.', '')}. An entry has for, name, only, pin, "
            "cut and options, and below those [[system]], [[tools]] and [[conversation]]."
        ) from None
    text = Text(
        tuple(Part(each.role, each.text) for each in file.system),
        tuple(_tool_parts(file.tools, is_cut=file.cut == "tools")),
        tuple(map(_turn_part, file.conversation)),
        () if file.options is None else _options(file.options),
        file.cut,
    )
    _check_order(text)
    if file.tenant is not None:
        text = text._replace(tenant=addressee(file.tenant))
    return Approval(text, file.name, checked_patterns(file.only or ()), file.pin)


def _turn_fields(part: Part) -> str:
    if part.kind.startswith("/"):
        return _fields(api=part.kind, json=_indented(part))
    return _fields(role=None if part.kind == kinds.SYSTEM else part.kind, text=part.text)


def _tool_fields(tools: Strand) -> Iterator[str]:
    for part, following in zip(tools, (*tools[1:], None), strict=False):
        if part.kind == kinds.TOOL:
            name, has_description, description = part.text.partition("\n")
            yield _fields(
                name=name,
                description=description if has_description else None,
                schema=following and _indented(following),
            )
        elif part.kind != kinds.SCHEMA:
            yield _turn_fields(part)


def _indented(part: Part) -> str:
    return msgspec.json.format(part.text)


def _fields(**values: str | None) -> str:
    return "".join(f"{key} = {_string(text)}\n" for key, text in values.items() if text is not None)


def _string(text: str) -> str:
    """What a reader cannot see, or an editor would trim, is escaped."""
    if "\n" not in text:
        return _one_line(text)
    lines = text.split("\n")
    is_plain = all(visible(line) == line == line.rstrip() for line in lines)
    if is_plain and "'''" not in text and not text.endswith("'"):
        return f"'''\n{text}'''"
    escaped = "\n".join(re.sub(r" \Z", r"\\u0020", _escaped(line)) for line in lines)
    return '"""\n' + re.sub(r'"(?="|\Z)', r'\\"', escaped) + '"""'


def _one_line(text: str) -> str:
    return '"' + _escaped(text).replace('"', '\\"') + '"'


def _escaped(line: str) -> str:
    """TOML has Python's escapes, but for the one with two digits."""
    spelled = (visible(piece).replace("\\x", "\\u00") for piece in line.split("\\"))
    return "\\\\".join(spelled)


def _tool_parts(tools: Sequence[_Tool], is_cut: bool) -> Iterator[Part]:
    for number, tool in enumerate(tools, 1):
        where = f"[[tools]] number {number}"
        if tool.api and tool.json and tool == _Tool(api=tool.api, json=tool.json):
            yield from _as_sent(tool.api, {"tools": [_object(tool.json, where)]}, where).tools
        elif tool.name is None or tool.api or tool.json:
            raise PrefixWallError(f"{where} needs either a name, or api and json.")
        else:
            function = _object(tool.schema or "{}", f"the schema of {where}")
            if function.keys() & {"name", "description", "type"}:
                raise PrefixWallError(
                    f"the schema of {where} has name, description or type. Write it as "
                    '{"parameters": {"type": "object", ...}}.'
                )
            function |= {"name": tool.name, "description": tool.description}
            parts = _as_sent(bodies.CHAT, {"tools": [{"function": function}]}, where).tools
            yield from parts[:1] if is_cut and number == len(tools) and not tool.schema else parts


def _turn_part(turn: _Turn) -> Part:
    if turn.api and turn.json and turn.text is None:
        turns = [{"role": kinds.USER, "content": ""}, _object(turn.json, "a turn's json")]
        parts = _as_sent(turn.api, {"messages": turns, "input": turns}, "a turn").conversation
        if [part.kind for part in parts[1:]] != [turn.api]:
            raise PrefixWallError("a turn's json is plain text, or holds media. Give it as text.")
        return parts[1]
    if turn.text is None or turn.api or turn.json:
        raise PrefixWallError("each [[conversation]] needs either text, or api and json.")
    if turn.role != kinds.TOKENS:
        return Part(turn.role, turn.text)
    if not all(re.fullmatch(r"[0-9]{1,20}", token) for token in turn.text.split()):
        raise PrefixWallError("tokens are whole numbers with spaces between them.")
    return Part(kinds.TOKENS, "".join(f"{int(token)} " for token in turn.text.split()))


def _options(source: str) -> Strand:
    given = _object(source, "options")
    options = _as_sent(bodies.CHAT, given, "options").options
    if not options or json.loads(options[0].text).keys() != given.keys():
        raise PrefixWallError("options holds only documents, and text in chat_template_kwargs.")
    return options


def _as_sent(route: str, body: bodies.Body, where: str) -> Text:
    """JSON is read as a request's is, so a file can hold nothing that a request could not."""
    if (sent := bodies.read(route, body)) is None:
        raise PrefixWallError(f"{where} is not what {route} takes.")
    return sent.text


def _object(source: str, where: str) -> dict[str, Any]:
    try:
        value = json.loads(source)
    except (ValueError, RecursionError) as error:
        raise PrefixWallError(f"{where} is not JSON ({error}).") from None
    if not isinstance(value, dict):
        raise PrefixWallError(f"{where} is not a JSON object.")
    return value


def _check_order(text: Text) -> None:
    if text.is_empty:
        raise PrefixWallError("it has no [[system]], [[tools]] or [[conversation]].")
    is_raw = any(part.kind in _RAW for part in text.conversation)
    if is_raw and text != Text(conversation=text.conversation[:1], cut=text.cut):
        raise PrefixWallError("a raw prompt passes through no template, so it must stand alone.")
    for strand in (text.system, text.conversation):
        for before, part in zip((None, *strand), strand, strict=False):
            if part.kind == kinds.MORE and not (before and before.kind in kinds.PLAIN_KINDS):
                raise PrefixWallError('role = "more" must follow a turn of text.')
