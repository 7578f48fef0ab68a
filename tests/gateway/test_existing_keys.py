"""Keys that customers had already, over HTTP at a real server and at a gateway."""

import pytest

from prefixwall.config.editing import set_keys
from prefixwall.config.keys import Role
from testbed.configs import add_key
from testbed.gateways import HTTP, gateway, write_config
from testbed.issuers import AUDIENCE, KEY_SHAPES, Signer, write_keys
from tests.commands import prefixwall

ISSUER = "https://login.invalid"


def issuers(folder):
    write_keys(folder / "jwks.json", Signer().jwk())
    table = {"issuer": ISSUER, "audience": AUDIENCE, "tenant_claim": "org"}
    return {"login": table | {"jwks_file": str(folder / "jwks.json")}}


def add_all(config):
    rows = "name,key\n" + "".join(f"veteran,{key}\n" for key in KEY_SHAPES)
    result = prefixwall("keys", "add", "--from-stdin", "--config", config, stdin=rows.encode())
    assert result.code == 0, result.err


def statuses(url, keys):
    sent = [{"authorization": f"Bearer {key}"} for key in keys] + [{"x-api-key": k} for k in keys]
    return {HTTP.get(f"{url}/v1/models", headers=headers).status_code for headers in sent}


def assert_only_they_are_admitted(url):
    assert statuses(url, KEY_SHAPES) == {200}
    assert statuses(url, [f"{key}x" for key in KEY_SHAPES]) == {401}


@pytest.mark.engine("isolate")
@pytest.mark.parametrize("has_issuers", [False, True])
@pytest.mark.parametrize("database", [None, "sqlite:///gateway.db"])
def test_at_a_gateway(server, tmp_path, has_issuers, database):
    key = add_key(server.admin.config, "veterans-edge", Role.GATEWAY)
    server.admin.wait_for_config()
    config, _ = write_config(tmp_path, {}, key=key)
    set_keys(config, database=database, issuers=issuers(tmp_path) if has_issuers else None)
    add_all(config)

    with gateway(server.url, "vllm", config, {}) as edge:
        assert_only_they_are_admitted(edge.url)


@pytest.mark.engine("isolate")
def test_at_a_server(server, tmp_path):
    add_all(server.admin.config)
    try:
        for tables in (None, issuers(tmp_path)):
            set_keys(server.admin.config, issuers=tables)
            server.admin.wait_for_config()
            assert_only_they_are_admitted(server.url)
    finally:
        set_keys(server.admin.config, issuers=None)
        server.admin.wait_for_config()
