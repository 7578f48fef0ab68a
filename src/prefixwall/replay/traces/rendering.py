"""From text to token ids, through the model's own tokenizer and chat template."""

import functools
import hashlib
import inspect
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from prefixwall.approvals.bodies import OPENING_ROLES
from prefixwall.approvals.drafts import BOUNDARY_TOKENS, DUMMY_TURNS
from prefixwall.errors import PrefixWallError
from prefixwall.http.conversations import conversation_name
from prefixwall.replay.requests import TOKEN_BYTES, Prompt
from prefixwall.replay.traces.bodies import Chat, Content
from prefixwall.replay.traces.chats import Message
from prefixwall.replay.traces.model import RecordError, counted
from prefixwall.replay.traces.times import FIRST_EPOCH, LAST_EPOCH
from prefixwall.replay.traces.tokenizing import Encoder, bounded_cache, pack_tokens, remember

_PREAMBLE_CACHE_BYTES = 32 * 2**20
_CONVERSATION_BYTES = 16
_TURN_SETTINGS = ("add_generation_prompt", "continue_final_message", "documents")
FIXED_DAY = datetime(2026, 1, 15, 12, tzinfo=UTC)


@functools.cache
def load_tokenizer(model: str) -> Any:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise PrefixWallError(
            'Traces with text need a tokenizer. Install the "text" extra: pip install ".[text]"'
        ) from None
    try:
        return AutoTokenizer.from_pretrained(model)
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise PrefixWallError(
            f"Could not load the tokenizer of {model!r}: {reason} Name a Hugging Face model or a "
            "folder with --model."
        ) from None


class Draft(NamedTuple):
    """A prompt that has passed every check, and waits to be tokenised with others."""

    # Text, or packed token ids.
    source: str | bytes
    model: str
    conversation: bytes
    # The tokens that follow from a chat's opening alone. None for a raw prompt.
    preamble: bytes | None = None
    # As in `Prompt`.
    opening: bytes = b""
    undated: str | None = None


class _Clock:
    """Stands in for `strftime_now`, which is how a chat template learns the date."""

    def __init__(self, now: datetime) -> None:
        self._now = now
        self.printed: list[str] = []

    def __call__(self, format: str) -> str:
        self.printed.append(self._now.strftime(format))
        return self.printed[-1]


class Renderer:
    def __init__(self, model: str, block_size: int) -> None:
        self._model, self._block_size = model, block_size
        self._preambles = bounded_cache(_PREAMBLE_CACHE_BYTES)
        self._used, self._now = False, FIXED_DAY
        self._unprinted_tools = self._dated = self._dateless = 0

    def draft(
        self, content: Content, model: str, cache_key: object = None, seconds: float | None = None
    ) -> Draft:
        """`seconds` is the request's time since 1970, or None if the log gives no date."""
        if isinstance(content, Chat):
            name = _conversation({"messages": content.messages, "prompt_cache_key": cache_key})
            return self._chat_draft(content, model, name, seconds)
        name = _conversation({"prompt": content, "prompt_cache_key": cache_key})
        if isinstance(content, str):
            return Draft(_checked(content), model, name)
        try:
            return Draft(pack_tokens(content), model, name)
        except OverflowError:
            raise RecordError("token ids must be between 0 and 2**32") from None

    def finish(self, drafts: Sequence[Draft]) -> Iterator[Prompt]:
        texts = [(d.source, d.preamble is None) for d in drafts if isinstance(d.source, str)]
        raws = iter(self._encoder.raw([text for text, raw in texts if raw]) if texts else ())
        chats = iter(
            self._encoder.rendered([text for text, raw in texts if not raw]) if texts else ()
        )
        for source, model, conversation, preamble, opening, undated in drafts:
            tokens = (
                source if isinstance(source, bytes) else next(raws if preamble is None else chats)
            )
            yield Prompt(
                self._whole_blocks(tokens),
                self._block_size * TOKEN_BYTES,
                True,
                len(tokens) // TOKEN_BYTES,
                self._block_size,
                None if preamble is None else _common_tokens(preamble, tokens) // self._block_size,
                model,
                conversation,
                opening,
                # All but the piece with the date has just been tokenised.
                self._whole_blocks(self._encoder.rendered([undated])[0]) if undated else None,
            )

    def decode(self, tokens: Sequence[int]) -> str:
        if max(tokens, default=0) >= self._vocabulary:
            # It would leave such tokens out, and the text would hide what the ids say.
            raise PrefixWallError(
                f"The trace has token ids that {self._model} lacks. Name their model with --model."
            )
        return str(self._tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    def notes(self) -> Iterator[str]:
        if self._used:
            yield f"Text was rendered with {self._model} (--model)."
        if self._unprinted_tools:
            requests = counted(self._unprinted_tools, "request")
            yield (
                f"Its chat template leaves out the tools of {requests}. Name the model that served "
                "them with --model."
            )
        if self._dated:
            yield (
                "Its chat template prints the date, so each request was rendered at its own time, "
                "in UTC. An approval outlasts the date, but the cache starts cold at each new one."
            )
        if self._dateless:
            requests = counted(self._dateless, "request")
            yield (
                f"Its chat template prints the date, but the log gives none for {requests}. Those "
                "keep the last date seen, or a fixed one, which may overstate the hits."
            )

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._model)

    @functools.cached_property
    def _vocabulary(self) -> int:
        return int(max(self._tokenizer.get_vocab().values())) + 1

    @functools.cached_property
    def _encoder(self) -> Encoder:
        self._used = True
        return Encoder(self._tokenizer)

    @functools.cached_property
    def _template(self) -> str:
        if not self._tokenizer.chat_template:
            raise PrefixWallError(
                f"{self._model} has no chat template. Name a chat model with --model."
            )
        return str(self._tokenizer.chat_template)

    @functools.cached_property
    def _reserved_settings(self) -> set[str]:
        """A log may set a template's variables, but not replace the template or its output."""
        parameters = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*parameters, "self", "messages", "conversations"} - set(_TURN_SETTINGS)

    def _whole_blocks(self, tokens: bytes) -> bytes:
        return tokens[: len(tokens) - len(tokens) % (self._block_size * TOKEN_BYTES)]

    def _chat_draft(self, chat: Chat, model: str, name: bytes, seconds: float | None) -> Draft:
        if "tools" not in self._template and chat.tools:
            self._unprinted_tools += 1
        # Any other number counts from the trace's start, or is a stray.
        if is_dated := FIRST_EPOCH <= (seconds := seconds or 0) < LAST_EPOCH:
            self._now = datetime.fromtimestamp(seconds, UTC)
        clock = _Clock(self._now)
        try:
            text = self._render(chat, clock)
            undated = self._render(chat, _Clock(FIXED_DAY)) if clock.printed else None
        except Exception as error:
            raise RecordError(
                f"the chat template of {self._model} rejects these messages "
                f"({type(error).__name__}). Name the model that served them with --model"
            ) from None
        if undated:
            self._dated += is_dated
            self._dateless += not is_dated
        return Draft(_checked(text), model, name, *self._opening(chat, clock), undated)

    def _render(self, chat: Chat, clock: _Clock) -> str:
        messages = chat.messages
        if any(message["role"] == "developer" for message in messages) and not (
            '"developer"' in self._template or "'developer'" in self._template
        ):
            messages = _with_one_system_message(messages)
        settings = {k: v for k, v in chat.settings.items() if k not in self._reserved_settings}
        settings.setdefault("add_generation_prompt", not settings.get("continue_final_message"))
        settings["strftime_now"] = clock
        return str(
            self._tokenizer.apply_chat_template(
                messages, tools=chat.tools or None, tokenize=False, **settings
            )
        )

    def _opening(self, chat: Chat, clock: _Clock) -> tuple[bytes, bytes]:
        """Its tokens and its body. As the server finds it: see `prefixwall.approvals.drafts`."""
        turns = list(itertools.takewhile(lambda m: m["role"] in OPENING_ROLES, chat.messages))
        switches = {
            name: value
            for name, value in chat.settings.items()
            if name not in _TURN_SETTINGS
            and (isinstance(value, bool) or name == "reasoning_effort")
        }
        body = json.dumps({"messages": turns, "tools": chat.tools}, default=str).encode()
        key = hashlib.sha256(body + repr((switches, clock.printed)).encode()).digest()
        if (known := self._preambles.get(key)) is None:
            known = self._learn_preamble(Chat(turns, chat.tools, switches), clock)
            remember(self._preambles, key, known)
        return known, body

    def _learn_preamble(self, opening: Chat, clock: _Clock) -> bytes:
        chats = ([*opening.messages, {"role": "user", "content": turn}] for turn in DUMMY_TURNS)
        try:
            texts = [_checked(self._render(opening._replace(messages=c), clock)) for c in chats]
        except Exception:
            # The server also gives no preamble where the template refuses a dummy turn.
            return b""
        first, second = self._encoder.rendered(texts)
        length = _common_tokens(first, second)
        understood = length * TOKEN_BYTES < min(len(first), len(second))
        return first[: max(length - BOUNDARY_TOKENS, 0) * TOKEN_BYTES] if understood else b""


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """What vLLM does for a template that knows no developer role."""
    texts = [m["content"] for m in messages if m["role"] in OPENING_ROLES and m["content"]]
    others = [message for message in messages if message["role"] not in OPENING_ROLES]
    return [{"role": "system", "content": "\n\n".join(texts)}, *others]


def _common_tokens(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // TOKEN_BYTES
    if second.startswith(first):
        return count
    differs = np.frombuffer(first, np.uint32, count) != np.frombuffer(second, np.uint32, count)
    return int(differs.argmax()) if differs.any() else count


def _conversation(body: dict[str, Any]) -> bytes:
    name = "\0".join(conversation_name(body)).encode(errors="surrogatepass")
    return hashlib.sha256(name).digest()[:_CONVERSATION_BYTES] if name else b""


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeError:
        raise RecordError("the text is not valid Unicode. Remove this request") from None
    return text
