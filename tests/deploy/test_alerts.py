"""The chart's scrape setup, and its alert rules as the real `promtool` evaluates them."""

import json
import re
import subprocess

import pytest
import yaml

from prefixwall.config.keys import digest
from testbed.charts import CHART, COMPONENTS, Release, program
from testbed.environments import ROOT

ALERTS = ROOT / "deploy" / "prometheus-alerts.yaml"
JOB = "prefixwall/inference/llm"


@pytest.fixture
def release():
    return Release({"keyDigests": {"scraper": [digest("s")]}, "monitoring": {"enabled": True}})


def test_the_chart_has_the_same_rules_as_the_plain_file(release):
    copy = CHART / ALERTS.name
    assert copy.read_text() == ALERTS.read_text(), f"Run: cp {ALERTS} {copy}"
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    assert group in release.spec("PrometheusRule", "monitoring")["groups"]


def test_each_pod_is_scraped_once_and_with_a_key_if_it_needs_one(release):
    monitor = release.spec("PodMonitor", "monitoring")
    assert release.selected(monitor["selector"]["matchLabels"]) == set(COMPONENTS)

    scraped = []
    for endpoint in monitor["podMetricsEndpoints"]:
        containers, readiness, job = endpoint["relabelings"]
        assert (readiness["action"], readiness["targetLabel"]) == ("replace", "ready")
        assert job["replacement"] == JOB
        key = endpoint.get("authorization", {}).get("credentials", {}).get("key")
        for container in map(release.container, COMPONENTS):
            ports = {port["name"]: port["containerPort"] for port in container["ports"]}
            if endpoint["port"] in ports and re.fullmatch(containers["regex"], container["name"]):
                scraped.append((container["name"], ports[endpoint["port"]], key))
    assert sorted(scraped) == [
        ("gateway", 8080, "scraper-key"),
        ("replica", 8000, "scraper-key"),
        ("router", 8405, None),
    ]


# The second replica's `up`, a sample a minute. One that is not ready has a series of its own.
@pytest.mark.parametrize(
    ("samples", "minute", "alert"),
    [
        pytest.param("1x60", 60, None, id="healthy"),
        pytest.param("1 0 0 1x57", 7, None, id="a blip"),
        pytest.param("1 0x59", 7, "PrefixWallScrapeFailed", id="a refused key"),
        pytest.param("_x30 1x30", 29, None, id="loading"),
        pytest.param("_x60", 41, "PrefixWallPodMissing", id="never ready"),
    ],
)
def test_a_replica_that_cannot_be_scraped_raises_an_alert(
    release, tmp_path, samples, minute, alert
):
    def up(container, pod, values, ready=""):
        labels = f'job="{JOB}", container="{container}", pod="{pod}", ready="{ready}"'
        return {"series": f"up{{{labels}}}", "values": values}

    series = [up(each, f"llm-{each}-0", "1x60") for each in COMPONENTS]
    if samples.startswith("_"):
        series.append(up("replica", "llm-replica-1", "0x60", ready="false"))
    firing = f'{{alertname="{alert}", pod="llm-replica-1"}}'
    check = {
        "expr": 'count by (alertname, pod) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": firing, "value": 1}] if alert else [],
    }
    case = {
        "interval": "1m",
        "input_series": [*series, up("replica", "llm-replica-1", samples)],
        "promql_expr_test": [check],
    }
    require_promtool_agrees(release, tmp_path, case)


@pytest.mark.parametrize(("samples", "fires"), [("0 0 1", True), ("1 1 0", False), ("_x3", False)])
def test_stopped_lending_raises_an_alert_while_it_lasts(release, tmp_path, samples, fires):
    check = {
        "expr": 'count(ALERTS{alertname="PrefixWallLendingStopped", alertstate="firing"})',
        "eval_time": "2m",
        "exp_samples": [{"labels": "{}", "value": 1}] if fires else [],
    }
    series = {"series": 'prefixwall_lending_stopped{engine="0"}', "values": samples}
    case = {"interval": "1m", "input_series": [series], "promql_expr_test": [check]}
    require_promtool_agrees(release, tmp_path, case)


@pytest.mark.parametrize(("samples", "fires"), [("0x18 1x2", True), ("0 1x19", False)])
def test_user_churn_raises_an_alert_for_a_while(release, tmp_path, samples, fires):
    check = {
        "expr": 'count(ALERTS{alertname="PrefixWallUserChurn", alertstate="firing"})',
        "eval_time": "20m",
        "exp_samples": [{"labels": "{}", "value": 1}] if fires else [],
    }
    series = from_replicas("prefixwall_user_churn_alerts_total", samples)
    case = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    require_promtool_agrees(release, tmp_path, case)


@pytest.mark.parametrize(
    ("samples", "fires"),
    [
        pytest.param("0 2x9", True, id="stopped"),
        pytest.param("0x10", False, id="matching"),
        pytest.param("0x7 1x2", False, id="only just"),
        pytest.param("1x7 0x2", False, id="matching again"),
    ],
)
def test_entries_that_stop_matching_raise_one_alert_for_all_replicas(
    release, tmp_path, samples, fires
):
    firing = 'ALERTS{alertname="PrefixWallEntriesStopped", alertstate="firing"}'
    check = {
        "expr": f"count by (job) ({firing})",
        "eval_time": "9m",
        "exp_samples": [{"labels": f'{{job="{JOB}"}}', "value": 1}] if fires else [],
    }
    case = {
        "interval": "1m",
        "input_series": from_replicas("prefixwall_stopped_entries", samples, samples),
        "promql_expr_test": [check],
    }
    require_promtool_agrees(release, tmp_path, case)


def test_the_dashboard_does_not_multiply_the_saving_by_the_replicas(release, tmp_path):
    panels = json.loads((ALERTS.parent / "grafana-dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    total, share = (query for query in queries if "prefixwall_saved_tokens_total" in query)

    checks = [
        {
            "expr": query.replace("$__rate_interval", "4m"),
            "eval_time": "10m",
            "exp_samples": [{"labels": f'{{job="{JOB}"}}', "value": value}],
        }
        for query, value in ((total, 1600), (share, 0.25))
    ]
    series = from_replicas("prefixwall_saved_tokens_total", "1000+60x10", "1000+60x10")
    series += from_replicas("prefixwall_prompt_tokens_total", "0+60x10", "0+180x10")
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    require_promtool_agrees(release, tmp_path, case)


def from_replicas(metric, *samples):
    return [
        {"series": f'{metric}{{job="{JOB}", instance="{number}"}}', "values": values}
        for number, values in enumerate(samples)
    ]


def require_promtool_agrees(release, tmp_path, case):
    (tmp_path / "rules.json").write_text(json.dumps(release.spec("PrometheusRule", "monitoring")))
    (tmp_path / "test.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": [case]}))

    command = [program("promtool"), "test", "rules", "test.json"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
