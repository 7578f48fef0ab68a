"""Files that format version 1 wrote still open whole. Their keys and secret guard nothing."""

import json
import re
import shutil
from pathlib import Path

import pytest

from prefixwall.core.rule import Stamp, one_off
from prefixwall.engines.engine_half import EngineHalf
from prefixwall.engines.hooked import engine_settings
from prefixwall.http.stored_responses import guard_stored_responses
from prefixwall.replay.traces.model import name_to_id
from testbed.configs import add_key, load_deployment
from tests.commands import prefixwall

FILES = Path(__file__).with_name("version-1")
EXPECTED = json.loads((FILES / "expected.json").read_text())


@pytest.fixture
def config(tmp_path):
    """A copy, with the one edit that its refusal asks for."""
    config = shutil.copytree(FILES, tmp_path / "files") / "config.toml"
    [refusal] = prefixwall("check", "--config", config).err.splitlines()
    number, policy = re.search(r'line (\d+): policy .* Write ("\w+")', refusal).groups()
    lines = config.read_text().splitlines(keepends=True)
    lines[int(number) - 1] = f"policy = {policy}\n"
    config.write_text("".join(lines))
    return config


def test_after_that_edit_every_key_works(config):
    keys = load_deployment(config).directory.api_keys

    assert [keys.holder_of(key).name for key in EXPECTED["keys"].values()] == [*EXPECTED["keys"]]


@pytest.mark.parametrize("edited", [False, True])
@pytest.mark.parametrize("name", EXPECTED["namespaces"])
def test_each_tenant_keeps_its_key_its_cache_and_its_stored_responses(config, name, edited):
    if edited:
        add_key(config, "newcomer")
    directory, keys = load_deployment(config).directory, EXPECTED["keys"]

    tenant = directory.api_keys.holder_of(keys.get(name, keys["edge"]))
    if name not in keys:
        tenant = directory.behind_gateway(tenant, name)

    assert directory.requester(tenant).namespace.hex() == EXPECTED["namespaces"][name]
    guard_stored_responses(tenant, f"GET /v1/responses/{EXPECTED['stored_responses'][name]}", {})


def test_the_usage_log_is_continued_with_the_same_fields(config):
    log = config.with_name("usage.jsonl")
    old = log.read_text().splitlines()
    half = EngineHalf(engine_settings(load_deployment(config)), 16, 100)

    stamp = Stamp(one_off(), tenant="acme", request_id="id")
    half.first_output(half.admit(stamp, [name_to_id("block")], 17), 0)
    half.accounts.lines.close()

    *kept, new = log.read_text().splitlines()
    assert kept == old
    assert json.loads(new).keys() >= json.loads(old[0]).keys()


def test_the_shadow_trace_replays_with_its_publication():
    policies = json.loads(prefixwall("replay", FILES / "trace.jsonl", "--json").out)["policies"]

    hits = {name: policies[name]["hit_blocks"] for name in ("isolate", "open")}
    assert hits == {"isolate": 2, "open": 6}
