"""What every trace format is read into."""

from typing import NamedTuple

from prefixwall.core.rule import Action, Sharing

# In `Prompt.content`, token ids are unsigned and have this many bytes, in the machine's order.
TOKEN_BYTES = 4


class Sender(NamedTuple):
    # None if the trace names none, so that a session must stand for the tenant.
    tenant: str | None
    # The end user, and the request's own `cache_salt`.
    user: str = ""
    salt: str = ""
    # Only a `shadow_trace` file has these. They say what the server's config had decided.
    namespace: str = ""
    sharing: Sharing | None = None
    action: Action = Action.SERVE
    common: str = ""
    # The leading blocks that were approved for this tenant alone.
    tenant_blocks: int = 0
    is_guest: bool = False


class Prompt(NamedTuple):
    # Its whole blocks, as token ids or as one hash id each. Equal starts mean equal prefixes.
    content: bytes
    block_bytes: int
    has_tokens: bool
    # Its length and a block's, in tokens, where the trace says.
    tokens: int | None = None
    block_size: int | None = None
    # None for a raw prompt, and for hash ids that come with no `preamble_blocks`.
    preamble_blocks: int | None = None
    # Models and adapters never share blocks.
    model: str = ""
    # The same for all turns of one conversation. Empty if the block after the preamble must do.
    conversation: bytes = b""
    # A chat's opening turns and tools, as a request body.
    opening: bytes = b""
    # If the template printed the date: `content` as on one fixed day, so equal for equal text.
    undated: bytes | None = None


class Request(NamedTuple):
    sender: Sender
    prompt: Prompt
    # From any origin. Requests need not come in order of time.
    seconds: float | None = None
    # Where a trace links each turn to the one before it. A first turn has no parent.
    turn_id: str | None = None
    parent_turn_id: str | None = None
