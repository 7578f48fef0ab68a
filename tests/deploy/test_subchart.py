"""The chart as a dependency of a real parent chart."""

import json
import re
import subprocess

import pytest
import yaml

from prefixwall.config.keys import digest
from testbed.charts import CHART, NAMESPACE, RELEASE, REQUIRED, ChartError, Release, merged, program

VALUES = merged(
    REQUIRED, {"keyDigests": {"scraper": [digest("s")]}, "monitoring": {"enabled": True}}
)
# Such as the parent's other dependencies need, and this chart refuses among its own values.
GLOBAL = {"database": "postgresql://app@db/app", "imageRegistry": "registry.example.com"}


@pytest.fixture
def render(tmp_path):
    def helm(*arguments):
        result = subprocess.run([program("helm"), *arguments], capture_output=True, text=True)
        if result.returncode:
            raise ChartError(result.stdout + result.stderr)
        return result.stdout

    def render(dependencies, values):
        ours = {"name": "prefixwall", "version": "*"}
        parent = {"apiVersion": "v2", "name": "parent", "version": "1.0.0"}
        parent["dependencies"] = [ours | each for each in dependencies]
        (tmp_path / "Chart.yaml").write_text(json.dumps(parent))
        (tmp_path / "values.yaml").write_text(json.dumps({"global": GLOBAL, **values}))
        helm("package", CHART, "--destination", tmp_path / "charts")
        text = helm("template", RELEASE, tmp_path, f"--namespace={NAMESPACE}")
        return [each for each in yaml.load_all(text, yaml.CSafeLoader) if each]

    return render


@pytest.mark.parametrize(
    ("dependency", "own", "parents"),
    [
        ({}, {}, {}),
        ({"condition": "prefixwall.enabled"}, {"enabled": True}, {}),
        ({"tags": ["llm"]}, {}, {"tags": {"llm": True}}),
        ({"import-values": ["data"]}, {"exports": {"data": {"port": 80}}}, {}),
    ],
)
def test_a_parent_gets_the_same_objects(render, dependency, own, parents):
    assert render([dependency], {"prefixwall": VALUES | own, **parents}) == Release(VALUES).objects


def test_one_that_is_switched_off_needs_no_values(render):
    assert render([{"condition": "prefixwall.enabled"}], {"prefixwall": {"enabled": False}}) == []


def test_a_switch_that_the_parent_ignores_is_refused(render):
    with pytest.raises(ChartError, match="condition"):
        render([{}], {"prefixwall": VALUES | {"enabled": False}})


def test_each_alias_is_a_fleet_that_refers_only_to_itself(render):
    switches = {"chat": True, "Code_2": True, "spare": False}
    objects = render(
        [{"alias": alias, "condition": f"{alias}.enabled"} for alias in switches],
        {alias: VALUES | {"enabled": is_on} for alias, is_on in switches.items()},
    )

    def comparable(objects, name=RELEASE):
        texts = (re.sub(rf"\b{RELEASE}\b", name, json.dumps(each)) for each in objects)
        # The routers' checksum covers the replicas' names.
        return [re.sub(r'config": "[0-9a-f]{64}', "", text) for text in texts]

    alone = Release(VALUES).objects
    expected = comparable(alone, f"{RELEASE}-chat") + comparable(alone, f"{RELEASE}-code-2")
    assert sorted(comparable(objects)) == sorted(expected)
