"""Tenants in the database."""

import pytest

from testbed.gateways import wait_for
from testbed.servers import fresh_tokens
from tests.commands import prefixwall

pytestmark = pytest.mark.engine("selective")


def test_sign_up_sharing_purge_and_revocation(server):
    def call(method, path="", **body):
        route, key = f"/prefixwall/tenants{path}", server.admin.operator_key
        return server.request(method, route, key, json=body or None).raise_for_status().json()

    owners = [call("POST", name=f"owner-{name}", sharing="full")["key"] for name in "ab"]
    readers = [call("POST", name=name)["key"] for name in "xy"]
    prompt = fresh_tokens(2)
    assert [server.hit(key, prompt) for key in (*owners, readers[0])] == [0, 2, 2]
    assert server.post("/prefixwall/tenants", owners[0], name="d").status_code == 403

    call("PATCH", "/owner-a", sharing="read")
    wait_for(lambda: server.hit(readers[1], prompt) == 0)

    assert server.hit(readers[1], prompt) == 2
    purged = prefixwall("purge", "--config", server.admin.config)
    assert (purged.out, server.hit(readers[1], prompt)) == ("Purged every running server (1).\n", 0)
    server.admin.purge()
    assert server.hit(readers[1], prompt) == 0

    assert prefixwall("keys", "revoke", "owner-b", "--config", server.admin.config).code == 0
    assert server.post("/v1/completions", owners[1], prompt="Hello").status_code == 401
