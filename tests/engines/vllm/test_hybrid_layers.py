"""Real vLLM with a full and a sliding-window layer. scenarios/test_hybrid_audits.py audits it.

On this layout a prefix can be reused only where a prompt ended or where two prompts parted.
"""

import json

import pytest

from testbed.servers import fresh_tokens


@pytest.mark.engine("stock-hybrid")
def test_stock_vllm_shares_a_prefix_once_two_prompts_have_parted_after_it(server):
    keys, prefix = server.tenants(3), fresh_tokens(4, 0)
    assert [server.hit(key, prefix + fresh_tokens(4)) for key in keys] == [0, 0, 4]


@pytest.mark.engine("hybrid")
def test_published_blocks_hit_once_one_request_has_made_the_junction(server, tmp_path):
    keys, published = server.tenants(3), fresh_tokens(6, 0)
    (tmp_path / "p.json").write_text(json.dumps({"prompt": published + fresh_tokens(4)}))
    server.admin.configure(publish=[str(tmp_path / "p.json")])
    assert [server.hit(key, published + fresh_tokens(4)) for key in keys] == [0, 6, 6]


@pytest.mark.engine("hybrid")
def test_blocks_that_selective_shares_hit_once_one_request_has_made_the_junction(server):
    keys, common = server.tenants(4), fresh_tokens(6, 0)
    server.admin.start_afresh(policy="selective", share="prompt")
    assert [server.hit(key, common + fresh_tokens(4)) for key in keys] == [0, 0, 6, 6]
