"""`bench cost` on vLLM's own request objects, which are slow to import."""

import pytest

from prefixwall.lab.bench.engine_cost import CASES, time_requests


@pytest.mark.parametrize(
    ("case", "published_tokens", "ledger_blocks"),
    [
        ("nothing approved", 0, None),
        ("half approved", 8 * 32, None),
        ("all approved", 8 * 64, None),
        ("half approved, new tenant", 8 * 32, None),
        ("selective, new prompt", 0, 8 * 4),
    ],
)
def test_each_timed_request_is_of_the_kind_that_its_case_names(
    case, published_tokens, ledger_blocks
):
    totals = time_requests(CASES[case], tokens=64, count=5).totals

    assert totals["reused_tokens"]["published"] == published_tokens
    assert totals.get("ledger_blocks") == ledger_blocks
    assert totals["requests"] == 8
    assert not totals.keys() & {"unstamped_requests", "errors"}
