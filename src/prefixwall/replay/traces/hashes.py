"""Reads the records that have block hashes in place of text."""

import hashlib
import json
import struct
from array import array

from prefixwall.core.rule import Action, Sharing
from prefixwall.replay.requests import Prompt, Sender
from prefixwall.replay.traces.model import Record, RecordError

HASH_BYTES = 8
# What such a record may say beside its hashes. The functions here take them by their plain names.
DETAILS = (
    "input_length block_size preamble_blocks chat_id parent_chat_id "
    "namespace sharing guest common common_blocks"
)

_BAILIAN_BLOCK = 16
_NO_PARENT = ("-1", "None")
_ID = struct.Struct("Q")
_IDS = 2 ** (8 * HASH_BYTES)
# Keeps -1 apart from 2**64 - 1. Any constant without a pattern would do.
_NEGATIVE_MASK = 0x9E3779B97F4A7C15
_WRONG_TYPE = '"hash_ids" must be a list of whole numbers or strings, one a block'


def hash_prompt(details: Record, ids: object, is_bailian: bool) -> Prompt:
    content = _pack_ids(_parse_cell(ids) if isinstance(ids, str) else ids)
    tokens = whole_number(details.get("inputlength")) or None
    block_size = whole_number(details.get("blocksize")) or None
    preamble = _blocks_of(details, "preamble")
    if is_bailian and tokens and not block_size:
        whole, rest = divmod(tokens, _BAILIAN_BLOCK)
        if len(content) // HASH_BYTES in (whole, whole + bool(rest)):
            # Its last id may be of a partial block, which no engine caches.
            content, block_size = content[: whole * HASH_BYTES], _BAILIAN_BLOCK
    return Prompt(
        content, HASH_BYTES, False, tokens, block_size, preamble, str(details.get("model", ""))
    )


def linked_turns(details: Record) -> tuple[str, str | None]:
    """Qwen Bailian's id of this turn, and of the one before it."""
    turn, parent = (str(details.get(n)).removesuffix(".0") for n in ("chatid", "parentchatid"))
    return turn, None if parent in _NO_PARENT else parent


def traced_sender(details: Record, tenant: str | None, user: str) -> Sender:
    """A server's own trace says what its config had decided."""
    namespace = str(details.get("namespace") or "")
    level = str(details.get("sharing") or "").lower()
    is_guest = str(details.get("guest", level == Sharing.READ)).lower() == "true"
    sender = Sender(tenant, user, namespace=namespace, is_guest=is_guest)
    if level in (Action.PUBLISH, Action.UNPUBLISH):
        return sender._replace(sharing=Sharing.READ, action=Action(level))
    try:
        sender = sender._replace(sharing=Sharing(level) if level else None)
    except ValueError:
        raise RecordError('"sharing" must be "full", "read" or "none"') from None
    if not (common := str(details.get("common") or "")):
        return sender
    # A common stretch is a named user's preamble, or else an entry for the tenant.
    if (blocks := _blocks_of(details, "common") or 0) == _blocks_of(details, "preamble"):
        return sender._replace(common=common, user=namespace)
    return sender._replace(common=common, tenant_blocks=blocks)


def _blocks_of(details: Record, stretch: str) -> int | None:
    blocks = whole_number(given := details.get(f"{stretch}blocks"))
    if blocks is None and given not in (None, ""):
        raise RecordError(f'"{stretch}_blocks" must be a whole number, 0 or more')
    return blocks


def whole_number(value: object) -> int | None:
    if value is None:
        return None
    if type(value) is int:
        return value if 0 <= value < _IDS else None
    text = str(value).strip().removesuffix(".0")
    return int(text) if text.isdecimal() and len(text) < 20 else None


def _parse_cell(text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise RecordError(_WRONG_TYPE) from None


def _pack_ids(ids: object) -> bytes:
    """An id has the same bytes whatever other ids are in the list."""
    if not isinstance(ids, list) or (ids and isinstance(ids[0], bool)):
        raise RecordError(_WRONG_TYPE)
    try:
        return array("Q", ids).tobytes()
    except (OverflowError, TypeError):
        return b"".join(map(_pack_id, ids))


def _pack_id(block: object) -> bytes:
    # A larger float has lost digits, so that different ids would pass for one.
    if isinstance(block, float) and block.is_integer() and abs(block) < 2**53:
        block = int(block)
    if isinstance(block, int) and -_IDS // 2 <= block < _IDS:
        return _ID.pack(block if block >= 0 else (block + _IDS) ^ _NEGATIVE_MASK)
    if isinstance(block, int | str):
        return hashlib.blake2b(b"%a" % block, digest_size=HASH_BYTES).digest()
    raise RecordError(_WRONG_TYPE)
