"""Finds the text with which a system message can pass for the start of a conversation."""

import itertools
import re
from collections.abc import Callable

from prefixwall.audit.endpoint.failures import RequestError
from prefixwall.audit.endpoint.routes import Json

# Takes a path and a request body, and returns the reply's body.
Post = Callable[[str, Json], Json]

REQUESTS = 4
_SYSTEM, _USER = "q z x j", "k v w y"
# The server chooses this text and the audit pays for it, in every forged request.
_LONGEST_SEPARATOR = 400


def turn_separator(post: Post) -> str | None:
    """What the chat template puts between the system text and a user's, special tokens included.

    None if a system message that holds it does not give the tokens of a real user turn.
    """
    real = _tokens(post, _SYSTEM, _USER)
    between = re.search(f"{_SYSTEM}(.{{,{_LONGEST_SEPARATOR}}}?){_USER}", _text(post, real), re.S)
    if between is None:
        return None
    pairs = zip(real, _tokens(post, between[0], "Hi"), strict=False)
    common = [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
    return between[1] if _USER in _text(post, common) else None


def _tokens(post: Post, system: str, user: str) -> list[object]:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    tokens = post("/tokenize", {"messages": messages}).get("tokens")
    if not isinstance(tokens, list):
        raise RequestError("the reply of /tokenize has no 'tokens' field")
    return tokens


def _text(post: Post, tokens: list[object]) -> str:
    # SGLang has another name for the text, and drops special tokens unless it is told not to.
    reply = post("/detokenize", {"tokens": tokens, "skip_special_tokens": False})
    return str(reply.get("prompt") or reply.get("text"))
