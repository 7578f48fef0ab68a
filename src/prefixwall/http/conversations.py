"""What stays the same in a conversation's requests from turn to turn, and tells it from others.

The body has not been validated. A wrong guess at its shape costs hits, and never an error.
"""

import json

from prefixwall.approvals.bodies import BILLING_BLOCK, CACHE_MARKERS, OPENING_ROLES
from prefixwall.http.bodies import Body

# Nothing marks the end of a raw prompt's first turn, so about one cache block names it. Were it
# more, a prompt that began shorter would change its key as it grew, and lose its hits.
_RAW_TOKENS, _RAW_CHARACTERS = 16, 64
# `text` and `input_ids` are SGLang's.
_RAW_FIELDS = ("prompt", "text", "input_ids")
# A conversation's first answer comes well before this, and a body may have any number of turns.
_SEARCHED_TURNS = 64


def conversation_name(body: Body) -> list[str]:
    """Empty if the body holds no conversation.

    Tools are left out: agents load more of them as they go.
    """
    if (chosen := body.get("prompt_cache_key")) and isinstance(chosen, str):
        return ["chosen", chosen]
    if turns := _turns(body):
        return ["turns", system_text(body), _first_user_text(turns)]
    for field in _RAW_FIELDS:
        if (prompt := body.get(field)) and isinstance(prompt, str | list):
            return ["raw", _beginning(prompt)]
    return []


def continues_conversation(body: Body) -> bool:
    """Whether it follows an answer. A greeting is none, nor an answer that it asks to complete."""
    has_question = False
    for turn in _turns(body)[:_SEARCHED_TURNS][:-1]:
        role = turn.get("role") or turn.get("type") if isinstance(turn, dict) else None
        if has_question and role in ("assistant", "function_call"):
            return True
        has_question = has_question or role == "user"
    return bool(body.get("previous_response_id"))


def system_text(body: Body) -> str:
    contents = [body.get("system"), body.get("instructions")]
    for turn in _turns(body):
        if not isinstance(turn, dict) or turn.get("role") not in OPENING_ROLES:
            break
        contents.append(turn.get("content"))
    return "".join(
        text
        for content in contents
        for text in _texts(content)
        if not text.startswith(BILLING_BLOCK)
    )


def _turns(body: Body) -> list[object]:
    turns = body.get("messages") or body.get("input")
    if isinstance(turns, str):
        return [{"role": "user", "content": turns}]
    return turns if isinstance(turns, list) and turns and isinstance(turns[0], dict) else []


def _first_user_text(turns: list[object]) -> str:
    """Passes over a greeting by the assistant, which all of an application's chats may have."""
    for turn in turns:
        if isinstance(turn, dict) and turn.get("role") == "user":
            return "".join(_texts(turn.get("content")))
    return ""


def _texts(content: object) -> list[str]:
    """The same for a string as for one text part: a client may swap them to place a marker."""
    parts = content if isinstance(content, list) else [content]
    return [_text(part) for part in parts if part is not None]


def _text(part: object) -> str:
    if isinstance(part, dict):
        if isinstance(text := part.get("text"), str):
            return text
        part = {name: value for name, value in part.items() if name not in CACHE_MARKERS}
    return part if isinstance(part, str) else json.dumps(part, sort_keys=True)


def _beginning(prompt: str | list[object]) -> str:
    """Of the first prompt, if there are several."""
    if isinstance(prompt, list) and isinstance(prompt[0], str | list):
        prompt = prompt[0]
    return prompt[:_RAW_CHARACTERS] if isinstance(prompt, str) else json.dumps(prompt[:_RAW_TOKENS])
