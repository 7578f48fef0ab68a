"""Puts together a record's prompts, from the fields that its format declares."""

import contextlib
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import ConfigDict, NonNegativeInt, TypeAdapter

from prefixwall.replay.traces import chats, names
from prefixwall.replay.traces.fields import (
    SHAPES_KEPT,
    Flat,
    Shape,
    at,
    broken_json,
    decoded,
    first_filled,
    is_cut_short,
    looks_like_json,
    path_of,
)
from prefixwall.replay.traces.formats import Format
from prefixwall.replay.traces.hashes import whole_number
from prefixwall.replay.traces.model import (
    Record,
    RecordError,
    UnservedError,
    is_filled,
    is_null,
    plain_name,
    plain_names,
)

_CONVERSATIONS, _MESSAGES, _INPUTS, _REQUESTS = map(
    plain_names, (names.CONVERSATIONS, names.MESSAGES, names.INPUTS, names.REQUESTS)
)
_TOKEN_IDS = plain_names("prompt_token_ids input_ids")
_ROUTES = at(
    "$ . request",
    "url path endpoint route request_path call_type type model model_id span_kind "
    "openinference.span.kind gen_ai.operation.name",
)
_NEARBY = "$ $.config . wrapper request metadata config model_parameters extra_body"
_EMBEDDING_OPTIONS = at("$ .", "encoding_format dimensions")
_REDACTED = re.compile(r"redacted[-_]by[-_]litel+m|[\[<*_]+redacted[\]>*_]+", re.IGNORECASE)
_BATCH = TypeAdapter[list[Any]](
    list[str] | list[NonNegativeInt] | list[list[NonNegativeInt]], config=ConfigDict(strict=True)
)
# These only begin the names of attributes. Their `system` is a provider, such as "openai".
_NAMESPACE = re.compile(r"(^|\.)(llm|gen_ai)$")
_SWITCHES = {"true": True, "false": False}


class Chat(NamedTuple):
    messages: list[chats.Message]
    tools: list[dict[str, Any]]
    # Further variables of the chat template.
    settings: dict[str, Any]


# A raw prompt is text or token ids.
Content = Chat | str | list[int]


@dataclass
class Body:
    # The label of the object that holds the prompt.
    request: str
    # The fields that its prompts come from.
    labels: list[str]
    model: str
    # Those of `names.OPTIONS` that it gives, by plain name.
    options: Record
    # ShareGPT's: one record holds all the requests of a chat.
    is_conversation: bool
    # As the record states them. 0 if it does not.
    input_tokens: int
    contents: list[Content] = field(default_factory=list)
    # Fields that were not read, though their names suggest that they are part of the prompt.
    passed_over: list[str] = field(default_factory=list)
    # Whether its system text or tools are JSON that ends too soon.
    is_truncated: bool = False


class NoRequestError(RecordError):
    pass


class _Parts:
    """The labels of what goes with a prompt, in records of one shape."""

    def __init__(self, shape: Shape, kind: Format, prompt: str) -> None:
        self.request = request = _NAMESPACE.sub("", prompt.rpartition(".")[0])
        self.systems = [label for label in shape.find(kind.systems, request) if label != prompt]
        self.tools, self.models = shape.find(kind.tools, request), shape.find(kind.models, request)
        self.input_tokens = [found for way in kind.input_tokens if (found := shape.find(way))]
        self.settings = shape.find(at("$", names.SETTINGS), request)
        self.options = shape.find(
            at("$ $.extra_body $.config . extra_body", names.OPTIONS), request
        )
        self.routes = shape.find(_ROUTES, request)
        self.embedding_options = shape.find(_EMBEDDING_OPTIONS, request)
        self.like_prompts = shape.like(names.LIKE_A_PROMPT, _NEARBY, request)


_parts = functools.lru_cache(SHAPES_KEPT)(_Parts)


def find_body(flat: Flat, kind: Format, prompt_field: str | None, is_row: bool) -> Body:
    """`is_row` says that the record is a row of a table."""
    label, name, value = _find_prompt(flat, kind, prompt_field, is_row)
    values, parts = flat.values, _parts(flat.shape, kind, label)
    model = first_filled(values, parts.models)
    counts = (sum(whole_number(values[one]) or 0 for one in way) for way in parts.input_tokens)
    body = Body(
        parts.request,
        [label],
        str(values[model]) if model else "",
        {n: values[one] for one, n in reversed(parts.options.items()) if is_filled(values[one])},
        name in _CONVERSATIONS,
        max(counts, default=0),
    )
    is_cell = is_row and "." not in label
    # Lone text goes through the chat template, if it is an API's input or has system text.
    is_turn = bool(parts.systems) or (
        (name in _MESSAGES or (name in _INPUTS and not is_cell))
        and not _is_embedding(values, parts)
    )
    if name in _TOKEN_IDS or (
        name in ("input", "prompt")
        and not parts.systems
        and (is_cell or _is_embedding(values, parts))
    ):
        value = _batch_in(value)
    if body.is_conversation:
        turns = chats.conversation_messages(value)
        openings = [turns[:n] for n, turn in enumerate(turns, 1) if turn["role"] == "user"]
        _add_chats(body, openings, [], values, parts)
    elif _is_objects(value) or (name in _MESSAGES and not isinstance(value, str)):
        items, tools = chats.split_tools(value) if isinstance(value, list) else (value, [])
        _refuse_redacted((messages := chats.chat_messages(items))[-1]["content"])
        _add_chats(body, [messages], tools, values, parts)
    elif isinstance(value, str) and is_turn:
        _refuse_redacted(value)
        _add_chats(body, [[{"role": "user", "content": value}]], [], values, parts)
    else:
        body.contents += _raw_prompts(value, label)
    body.passed_over = [
        one
        for one in parts.like_prompts
        if not any(f"{taken}.".startswith(f"{one}.") for taken in body.labels)
        and isinstance(values[one], str | list)
        and is_filled(decoded(values[one]))
    ]
    return body


@functools.lru_cache(SHAPES_KEPT)
def prompt_labels(
    shape: Shape, kind: Format, prompt_field: str | None, is_row: bool
) -> tuple[dict[str, str], list[str]]:
    """The fields that may be the prompt, with their plain names, and the objects around them."""
    if prompt_field:
        places = f". {names.REQUESTS} input"
        inside = f"{names.CONVERSATIONS} {names.PROMPTS}".split()
        spelt = (*(f"{prompt_field}.{name}" for name in inside), prompt_field)
        labels = (label for one in spelt for label in shape.named(one, places))
        found = {label: plain_name(label.rpartition(".")[2]) for label in labels}
        return found, shape.holders(path_of(f"{prompt_field}.any", places))
    paths = kind.prompts + kind.columns * is_row
    found = shape.find(paths)
    if is_row and (last := next((one for one in found if plain_name(one) == "input"), None)):
        # In a table, any other column is likelier to be the prompt.
        found[last] = found.pop(last)
    return found, shape.holders(paths)


def _find_prompt(
    flat: Flat, kind: Format, prompt_field: str | None, is_row: bool
) -> tuple[str, str, Any]:
    labels, holders = prompt_labels(flat.shape, kind, prompt_field, is_row)
    if broken := next((label for label in flat.broken if label in holders), None):
        raise broken_json(broken)
    text = None
    for label, name, value in _prompts(flat.values, labels):
        if chats.is_chat(value) or plain_name(label.rpartition(".")[0]) in _REQUESTS:
            return label, name, value
        # Beside a chat, text is a log line, a template's name or the last turn again.
        text = text or (label, name, value)
    for label, name in labels.items():
        # Tracers log the last turn alone, so any other prompt may be fuller.
        is_last_resort = name in _INPUTS and (not text or text[0] == label)
        if is_last_resort and chats.is_one_message(message := decoded(flat.values[label])):
            return label, name, [message]
    if text:
        return text
    if prompt_field:
        raise UnservedError(f'they have nothing in "{prompt_field}", which --prompt-field names')
    if kind.without_prompt:
        raise UnservedError(kind.without_prompt)
    if any(not is_filled(decoded(flat.values[label])) for label in (*labels, *holders)):
        raise UnservedError("their prompts are empty or were not logged")
    raise NoRequestError(
        'no request found. A record needs "hash_ids", "messages", "prompt", "input" or '
        '"conversations", or a field named with --prompt-field'
    )


def _prompts(values: Record, labels: dict[str, str]) -> Iterator[tuple[str, str, Any]]:
    for label, name in labels.items():
        inner = decoded(value := values[label])
        if looks_like_json(inner) and (
            name in _MESSAGES or (name in _INPUTS and is_cut_short(inner))
        ):
            raise broken_json(label)
        if not is_filled(inner):
            continue
        if chats.is_chat(inner) or name in _MESSAGES or name == "conversations":
            yield label, name, inner
        elif (texts := chats.listed_texts(inner)) is not inner:
            yield label, name, texts
        # The Responses API has a "conversation" and a "prompt" that only name stored ones.
        elif name != "conversation" and not isinstance(value, dict):
            yield label, name, value


def _add_chats(
    body: Body,
    turns: list[list[chats.Message]],
    tools: list[dict[str, Any]],
    values: Record,
    parts: _Parts,
) -> None:
    system = ""
    if label := first_filled(values, parts.systems):
        body.labels.append(label)
        body.is_truncated = is_cut_short(blocks := decoded(values[label]))
        system = chats.system_text(blocks if chats.are_parts(blocks) else values[label])
    for label in parts.tools:
        if not tools:
            body.is_truncated |= looks_like_json(listed := decoded(values[label]))
            if tools := chats.chat_tools(listed):
                body.labels.append(label)
    for messages in turns:
        # Some logs have the system text in both places, with its blocks joined differently.
        opening = messages[0]["content"] if messages[0]["role"] == "system" else ""
        if system and opening.replace("\n", "") != system.replace("\n", ""):
            messages = [{"role": "system", "content": system}, *messages]
        body.contents.append(Chat(messages, tools, _settings(values, parts)))


def _settings(values: Record, parts: _Parts) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for label, name in parts.settings.items():
        value = decoded(values[label])
        if name == "chattemplatekwargs":
            settings |= value if isinstance(value, dict) else {}
        elif not is_null(value):
            settings[label.rpartition(".")[2]] = _SWITCHES.get(str(value).lower(), value)
    return settings


def _is_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(one, dict) for one in value)


def _is_embedding(values: Record, parts: _Parts) -> bool:
    return bool(first_filled(values, parts.embedding_options)) or any(
        "embed" in str(values[label]).lower() for label in parts.routes
    )


def _batch_in(value: Any) -> Any:
    """A cell holds a batch, or token ids, as JSON text. Any other value stays as it is."""
    if isinstance(value, str) and value.startswith("["):
        with contextlib.suppress(ValueError):
            return _BATCH.validate_json(value) or value
    return value


def _raw_prompts(value: object, label: str) -> list[Content]:
    is_batch = isinstance(value, list) and not isinstance(value[0], int)
    prompts: list[Any] = value if isinstance(value, list) and is_batch else [value]
    for prompt in prompts:
        if isinstance(prompt, str):
            _refuse_redacted(prompt)
        elif not isinstance(prompt, list) or not set(map(type, prompt)) <= {int}:
            raise RecordError(f'"{label}" must be text or a list of token ids')
    return prompts


def _refuse_redacted(text: str) -> None:
    """All redacted prompts are alike, and would pass for hits."""
    if _REDACTED.fullmatch(text):
        raise UnservedError("their prompts are redacted")
