"""Times the engine half beside vLLM's own hashing, on vLLM's own request objects."""

import os
import random
import statistics
import time
import uuid
from types import SimpleNamespace
from typing import NamedTuple

from prefixwall.core.rule import PolicyName, Sharing, decide, one_off
from prefixwall.core.settings import EngineSettings, SelectiveSettings
from prefixwall.engines.engine_half import EngineHalf
from prefixwall.engines.vllm.engine_hooks import admit, report_first_output
from prefixwall.reporting.accounts import Stats

BLOCK_SIZE = 16

_TENANTS = 3


class Case(NamedTuple):
    # The share of each prompt that is approved and cached. The rest is new.
    approved: float
    has_new_tenants: bool = False
    policy: PolicyName = PolicyName.ISOLATE


CASES = {
    "nothing approved": Case(0),
    "half approved": Case(0.5),
    "all approved": Case(1),
    "half approved, new tenant": Case(0.5, has_new_tenants=True),
    "selective, new prompt": Case(0, policy=PolicyName.SELECTIVE),
}


class Timing(NamedTuple):
    # Median seconds for a request: vLLM's hashing, and what PrefixWall adds to it.
    stock: float
    added: float
    # The engine's metrics afterwards, which show that the requests were of the intended kind.
    totals: Stats


def time_requests(case: Case, tokens: int, count: int) -> Timing:
    from vllm import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.request import Request

    init_none_hash(sha256)
    hasher, params = get_request_block_hasher(BLOCK_SIZE, sha256), SamplingParams(max_tokens=1)
    common, kept = (
        random.Random(0).choices(range(100, 40_000), k=tokens),
        int(tokens * case.approved),
    )
    # The ledger never fills, so each new prompt takes the costliest path of `selective`.
    roomy = SelectiveSettings(tenant_bytes=2**40)
    settings = EngineSettings(os.urandom(32), os.urandom(32), case.policy, roomy)
    half = EngineHalf(settings, BLOCK_SIZE, 1)
    tenants = [one_off()._replace(sharing=Sharing.FULL) for _ in range(_TENANTS + count)]
    stock_times, added_times = [], []
    for number in range(_TENANTS + count):
        prompt = common[:kept] + [100 + number] * (kept < tokens) + common[kept + 1 :]
        request = Request(f"chatcmpl-{uuid.uuid4().hex}", prompt, params, None)
        start = time.perf_counter()
        request.block_hashes = hasher(request)
        stock_times.append(time.perf_counter() - start)

        request._block_hasher = hasher
        tenant = number if case.has_new_tenants else number % _TENANTS
        stamp = decide(tenants[tenant], case.policy, kept, may_be_denied=False)
        stamp.tenant, stamp.request_id = f"tenant-{tenant}", request.request_id
        stamp.entry = "0123456789ab" * bool(kept)
        signed = half.stamper.sign(stamp, request.request_id)
        incoming = SimpleNamespace(cache_salt=signed, request_id=request.request_id)
        stats = SimpleNamespace(num_cached_tokens=kept)
        start = time.perf_counter()
        admit(half, incoming, lambda _: (request, 0))  # noqa: B023
        report_first_output(request, stats)
        added_times.append(time.perf_counter() - start)
    stock, added = (statistics.median(times[_TENANTS:]) for times in (stock_times, added_times))
    return Timing(stock, added, half.stats())
