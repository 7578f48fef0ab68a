"""Ties together the requests into which SGLang splits one call, for the usage log.

Each prompt of a batch is a request with an unrelated id. For n > 1, each prompt is first sent for
no output, and then once for each choice. The reply has the id of the first request for an output.
"""

from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from prefixwall.engines.engine_half import Admission, EngineHalf
from prefixwall.engines.sglang.identities import Identities


@dataclass
class Prefill:
    """A prompt that is computed ahead of its choices. The first of those bills it."""

    # Held so that no other array can take its `id`.
    tokens: Any
    identities: Identities
    admission: Admission
    unbilled_hit: int | None = None

    def note_hit(self, tokens: int) -> None:
        self.unbilled_hit = tokens


class Call:
    """`body` is what SGLang's `generate_request` was given."""

    def __init__(self, body: Any = None) -> None:
        self._body = body
        self._reply_id, self._lines = "", 0
        # By the `id` of the tokens, since each choice is sent with the very same array.
        self.prefills: dict[int, Prefill] = {}

    @property
    def has_choices(self) -> bool:
        return bool(getattr(self._body, "parallel_sample_num", 1) > 1)

    def with_line_id(self, admission: Admission, rid: str) -> Admission:
        """Makes the id of its usage line start with the reply's."""
        self._lines += 1
        if self._lines == 1:
            self._reply_id = rid
            if admission.stamp.request_id.startswith(rid):
                return admission
        stamp = replace(admission.stamp, request_id=f"{self._reply_id}-{self._lines - 1}")
        return replace(admission, stamp=stamp)

    def bill(self, half: EngineHalf, prefill: Prefill, choice_rid: str) -> None:
        hit, prefill.unbilled_hit = prefill.unbilled_hit, None
        if hit is not None:
            admission = self.with_line_id(prefill.admission, choice_rid)
            half.first_output(admission, hit, is_timely=False)


current_call: ContextVar[Call | None] = ContextVar("prefixwall_call", default=None)
