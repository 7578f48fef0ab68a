"""`prefixwall forget` removes one tenant's blocks and stored responses, and nobody else's."""

import json

import pytest

from testbed.servers import fresh_text, fresh_tokens
from tests.commands import prefixwall

pytestmark = pytest.mark.engine("isolate")


def forget(server, name, *flags):
    result = prefixwall("forget", name, "--json", "--config", server.admin.config, *flags)
    assert result.code == 0, result.err
    [replica] = json.loads(result.out)["replicas"]
    return replica


def test_one_tenants_blocks_and_responses_go(server):
    (leaving, staying), prompt = server.tenants(2), fresh_tokens(3)
    name, ids = server.admin.name_of(leaving), {}
    # In a pool full of earlier tests' small tenants, this one would be the first to lose blocks.
    server.admin.purge()
    for key, user in ((leaving, "ann"), (leaving, "bob"), (staying, "ann")):
        body = {"input": fresh_text(5), "max_output_tokens": 2, "user": user, "store": True}
        ids[key] = server.post("/v1/responses", key, **body).raise_for_status().json()["id"]
    assert [server.hit(key, prompt) for key in (leaving, leaving, staying)] == [0, 3, 0]
    # It must also find what lies under an earlier namespace.
    assert prefixwall("rotate", name, "--config", server.admin.config).code == 0

    first = forget(server, name)

    assert first["blocks"] >= 3
    assert (first["stored_responses"], first["blocks_left"], first["has_seen"]) == (2, 0, True)
    assert server.post("/v1/completions", leaving, prompt="Hello").status_code == 401
    assert server.hit(staying, prompt) == 3
    assert server.request("GET", f"/v1/responses/{ids[staying]}", staying).status_code == 200
    again = forget(server, name, "--url", server.url, "--key", server.admin.operator_key)
    assert (again["blocks"], again["stored_responses"]) == (0, 0)


def test_the_engine_itself_has_lost_them(server):
    """The name is listed again with its old id, and so has its old namespace."""
    [key], prompt = server.tenants(1), fresh_tokens(3)
    body = {"input": fresh_text(5), "max_output_tokens": 2, "store": True}
    path = f"/v1/responses/{server.post('/v1/responses', key, **body).json()['id']}"
    server.hit(key, prompt)
    name, config = server.admin.name_of(key), server.admin.config.read_text()

    def after(command):
        assert prefixwall(command, name, "--config", server.admin.config).code == 0
        server.admin.config.write_text(config)
        server.admin.wait_for_config()
        return server.hit(key, prompt), server.request("GET", path, key).status_code

    assert [after("rotate"), after("forget")] == [(3, 200), (0, 404)]


def test_a_server_with_no_database_is_reached_by_its_url(server):
    [key] = server.tenants(1)
    server.admin.configure(database=None)
    body = {"input": fresh_text(100), "max_output_tokens": 2, "store": True, "background": True}
    server.post("/v1/responses", key, **body).raise_for_status()

    flags = "--url", server.url, "--key", server.admin.operator_key
    replica = forget(server, server.admin.name_of(key), *flags)

    assert (replica["stored_responses"], replica["blocks"] >= 3) == (1, True)
    assert server.post("/v1/completions", key, prompt="Hello").status_code == 401
