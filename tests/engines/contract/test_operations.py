"""Metrics, the trace and incident controls, with no restart."""

import json
import re
from pathlib import Path

import pytest

from prefixwall.config.editing import add_key
from prefixwall.config.keys import Role
from prefixwall.reporting.probing import STREAK
from testbed.fixtures import core
from testbed.servers import BLOCK, SLOW_TOKEN, fresh_tokens
from tests.commands import prefixwall
from tests.engines.waiting import eventually, records

isolate, selective = pytest.mark.engine("isolate"), pytest.mark.engine("selective")

DEPLOY = Path(__file__).parents[3] / "deploy"


@core
@selective
def test_a_scraper_reads_every_metric_that_the_dashboard_and_alerts_use(server):
    scraper = add_key(server.admin.config, "prometheus", Role.SCRAPER)
    server.admin.configure(theta=0.9)
    # SGLang lists a histogram only once it has a sample.
    server.hit(*server.tenants(1), fresh_tokens(1))
    eventually(lambda: "catalogue_entries{" in server.request("GET", "/metrics", scraper).text)

    text = server.request("GET", "/metrics", scraper, {"accept-encoding": "gzip"}).text

    served = set(re.findall(r"^([\w:]+)[{ ]", text, re.MULTILINE))
    files = [DEPLOY / "grafana-dashboard.json", DEPLOY / "prometheus-alerts.yaml"]
    for file in files:
        used = set(re.findall(rf"\b(?:prefixwall_|{server.engine}:)\w+", file.read_text()))
        assert used
        assert used - served == set()
    assert "tenant-" not in text
    assert server.post("/v1/completions", scraper, prompt="Hello").status_code == 403
    assert server.request("POST", "/prefixwall/purge", scraper).status_code == 403


@isolate
def test_probing_is_logged_without_content(server):
    (key,) = server.tenants(1)
    template = fresh_tokens(1, extra=0)

    guesses = [template + fresh_tokens(1) for _ in range(STREAK)]
    server.post("/v1/completions", key, prompt=guesses, max_tokens=1).raise_for_status()

    pattern = rf'\{{"event": "probing_suspected", "tenant": "{server.admin.name_of(key)}".*'
    line = eventually(lambda: re.search(pattern, server.log.read_text()))
    assert json.loads(line[0]).keys() == {"event", "tenant", "requests", "prompt_tokens"}


@isolate
def test_keys_come_and_go(server):
    config, prompt = server.admin.config, fresh_tokens(1)
    key = prefixwall("keys", "add", "newcomer", "--config", config).out.strip()
    server.admin.wait_for_config()
    assert [server.hit(key, prompt) for _ in range(2)] == [0, 1]

    assert prefixwall("keys", "revoke", "newcomer", "--config", config).code == 0
    server.admin.wait_for_config()

    assert server.post("/v1/completions", key, prompt=prompt).status_code == 401


@selective
def test_switching_to_isolate_ends_sharing_and_other_changes_keep_the_ledger(server):
    keys, prompt = server.tenants(3), fresh_tokens(1)
    server.hit(keys[0], prompt)

    server.admin.configure(max_body="1MB")
    assert server.hit(keys[1], prompt) == 1

    server.admin.configure(policy="isolate")
    assert server.hit(keys[2], prompt) == 0
    assert server.hit(keys[0], prompt) == 1


@core
@isolate
def test_rotating_one_tenant_and_purging_everyone(server):
    rotated, bystander = server.tenants(2)
    prompt = fresh_tokens(1)
    for key in (rotated, bystander):
        server.hit(key, prompt)

    assert (
        prefixwall("rotate", server.admin.name_of(rotated), "--config", server.admin.config).code
        == 0
    )
    server.admin.wait_for_config()
    assert [server.hit(key, prompt) for key in (rotated, bystander)] == [0, 1]

    assert prefixwall("purge", "--url", server.url, "--key", bystander).code == 2
    assert prefixwall("purge", "--url", server.url, "--key", server.admin.operator_key).code == 0
    assert [server.hit(key, prompt) for key in (rotated, bystander)] == [0, 0]


@isolate
def test_a_purge_lets_a_running_request_finish(server):
    (key,), idle, running = server.tenants(1), fresh_tokens(2), fresh_tokens(2)
    server.hit(key, idle)
    url, headers = f"{server.url}/v1/completions", {"authorization": f"Bearer {key}"}

    def stream(prompt):
        body = {"prompt": prompt, "max_tokens": 400, "ignore_eos": True, "stream": True}
        body["stream_options"] = {"include_usage": True}
        return server.http.stream("POST", url, json=body, headers=headers)

    with stream([SLOW_TOKEN]) as brake, stream(running) as response:
        events = filter(None, response.iter_lines())
        next(events)
        server.admin.purge()
        brake.close()
        *_, last, _done = events

    assert json.loads(last.removeprefix("data: "))["usage"]["completion_tokens"] == 400
    assert server.hit(key, idle) == 0
    # It was computed again after the purge, and still for its sender alone.
    assert [server.hit(sender, running) for sender in (key, *server.tenants(1))] == [2, 0]


@isolate
def test_a_broken_config_leaves_the_last_good_one_in_force(server):
    (key,), config = server.tenants(1), server.admin.config
    good = config.read_text()

    config.write_text(f"activator_samples = 2\n{good}")
    eventually(lambda: server.admin.metric("prefixwall_config_broken"))
    assert server.hit(key, fresh_tokens(1)) == 0
    assert "activator_samples: " in server.log.read_text()

    config.write_text(good)
    eventually(lambda: not server.admin.metric("prefixwall_config_broken"))


@isolate
def test_start_up_states_the_promise(server):
    promise = "policy isolate: tenants share the prefixes that the operator has approved"

    assert promise in server.log.read_text()


@isolate
def test_a_trace_lets_replay_say_what_each_policy_would_reuse(server, tmp_path):
    trace, prompt = tmp_path / "trace.jsonl", fresh_tokens(2)
    server.admin.configure(share="prompt", shadow_trace=str(trace))

    assert [server.hit(key, prompt) for key in server.tenants(4)] == [0] * 4

    assert len(records(trace, 4)) == 4
    assert "tenant-" not in trace.read_text()
    replayed = json.loads(prefixwall("replay", trace, "--json").out)["policies"]
    for policy, blocks in {"open": 6, "selective": 6, "isolate": 0}.items():
        assert replayed[policy]["hit_blocks"] * server.block == blocks * BLOCK
