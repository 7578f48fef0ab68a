"""What the chart asks of Kubernetes. scenarios/test_chart.py runs the pods' command lines."""

import subprocess

import pytest

from prefixwall.config.keys import digest
from testbed.charts import COMPONENTS, Release, helm, kubernetes_validate

OLDEST_AND_NEWEST_KUBERNETES = ("--kubernetes-version=1.30", "--kubernetes-version=1.37")
PLACEMENT = {
    "serviceAccountName": "inference",
    "podAnnotations": {"example.com/team": "ml"},
    "nodeSelector": {"pool": "gpu"},
    "tolerations": [{"key": "gpu", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
}
EXTRAS = {
    "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}],
    "volumes": [{"name": "ca", "configMap": {"name": "ca"}}],
    "volumeMounts": [{"name": "ca", "mountPath": "/etc/ca"}],
}
HTTPS = {"ports": [{"port": 443}]}
EVERYTHING = {
    "imagePullSecrets": [{"name": "registry"}],
    "keyDigests": {"operator": [digest("operator")], "scraper": [digest("scraper")]},
    "publish": {"support": '{"prompt": "Hello"}'},
    "replicas": {
        **PLACEMENT,
        **EXTRAS,
        "count": 5,
        "startupSeconds": 3601,
        "drainSeconds": 600,
        "args": ["--max-model-len", "8192"],
        "storage": {"className": "fast"},
        "cacheVolume": {"persistentVolumeClaim": {"claimName": "models"}},
        "podSecurityContext": {"runAsUser": 1000660000},
        "runtimeClassName": "nvidia",
    },
    "router": PLACEMENT,
    "gateway": {**PLACEMENT, **EXTRAS, "service": {"annotations": {"example.com/lb": "inner"}}},
    "networkPolicy": {
        "clients": [{"namespaceSelector": {"matchLabels": {"team": "ingress"}}}],
        "database": {"port": 6432, "peers": [{"ipBlock": {"cidr": "192.0.2.0/24"}}]},
        "gatewayEgress": [HTTPS],
    },
    "monitoring": {"enabled": True, "labels": {"release": "prometheus"}},
}
CASES = {"defaults": {}, "everything": EVERYTHING}


@pytest.fixture(params=CASES)
def release(request):
    return Release(CASES[request.param])


def validate(text, folder):
    (file := folder / "objects.yaml").write_text(text)
    command = [kubernetes_validate(), "--strict", *OLDEST_AND_NEWEST_KUBERNETES, file]
    return subprocess.run(command, capture_output=True, text=True)


def containers(release):
    for component in COMPONENTS:
        pod = release.pod(component)
        yield from (*pod.get("initContainers", ()), *pod["containers"])


def startup_seconds(container):
    probe = container["startupProbe"]
    return probe["periodSeconds"] * probe["failureThreshold"]


@pytest.mark.parametrize("case", CASES)
def test_helm_finds_nothing_to_lint(case):
    assert "0 chart(s) failed" in helm("lint", "--strict", values=CASES[case])


def test_every_object_fits_the_schemas_of_kubernetes(release, tmp_path):
    result = validate(release.text, tmp_path)
    assert result.returncode == 0, result.stdout
    # It only warns of a kind that it does not know, and those must be the Prometheus Operator's.
    built_in = [each for each in release.objects if "coreos.com" not in each["apiVersion"]]
    assert result.stdout.count(" passed ") == len(built_in) * len(OLDEST_AND_NEWEST_KUBERNETES)


def test_the_validator_would_find_a_misspelt_field(tmp_path):
    statefulset = next(part for part in Release({}).text.split("\n---") if "kind: Stateful" in part)
    misspelt = statefulset.replace("readOnlyRootFilesystem", "readOnlyRootFileSystem")
    result = validate(misspelt, tmp_path)
    assert result.returncode == 1
    assert "readOnlyRootFileSystem" in result.stdout


def test_every_image_has_a_tag(release):
    for container in containers(release):
        assert container["image"].partition(":")[2] not in ("", "latest")


def test_an_update_needs_no_spare_gpu_and_stops_one_replica_at_a_time(release):
    with_gpus = [c for c in COMPONENTS if "nvidia.com/gpu" in str(release.pod(c))]
    assert with_gpus == ["replica"]
    # Unlike a Deployment, a StatefulSet never has more pods than its count.
    assert release.spec("StatefulSet", "replica")["updateStrategy"] == {"type": "RollingUpdate"}


def test_the_progress_deadline_outlasts_the_start_up_probes(release):
    first_install = sum(startup_seconds(release.container(c)) for c in ("replica", "gateway"))
    assert release.workload("gateway")["progressDeadlineSeconds"] > first_install


def test_a_replica_gets_all_of_its_start_up_time():
    assert 3601 <= startup_seconds(Release(EVERYTHING).container("replica")) <= 3610


def test_a_replica_is_not_killed_while_its_requests_may_finish(release):
    replica = release.container("replica")
    (drain,) = (int(a.partition("=")[2]) for a in replica["args"] if "--shutdown-timeout" in a)
    needed = replica["lifecycle"]["preStop"]["sleep"]["seconds"] + drain
    assert release.pod("replica")["terminationGracePeriodSeconds"] > needed


def test_only_readiness_depends_on_the_database(release):
    for container in map(release.container, ("gateway", "replica")):
        probes = (container[f"{kind}Probe"] for kind in ("startup", "liveness", "readiness"))
        assert [probe["httpGet"]["path"] for probe in probes] == ["/ping", "/ping", "/health"]
    # HAProxy answers these itself, whatever the state of the replicas.
    assert release.container("router")["livenessProbe"]["httpGet"]["port"] == "status"


def test_a_stopping_replica_serves_until_the_routers_have_found_the_one_before_it():
    release = Release({"replicas": {"leaveSeconds": 70}})
    assert "hold nx 70s" in release.files("router")["haproxy.cfg"]
    assert release.container("replica")["lifecycle"]["preStop"]["sleep"]["seconds"] == 140
    # Kubernetes refuses an upgrade that changes this.
    assert release.workload("replica")["podManagementPolicy"] == "Parallel"


def test_each_workload_takes_a_service_account_of_its_own():
    sections = ("gateway", "router", "replicas")
    release = Release({each: {"serviceAccountName": each} for each in sections})
    assert tuple(release.pod(each)["serviceAccountName"] for each in COMPONENTS) == sections
    assert "serviceAccountName" not in Release({}).text


def test_every_pod_meets_the_restricted_security_standard(release):
    for component in COMPONENTS:
        pod = release.pod(component)
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["securityContext"]["runAsUser"] > 0
        assert pod["securityContext"]["seccompProfile"] == {"type": "RuntimeDefault"}
        assert (pod["automountServiceAccountToken"], pod["enableServiceLinks"]) == (False, False)
    for container in containers(release):
        assert container["securityContext"] == {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        }


def test_each_selector_finds_its_own_pods_only(release):
    for component in COMPONENTS:
        selectors = (
            release.workload(component)["selector"]["matchLabels"],
            release.spec("Service", component)["selector"],
            release.spec("PodDisruptionBudget", component)["selector"]["matchLabels"],
            release.spec("NetworkPolicy", component)["podSelector"]["matchLabels"],
        )
        assert [release.selected(labels) for labels in selectors] == [{component}] * 4
        assert release.spec("PodDisruptionBudget", component)["maxUnavailable"] == 1


def openings(release, component, direction):
    """Each (peer, port) that the policy allows. A peer is a component, "listed" or "all"."""
    policy = release.spec("NetworkPolicy", component)
    assert policy["policyTypes"] == ["Ingress", "Egress"]
    found = set()
    for rule in policy[direction]:
        peers = set()
        for peer in rule.get("from") or rule.get("to") or ():
            is_pod = peer.keys() == {"podSelector"}
            peers |= release.selected(peer["podSelector"]["matchLabels"]) if is_pod else {"listed"}
        found |= {(peer, port["port"]) for peer in peers or ["all"] for port in rule["ports"]}
    return found


def test_requests_can_go_only_from_gateway_to_router_to_replica():
    release = Release({})
    assert [openings(release, component, "ingress") for component in COMPONENTS] == [
        {("all", 8080)},
        {("gateway", 8000)},
        {("router", 8000)},
    ]
    assert [openings(release, component, "egress") for component in COMPONENTS] == [
        {("all", 53), ("all", 5432), ("router", 8000)},
        {("all", 53), ("replica", 8000)},
        {("all", 53), ("all", 5432), ("listed", 443)},
    ]


def test_listed_peers_narrow_the_policies_and_prometheus_cannot_use_the_router():
    release = Release(EVERYTHING)
    assert [openings(release, component, "ingress") for component in COMPONENTS] == [
        {("listed", 8080)},
        {("gateway", 8000), ("listed", 8405)},
        {("router", 8000), ("listed", 8000)},
    ]
    expected = {("all", 53), ("listed", 6432), ("router", 8000), ("all", 443)}
    assert openings(release, "gateway", "egress") == expected


def test_an_empty_list_of_scrapers_opens_the_replicas_to_no_one():
    values = {"keyDigests": EVERYTHING["keyDigests"], "networkPolicy": {"prometheus": []}}
    assert openings(Release(values), "replica", "ingress") == {("router", 8000)}


def test_a_change_in_the_number_of_replicas_restarts_only_the_routers():
    before, after = Release({}), Release({"replicas": {"count": 3}})
    changed = [
        c for c in COMPONENTS if before.workload(c)["template"] != after.workload(c)["template"]
    ]
    assert changed == ["router"]
    # The others keep their ids, and so their places on the hash ring.
    assert after.files("router")["haproxy.cfg"].startswith(before.files("router")["haproxy.cfg"])
