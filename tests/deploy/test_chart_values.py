"""From values to the config that the pods read, and the values that are refused."""

import json
import re
import subprocess
import tomllib
from pathlib import PurePosixPath

import pytest
import yaml

from prefixwall.config.keys import digest, new_key
from prefixwall.config.reading import parse_config
from prefixwall.config.reloading import READ_AT_START_UP
from testbed.charts import CHART, COMPONENTS, ChartError, Release, helm, program
from testbed.environments import ROOT

KEY = new_key()
# Not in alphabetical order, which is the order that Helm would give an object's keys.
PROMPT = '{"tools": [{"z": 1, "a": 2}],\r\n "messages": [{"content": "{{ .Values }} <é😀> "}]} \n\n'
GUIDE = ROOT / "docs" / "fleet.md"


def config_of(release, component):
    return parse_config(release.files()[f"{component}.toml"], component)


def volume_under(release, component, path):
    """The mount that holds this path, and its volume or claim."""
    (mount,) = (
        mount
        for mount in release.container(component)["volumeMounts"]
        if PurePosixPath(path).is_relative_to(mount["mountPath"])
    )
    claims = release.workload(component).get("volumeClaimTemplates", ())
    volumes = {each["name"]: each for each in release.pod(component)["volumes"]}
    volumes |= {each["metadata"]["name"]: {"claim": each} for each in claims}
    return mount, volumes[mount["name"]]


def variables(release, component):
    return {each["name"]: each for each in release.container(component)["env"]}


def test_the_defaults_are_the_recommended_config():
    release = Release({})
    for component in ("gateway", "replica"):
        config = config_of(release, component)
        assert (config.policy, config.share) == ("isolate", "preamble")
        assert config.defaults.sharing == "read"
        assert config.gateways["edge"].keys == (digest("gateway"),)
    upstream = config_of(release, "gateway").upstream
    assert upstream.routing == "conversation"
    assert upstream.key_env in variables(release, "gateway")


def test_settings_reach_the_config_with_their_types():
    settings = {
        "suggest_after": 5,
        "ledger_memory": 4 * 2**30,
        "theta": 0.5,
        "allow_fields": ["priority", "kv_hints"],
        "tenant_routes": ['POST /v1/"odd"\\<é>'],
        "tenants": {"ann@example.com": {"keys": [digest("ann")], "gateways": []}, "bare": {}},
    }
    release = Release({"config": settings | {"gateways": {"litellm": {"keys": [digest("l")]}}}})

    written = tomllib.loads(release.files()["replica.toml"])
    assert json.dumps({name: written[name] for name in settings}, sort_keys=True) == json.dumps(
        settings, sort_keys=True
    )
    assert config_of(release, "gateway").gateways.keys() == {"edge", "litellm"}


def test_the_router_hashes_the_header_that_the_gateway_sets():
    release = Release({"config": {"upstream": {"routing_header": "x-k", "timeout_seconds": 900}}})
    assert config_of(release, "gateway").upstream.routing_key_header == "x-k"
    assert "balance hdr(x-k)" in release.files("router")["haproxy.cfg"]
    assert "timeout server 910s" in release.files("router")["haproxy.cfg"]


def test_a_published_file_is_mounted_where_the_config_says_byte_for_byte():
    release = Release({"publish": {"support": PROMPT}})
    (file,) = config_of(release, "replica").publish
    mount, volume = volume_under(release, "replica", file)

    mounted = release.named("ConfigMap", volume["configMap"]["name"])["data"]
    assert mounted[str(file.relative_to(mount["mountPath"]))] == PROMPT


def test_what_a_replica_writes_beside_its_config_outlasts_the_pod():
    release = Release({})
    config = PurePosixPath(variables(release, "replica")["PREFIXWALL_CONFIG"]["value"])
    mount, volume = volume_under(release, "replica", config.with_name("usage.jsonl"))

    assert str(config_of(release, "replica").usage_log) == "usage.jsonl"
    assert "claim" in volume
    assert not mount.get("readOnly")


def test_the_usage_log_can_be_turned_off():
    assert config_of(Release({"config": {"usage_log": ""}}), "replica").usage_log is None


def restarted_by(values):
    before, after = Release({}), Release(values)
    return [
        c for c in COMPONENTS if before.workload(c)["template"] != after.workload(c)["template"]
    ]


def test_an_edit_reaches_running_pods_without_a_restart():
    edit = {"config": {"policy": "selective"}, "keyDigests": {"operator": [digest("new")]}}
    assert restarted_by(edit | {"publish": {"support": PROMPT}}) == []
    for component in ("gateway", "replica"):
        mount, _ = volume_under(Release({}), component, "/etc/prefixwall")
        assert "subPath" not in mount


def test_a_setting_that_is_read_at_start_up_restarts_the_replicas():
    # The chart refuses the first. Add any new one to the checksum in replicas.yaml.
    assert READ_AT_START_UP == ("secret_file", "trusted_connectors")
    assert restarted_by({"config": {"trusted_connectors": ["Mine"]}}) == ["replica"]


def test_nothing_promises_that_a_configmap_applies_within_a_second():
    for file in (GUIDE, CHART / "templates" / "NOTES.txt"):
        assert "a minute or two" in file.read_text()
        assert "within a second" not in file.read_text()


def test_the_secret_and_the_database_come_from_the_operators_secret():
    release = Release({"existingSecret": "mine"})
    assert "Secret" not in {each["kind"] for each in release.objects}
    for component in ("gateway", "replica"):
        for name in ("secret", "database"):
            source = variables(release, component)[f"PREFIXWALL_{name.upper()}"]["valueFrom"]
            assert source == {"secretKeyRef": {"name": "mine", "key": name}}
    assert "secretKeyRef" not in str(release.pod("router"))


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"model": ""}, "/model"),
        ({"images": {"replica": "prefixwall"}}, "/images/replica"),
        ({"images": {"gateway": "registry.example:5000/prefixwall"}}, "/images/gateway"),
        ({"images": {"router": "haproxy:latest"}}, "/images/router"),
        ({"keyDigests": {"gateway": []}}, "/keyDigests/gateway"),
        ({"keyDigests": {"operator": ["not a digest"]}}, "/keyDigests/operator"),
        ({"replica": {"count": 3}}, "'replica' not allowed"),
        ({"replicas": {"count": 0}}, "/replicas/count"),
        ({"replicas": {"args": ["--port=9000"]}}, "/replicas/args"),
        ({"replicas": {"args": ["--hf-token", "abc"]}}, "/replicas/args"),
        ({"replicas": {"env": [{"name": "HF_TOKEN", "value": "abc"}]}}, "/replicas/env"),
        ({"gateway": {"env": [{"name": "PREFIXWALL_DATABASE", "value": "x"}]}}, "/gateway/env"),
        ({"config": {"policy": "quorum"}}, r"/config/policy.*isolate\|selective\|open"),
        ({"config": {"database": "sqlite:///prefixwall.db"}}, "/config/database"),
        ({"config": {"publish": ["prompts/support.json"]}}, "/config/publish"),
        ({"config": {"usage_log": "/etc/prefixwall/usage.jsonl"}}, "/config/usage_log"),
        ({"config": {"usage_log": "prefixwall.toml"}}, "/config/usage_log"),
        ({"config": {"gateways": {"edge": {"header": "x-other"}}}}, "edge"),
        ({"config": {"upstream": {"routing_header": "x)\n"}}}, "routing_header"),
        ({"config": {"upstream": {"routing": "prefix"}}}, "router.balanceFactor"),
        ({"router": {"balanceFactor": 100}}, "/router/balanceFactor"),
        ({"config": {"upstream": {"key": KEY}}}, "hold a key"),
        ({"config": {"databse": "postgresql://ann:hunter2@db/llm"}}, "hold a database URL"),
        ({"config": {"issuers": {"login": {"issuer": "https://a.example"}}}}, "gatewayEgress"),
        ({"publish": {"a": "prompts/support.json"}}, "publish.a is not a request body"),
        ({"publish": {"a": {"prompt": "Hello"}}}, "/publish/a"),
        ({"publish": {"a": json.dumps({"prompt": "x" * 2**20})}}, "fits in a ConfigMap"),
        ({"monitoring": {"enabled": True}}, "keyDigests.scraper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_that_cannot_work_are_refused(values, reason):
    with pytest.raises(ChartError, match=reason) as refusal:
        Release(values)
    assert KEY not in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def with_tier(tier, issuer=None, **config):
    table = {"issuer": "https://a.example", "audience": "llm", "tenant_claim": "org"}
    table |= {"jwks_file": "/keys/a.json", "tier_claim": "plan", "tiers": {"paid": tier}}
    return {"config": config | {"issuers": {"login": table | (issuer or {})}}}


@pytest.mark.parametrize(
    ("values", "rule"),
    [
        (with_tier({"sharing": "full"}, policy="selective"), "tiers.paid.sharing"),
        (with_tier({"sharing": "Read"}, defaults={"sharing": "none"}), "tiers.paid.sharing"),
        (with_tier({}, {"scope": "tenant"}, defaults={"scope": "user"}), "login.scope"),
        (with_tier({"share": "prompt"}), "tiers.paid.share"),
        (with_tier({"scope": "pooled"}), "tiers.paid.scope"),
    ],
)
def test_a_tier_that_the_replicas_would_overrule_is_refused(values, rule):
    with pytest.raises(ChartError, match=f"{rule} would have no effect"):
        Release(values)


@pytest.mark.parametrize(
    "values",
    [
        with_tier({"sharing": "full"}, policy="selective", defaults={"sharing": "full"}),
        # Under the default policy, "full" and "read" get the same hits.
        with_tier({"sharing": "full"}),
        with_tier({"sharing": "full"}, policy=None),
        with_tier({"sharing": "full"}, policy="Isolate"),
        with_tier({"sharing": "none", "scope": "request", "share": "preamble"}),
        with_tier({"share": "prompt"}, defaults={"share": "prompt"}),
        with_tier({"scope": "pooled"}, {"scope": "tenant"}, defaults={"scope": "pooled"}),
    ],
)
def test_any_other_tier_reaches_the_gateway(values):
    assert config_of(Release(values), "gateway").issuers["login"].tiers.keys() == {"paid"}


def test_a_release_name_that_is_no_host_name_is_refused():
    with pytest.raises(ChartError, match="host names"):
        helm("template", "llm.v2", values={})


def test_the_guides_values_are_enough(tmp_path):
    example = re.search(r"```yaml\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    example = re.sub(r"sha256:\.\.\.", lambda match: digest(str(match.start())), example)
    (values := tmp_path / "values.yaml").write_text(example)
    command = [program("helm"), "template", "llm", CHART, "--values", values]
    rendered = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout

    files = next(o["data"] for o in yaml.safe_load_all(rendered) if o["kind"] == "ConfigMap")
    assert parse_config(files["gateway.toml"], "gateway").operators["admin"].keys
