"""The Helm chart, as the real `helm` renders it."""

import functools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from prefixwall.config.keys import digest
from testbed.environments import ROOT, Environment

CHART = ROOT / "deploy" / "helm" / "prefixwall"
RELEASE, NAMESPACE = "llm", "inference"
COMPONENTS = ("gateway", "router", "replica")
# What the chart has no default for.
REQUIRED = {
    "model": "Qwen/Qwen2.5-7B-Instruct",
    "images": {"replica": "prefixwall:0.2.0", "gateway": "prefixwall-gateway:0.2.0"},
    "keyDigests": {"gateway": [digest("gateway")]},
}
_VALIDATOR_RELEASE = "1.37.0"


class ChartError(Exception):
    """What helm printed when it refused."""


def program(name):
    """Without it the test is skipped, except in CI."""
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("TEST_NEEDS_HELM") else pytest.skip)(
            f"{name} is not installed. Put it on PATH, or use .ci/run, which fetches it."
        )
    return path


def kubernetes_validate():
    environment = Environment(f"kubernetes-validate-{_VALIDATOR_RELEASE}")
    validator = environment.program("kubernetes-validate")
    if not Path(validator).exists():
        environment.install(f"kubernetes-validate=={_VALIDATOR_RELEASE}")
    return validator


def merged(base, changes):
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {name: merged(base.get(name), value) for name, value in changes.items()}


def helm(*arguments, values):
    return _helm(arguments, json.dumps(merged(REQUIRED, values), ensure_ascii=False))


@functools.cache
def _helm(arguments, values):
    command = [program("helm"), *arguments, CHART, f"--namespace={NAMESPACE}", "--values=-"]
    result = subprocess.run(command, input=values, capture_output=True, text=True)
    if result.returncode:
        raise ChartError(result.stdout + result.stderr)
    return result.stdout


class Release:
    def __init__(self, values):
        self.text = helm("template", RELEASE, values=values)
        self.objects = [each for each in yaml.load_all(self.text, yaml.CSafeLoader) if each]

    def named(self, kind, name):
        (found,) = (o for o in self.objects if (o["kind"], o["metadata"]["name"]) == (kind, name))
        return found

    def spec(self, kind, component):
        return self.named(kind, f"{RELEASE}-{component}")["spec"]

    def workload(self, component):
        return self.spec("StatefulSet" if component == "replica" else "Deployment", component)

    def pod(self, component):
        return self.workload(component)["template"]["spec"]

    def container(self, component):
        return self.pod(component)["containers"][0]

    def files(self, name="config"):
        return self.named("ConfigMap", f"{RELEASE}-{name}")["data"]

    def selected(self, labels):
        """The components whose pods have all these labels."""
        return {
            component
            for component in COMPONENTS
            if labels.items() <= self.workload(component)["template"]["metadata"]["labels"].items()
        }
