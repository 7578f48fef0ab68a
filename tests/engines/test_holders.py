"""No cache of the engine's is shared by content. scenarios/test_holders.py has other releases."""

import pytest

from testbed.holders import PLANTED, probed_server, search
from testbed.servers import VLLM

pytestmark = pytest.mark.engine("own")


def test_the_search_of_vllm_finds_the_planted_caches_and_no_other(tmp_path):
    with probed_server(tmp_path, VLLM, protected=True) as server:
        assert search(server).unexplained() == PLANTED
