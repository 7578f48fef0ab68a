"""The plugin changes which blocks are reused, and never what the model says."""

import pytest

from testbed.greedy import PROMPTS, complete, outputs_by_prompt
from tests.engines.publishing import publish


@pytest.fixture(scope="session")
def stock_outputs(servers):
    return outputs_by_prompt(servers.get("stock-model"))


@pytest.mark.engine("stock-model")
def test_the_reference_outputs_differ_from_each_other(stock_outputs):
    assert len({tuple(output) for output in stock_outputs.values()}) == len(PROMPTS)


@pytest.mark.engine("model")
def test_greedy_output_equals_stock_from_cold_own_shared_and_published_blocks(
    stock_outputs, server
):
    first, second, third = server.tenants(3)

    def check(key):
        assert complete(server, key, PROMPTS[:2]) == [stock_outputs[p] for p in PROMPTS[:2]]

    server.admin.start_afresh(policy="selective", share="prompt")
    for key in (first, first, second):
        check(key)
    server.admin.configure(policy="isolate")
    publish(server, prompt=PROMPTS[0])
    check(third)

    for source in ("own", "shared", "published"):
        assert server.admin.metric("prefixwall_reused_tokens_total", source=source) > 0, source
