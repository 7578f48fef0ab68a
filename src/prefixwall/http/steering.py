"""Body fields by which a client could steer an engine's cache, rank or queue.

A router adds some of them itself, when prefill and decode run on separate servers.
"""

import re
from collections.abc import Collection
from enum import Enum, auto
from typing import get_args

from prefixwall.config.schema import SteeringField
from prefixwall.http.bodies import Body

STEERING_FIELDS = frozenset(get_args(SteeringField))
# These name blocks in another server's memory, and the host to fetch them from.
TRANSFER_FIELDS = frozenset({"kv_transfer_params", "ec_transfer_params"})
# Some connectors read their peer's address from a request id that has this in it.
PEER_IN_ID = re.compile(r"___(?:prefill|decode)_addr_")


class Leg(Enum):
    WHOLE = auto()
    PREFILL = auto()
    DECODE = auto()


def leg_of(body: Body) -> Leg:
    if isinstance(params := body.get("kv_transfer_params"), dict):
        if params.get("do_remote_decode"):
            return Leg.PREFILL
        if params.get("do_remote_prefill"):
            return Leg.DECODE
    return Leg.WHOLE


def drop_fields(body: Body, allowed: Collection[str], routers: Collection[str] = ()) -> None:
    """`routers` are fields that only a router can have set, which it does at the top level."""
    for field in (body.keys() & STEERING_FIELDS).difference(allowed, routers):
        del body[field]
    # vLLM also reads some of them from here.
    if isinstance(extras := body.get("vllm_xargs"), dict):
        forbidden = STEERING_FIELDS.difference(allowed)
        body["vllm_xargs"] = {key: value for key, value in extras.items() if key not in forbidden}
