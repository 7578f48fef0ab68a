"""Reads a record's block hashes."""

import hashlib
import json
import struct
from array import array

from prefixwall.replay.requests import Prompt
from prefixwall.replay.traces.model import RecordError
from prefixwall.replay.traces.scopes import Scope

HASH_BYTES = 8

_BAILIAN_BLOCK = 16
_ID = struct.Struct("Q")
_IDS = 2 ** (8 * HASH_BYTES)
# Keeps -1 apart from 2**64 - 1. Any constant without a pattern would do.
_NEGATIVE_MASK = 0x9E3779B97F4A7C15
_WRONG_TYPE = '"hash_ids" must be a list of whole numbers or strings, one a block'


def hash_prompt(scope: Scope, ids: object, is_bailian: bool) -> Prompt:
    content = _pack_ids(_parse_cell(ids) if isinstance(ids, str) else ids)
    tokens = _count(scope.get("inputlength")) or None
    block_size = _count(scope.get("blocksize")) or None
    preamble = blocks_of(scope, "preamble")
    if is_bailian and tokens and not block_size:
        whole, rest = divmod(tokens, _BAILIAN_BLOCK)
        if len(content) // HASH_BYTES in (whole, whole + bool(rest)):
            # Its last id may be of a partial block, which no engine caches.
            content, block_size = content[: whole * HASH_BYTES], _BAILIAN_BLOCK
    return Prompt(content, HASH_BYTES, False, tokens, block_size, preamble)


def blocks_of(scope: Scope, stretch: str) -> int | None:
    blocks = _count(given := scope.get(f"{stretch}blocks"))
    if blocks is None and given not in (None, ""):
        raise RecordError(f'"{stretch}_blocks" must be a whole number, 0 or more')
    return blocks


def _count(value: object) -> int | None:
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
