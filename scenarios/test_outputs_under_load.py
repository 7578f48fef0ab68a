"""The plugin never changes what the model says, even when the cache is full."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.greedy import OPENING, PROMPTS, complete, outputs_by_prompt
from tests.engines.publishing import publish


@pytest.fixture(scope="session")
def stock_outputs(servers):
    return outputs_by_prompt(servers.get("stock-model"))


@pytest.mark.engine("model")
def test_output_equals_stock_under_concurrent_load_aborts_and_preemption(stock_outputs, server):
    newcomer, *keys = server.tenants(21)
    publish(server, prompt=OPENING)
    assert server.hit(newcomer, PROMPTS[0]) == 1
    server.admin.set_tenants(keys[4:], sharing="none")
    preemptions = server.admin.metric("vllm:num_preemptions_total")

    def abandon(key):
        body = {"prompt": PROMPTS[0], "max_tokens": 500, "ignore_eos": True, "stream": True}
        headers = {"authorization": f"Bearer {key}"}
        url = f"{server.url}/v1/completions"
        with server.http.stream("POST", url, json=body, headers=headers) as stream:
            next(stream.iter_lines())

    with ThreadPoolExecutor(2 * len(keys)) as pool:
        outputs = [pool.submit(complete, server, key, PROMPTS) for key in keys[:14]]
        for abandoned in [pool.submit(abandon, key) for key in keys]:
            abandoned.result()

    for output in outputs:
        assert output.result() == [stock_outputs[prompt] for prompt in PROMPTS]
    assert server.admin.metric("vllm:num_preemptions_total") > preemptions
    assert server.admin.metric("prefixwall_errors_total") == 0
