"""What an API process asks of an engine's pool between steps, and what it is told.

Both engines answer in these terms. Each call does a bounded amount of work, and may be repeated.
"""

import msgspec


class Chores(msgspec.Struct, frozen=True):
    # The names of all pins that are wanted. Others are released. Where room is short, earlier wins.
    pins: tuple[str, ...] = ()
    # The holders whose blocks are to go now. See `Stamp.holder`.
    forget: tuple[bytes, ...] = ()


class Report(msgspec.Struct):
    # The tokens that each pin keeps cached, or 0 if it does not fit. A pin is absent until a prompt
    # with its name in `Stamp.pin` has been computed, and again after a purge.
    pinned: dict[str, int] = {}
    # About how many tokens all pins together may keep.
    pin_tokens: int = 0
    # Blocks that this call has removed for `Chores.forget`.
    forgotten: int = 0
    # Those holders' blocks that are still cached, and their requests that have not ended.
    blocks_left: int = 0
    requests_left: int = 0
    # Whether the memory of all blocks that have been removed so far is overwritten.
    is_overwritten: bool = False
    # It has stopped at its bound, so call again at once.
    has_more: bool = False
    # Why the pool is left to the engine. Then no chore is done.
    fault: str = ""
