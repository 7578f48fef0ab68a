"""A fault while a config is applied never leaves the laxer rules in force for good."""

import pytest

from prefixwall.config.editing import set_keys
from prefixwall.paper.activator import Activator
from prefixwall.tenants import deployment
from prefixwall.tenants.deployment import LiveDeployment
from testbed.configs import add_key


@pytest.fixture
def live(tmp_path):
    add_key(path := tmp_path / "prefixwall.toml", "acme")
    set_keys(path, policy="open")
    return LiveDeployment(path)


def change(live, **keys):
    set_keys(live.current.path, **keys)
    for _ in range(2):
        live.poll()


def test_a_stricter_policy_applies_at_once_and_the_rest_on_the_next_try(
    new_deployment, monkeypatch
):
    server = new_deployment({"victim": {}, "prober": {}}, policy="open")
    half = server.engines[0].half

    with monkeypatch.context() as patch:
        patch.setattr(Activator, "start", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            server.set(policy="selective", theta=0.5)
    server.send("victim", "ts")
    assert [server.send("prober", guess) for guess in ("tx", "ts")] == [1, 1]

    started = []
    monkeypatch.setattr(Activator, "start", lambda activator: started.append(activator))
    server.reload()
    assert (started, half.paper.activator.theta) == ([half.paper.activator], 0.5)


@pytest.mark.parametrize(("policy", "hit"), [("open", 2), ("isolate", 0), ("selective", 0)])
def test_an_engine_that_cannot_be_told_of_a_stricter_policy_stops_sharing_all_the_same(
    new_deployment, policy, hit
):
    server = new_deployment({"victim": {}, "prober": {}}, policy="open")
    server.link.is_down = True
    with pytest.raises(ConnectionError):
        server.set(policy=policy, window="1h")

    server.send("victim", "ts")

    assert server.send("prober", "ts") == hit


def test_a_directory_that_cannot_be_built_is_reported_and_built_later(live, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(deployment, "Directory", lambda *_: 1 / 0)
        change(live, policy="isolate")
    assert "ZeroDivisionError" in live.problems[0]

    live.poll()

    assert (live.current.config.policy, live.problems) == ("isolate", ())
