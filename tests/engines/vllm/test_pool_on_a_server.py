"""The pool through a whole server with `init`'s config. test_pool.py has the finer points."""

import pytest

from testbed.fixtures import on
from testbed.gateways import wait_for
from testbed.servers import fresh_tokens


@pytest.mark.parametrize("kept", [on("stock", 0), on("isolate", 6), on("open", 0)])
def test_forty_long_requests_beside_a_quiet_tenants_conversation(server, kept):
    (quiet, loud), conversation = server.tenants(2), fresh_tokens(6)
    if kept:
        # Beside earlier tests' smaller tenants, the quiet one would hold most.
        server.admin.purge()
    server.hit(quiet, conversation)
    for number in range(40):
        # Neither a new user nor a new salt makes it a new holder.
        server.hit(loud, fresh_tokens(20), user=f"user-{number}", cache_salt=f"salt-{number}")
    assert server.hit(quiet, conversation) == kept


@pytest.mark.engine("isolate")
@pytest.mark.parametrize(("sharing", "kept"), [("read", 12), ("full", 0)])
def test_many_accounts_count_as_one_only_if_they_are_guests(server, sharing, kept):
    (quiet, *many), conversation = server.tenants(31), fresh_tokens(12)
    server.admin.set_tenants(many, sharing=sharing)
    server.admin.purge()
    server.hit(quiet, conversation)
    for key in many * 2:
        server.hit(key, fresh_tokens(6), cache_salt="this takes a request out of all sharing")
    assert server.hit(quiet, conversation) // 12 * 12 == kept


@pytest.mark.engine("isolate")
def test_a_ttl_that_is_set_later_empties_an_idle_server(server):
    [key], prompt = server.tenants(1), fresh_tokens(5)
    server.admin.purge()
    expired = server.admin.metric("prefixwall_expired_blocks_total")
    assert [server.hit(key, prompt) for _ in range(2)] == [0, 5]

    server.admin.configure(cache_ttl="1s")

    wait_for(lambda: server.admin.metric("prefixwall_expired_blocks_total") == expired + 5)
    assert server.hit(key, prompt) == 0
    assert server.admin.metric("prefixwall_pool_failed") == 0
