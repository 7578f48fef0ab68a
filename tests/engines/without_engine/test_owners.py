"""After an edit tightens an owner's rules, `selective` lends nothing until its window ends."""

import itertools
import subprocess
import sys

import pytest

from prefixwall.config.keys import digest, new_key
from prefixwall.paper.selective import Selective
from prefixwall.store import follower, presence
from prefixwall.tenants.stored.importing import import_tenants
from prefixwall.tenants.stored.registry import TenantRegistry
from testbed.gateways import wait_for
from testbed.issuers import AUDIENCE, Signer, write_keys
from tests.engines.without_engine.deployment import NEWCOMER

TENANTS = {"a": {}, "b": {}, "idle": {}, "reader": NEWCOMER}
TIGHTER = [
    {"sharing": "read"},
    {"sharing": "none"},
    {"scope": "user"},
    {"scope": "request"},
    {"share": "preamble"},
]
ISSUER = "https://login.invalid"

_fresh_text = itertools.count()


@pytest.fixture
def server(new_deployment):
    """`a`, and a guest of the gateway, each own a prompt."""
    server = new_deployment(TENANTS, ["edge"], policy="selective")
    server.send("a", "aa")
    server.send("guest", "gg", "edge")
    return server


def lends(server):
    """Whether a bystander's new prompt is lent. The gauge must say the same."""
    prompt = [next(_fresh_text)]
    server.send("b", prompt, preamble=1)
    hit = server.send("reader", prompt, preamble=1)
    assert server.engines[0].metrics()["lending_stopped"] == 1 - hit
    return bool(hit)


def assert_stops_for_this_window(server, owned):
    assert server.send("reader", owned, preamble=len(owned)) == 0
    assert not lends(server)
    server.end_window()
    assert server.send("reader", owned, preamble=len(owned)) == 0
    assert lends(server)


def assert_goes_on(server, owned):
    assert server.send("reader", owned, preamble=len(owned)) == len(owned)
    assert lends(server)


@pytest.mark.parametrize("change", TIGHTER, ids=str)
def test_a_tighter_table_stops_it(server, change, log):
    server.set("a", **change)

    assert_stops_for_this_window(server, "aa")
    assert log.text.count("The rules of a have been tightened") == 1


@pytest.mark.parametrize("change", TIGHTER, ids=str)
def test_tighter_defaults_stop_it(server, change):
    server.set(defaults=change)

    assert_stops_for_this_window(server, "gg")


@pytest.mark.parametrize("change", TIGHTER, ids=str)
def test_tighter_defaults_stop_it_for_the_namesake_of_a_listed_tenant(new_deployment, change):
    server = new_deployment(TENANTS | {"a": {"gateways": []}}, ["edge"], policy="selective")
    server.send("a", "gg", "edge")
    server.set(window="12h")
    assert lends(server)

    server.set(defaults=change)

    assert_stops_for_this_window(server, "gg")


def test_a_tighter_top_level_share_stops_it(server):
    server.set(share="preamble")

    assert_stops_for_this_window(server, "aa")


def test_removing_an_owner_stops_it(server):
    with server.editing() as values:
        del values["tenants"]["a"]

    assert_stops_for_this_window(server, "aa")


def test_removing_the_last_gateway_stops_it(server):
    server.set(gateways=None)

    assert_stops_for_this_window(server, "gg")


def test_removing_an_owners_gateway_stops_it_and_removing_another_does_not(new_deployment):
    server = new_deployment(TENANTS, ["edge", "idle", "other"], policy="selective")
    server.send("guest", "gg", "edge")
    server.set(gateways={"edge": {}, "other": {}})
    assert_goes_on(server, "gg")

    server.set(gateways={"other": {}})

    assert_stops_for_this_window(server, "gg")


def test_listing_a_gateways_tenant_with_tighter_rules_stops_it(server):
    with server.editing() as values:
        values["tenants"]["guest"] = {"sharing": "read"}

    assert_stops_for_this_window(server, "gg")


def test_it_stops_on_every_engine(new_deployment):
    server = new_deployment(TENANTS, engines=2, policy="selective")
    for engine in range(2):
        server.send("a", "aa", engine=engine)

    server.set("a", sharing="read")

    assert [server.send("reader", "aa", engine=engine) for engine in range(2)] == [0, 0]


def test_undoing_the_edit_does_not_start_it_again(server):
    for sharing in ("read", "full"):
        server.set("a", sharing=sharing)

    assert_stops_for_this_window(server, "aa")


@pytest.mark.parametrize("other", ["isolate", "open"])
@pytest.mark.parametrize("tightened_at", [0, 1, 2, None])
def test_a_spell_under_another_policy_changes_nothing(server, other, tightened_at):
    for step, policy in enumerate(("selective", other, "selective")):
        server.set(policy=policy)
        if step == tightened_at:
            server.set("a", sharing="read")

    (assert_goes_on if tightened_at is None else assert_stops_for_this_window)(server, "aa")


@pytest.mark.parametrize("was_an_owner", [False, True])
def test_a_request_that_was_let_in_before_the_edit_stops_it_too(server, was_an_owner):
    caller = server.let_in(server.principal("idle"))
    if was_an_owner:
        server.serve(caller, "earlier")
    server.set("idle", sharing="read")
    server.end_window()
    assert lends(server)

    server.serve(caller, "late")
    server.reload()

    assert_stops_for_this_window(server, "late")


def test_an_engine_that_could_not_be_told_is_told_at_the_next_try(server):
    server.link.is_down = True
    with pytest.raises(ConnectionError):
        server.set("a", sharing="read")
    server.link.is_down = False

    server.reload()

    assert_stops_for_this_window(server, "aa")


def test_an_owner_of_a_window_that_has_ended_is_forgotten(server):
    server.end_window()
    server.set("a", sharing="none")

    assert lends(server)


HARMLESS = {
    "no change": lambda server: server.reload(),
    "another key": lambda server: server.add_key("a"),
    "a new tenant": lambda server: server.add_key("new"),
    "listing the guest": lambda server: server.add_key("guest"),
    "rotations": lambda server: [server.rotate(name) for name in ("a", "guest")],
    "a group": lambda server: server.set("a", "idle", group="firm"),
    "a setting": lambda server: server.set(ledger_tenants=100),
    "an idle tenant tightened": lambda server: server.set("idle", sharing="none"),
    "a reader tightened": lambda server: [
        server.send("reader", "rr"),
        server.set("reader", share="preamble"),
    ],
}


@pytest.mark.parametrize("change", HARMLESS)
def test_other_edits_do_not_stop_it(server, change):
    HARMLESS[change](server)

    assert_goes_on(server, "aa")


@pytest.mark.parametrize("rules", [{"scope": "user"}, {"share": "preamble"}], ids=str)
def test_looser_rules_do_not_stop_it(new_deployment, rules):
    server = new_deployment(TENANTS | {"a": rules}, policy="selective")
    server.send("a", "aa", user="ann", preamble=2)
    server.reload()

    server.set("a", **dict.fromkeys(rules))

    assert_goes_on(server, "aa")


@pytest.fixture
def with_issuer(new_deployment, tmp_path):
    """A token's tenant of the tier "gold" owns a prompt."""
    write_keys(tmp_path / "keys.json", (signer := Signer()).jwk())
    issuer = {"issuer": ISSUER, "audience": AUDIENCE, "jwks_file": "keys.json"}
    issuer |= {"tenant_claim": "org", "tier_claim": "plan"}
    issuer["tiers"] = {tier: {"sharing": "full"} for tier in ("gold", "silver")}
    server = new_deployment(TENANTS, policy="selective", issuers={"login": issuer})
    server.reload()
    token = signer.sign(ISSUER, org="acme", plan="gold")
    holder = server.finish(server.live.current.directory.authenticate(token))
    server.serve(server.let_in(holder), "tt")
    return server


@pytest.mark.parametrize("change", TIGHTER, ids=str)
def test_a_tighter_tier_stops_it_only_if_an_owner_has_that_tier(with_issuer, change):
    with with_issuer.editing() as values:
        values["issuers"]["login"]["tiers"]["silver"] |= change
    assert lends(with_issuer)

    with with_issuer.editing() as values:
        values["issuers"]["login"]["tiers"]["gold"] |= change

    assert_stops_for_this_window(with_issuer, "tt")


def test_removing_the_last_issuer_stops_it(with_issuer):
    with_issuer.set(issuers=None)

    assert_stops_for_this_window(with_issuer, "tt")


@pytest.fixture
def imported(new_deployment, monkeypatch):
    """`a` came to own a prompt while it was in the file, and has moved to the database."""
    monkeypatch.setattr(follower, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(presence, "_LOOK_SECONDS", 0.005)
    server = new_deployment(TENANTS, policy="selective", database="sqlite:///prefixwall.db")
    stored = server.live.current.directory.stored
    wait_for(lambda: stored.is_complete)
    server.send("a", "aa")

    def change(act):
        registry = TenantRegistry(stored.follower.database, server.live.current.config, "test")
        act(registry)
        wait_for(lambda: stored.revision >= registry.revision)
        server.reload()

    server.change_database = change
    change(lambda registry: import_tenants(server.path, registry))
    assert not server.live.current.config.tenants
    return server


def test_an_import_a_new_key_and_a_rotation_in_the_database_do_not_stop_it(imported):
    imported.change_database(lambda registry: registry.add_key("a", digest(new_key()), {}))
    imported.change_database(lambda registry: registry.rotate("a"))

    assert_goes_on(imported, "aa")


@pytest.mark.parametrize("change", [*TIGHTER, None], ids=str)
def test_a_tightening_or_a_removal_in_the_database_stops_it(imported, change):
    imported.change_database(
        lambda registry: registry.change("a", change) if change else registry.remove("a")
    )

    assert_stops_for_this_window(imported, "aa")


def test_an_owner_whose_database_is_out_of_reach_is_checked_once_it_is_back(imported, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(follower.DatabaseFollower, "is_fresh", False)
        imported.change_database(lambda registry: registry.change("a", {"sharing": "read"}))

    imported.reload()

    assert_stops_for_this_window(imported, "aa")


def test_an_error_inside_selective_makes_that_request_private_and_logs_no_text(
    server, monkeypatch, log
):
    def fail(*_):
        raise KeyError("the victim's prompt")

    with monkeypatch.context() as patch:
        patch.setattr(Selective, "place", fail)
        assert [server.send(name, "aa") for name in ("reader", "b", "b")] == [0, 0, 2]

    (line,) = [each for each in log.messages if "An error inside" in each]
    assert "KeyError at test_owners.py:" in line
    assert "victim" not in line
    assert server.engines[0].metrics()["errors"] == 3
    assert server.send("idle", "aa") == 2


SERVE = """
import sys
from pathlib import Path
import prefixwall.engines.sglang.adapter, prefixwall.engines.vllm.engine_hooks
from tests.engines.without_engine.deployment import DeploymentWithoutEngine

server = DeploymentWithoutEngine(Path(sys.argv[1]), {"a": {}}, theta=0.5)
server.publish("p")
for policy in ("isolate", "open", "selective"):
    server.set(policy=policy)
    server.send("a", "prompt")
    server.finish(server.adapter.stats())
    print(policy, "prefixwall.paper" in sys.modules)
server.close()
"""


def test_the_papers_code_is_loaded_only_once_selective_is_chosen(tmp_path, pytestconfig):
    result = subprocess.run(
        [sys.executable, "-c", SERVE, tmp_path],
        capture_output=True,
        text=True,
        cwd=pytestconfig.rootpath,
    )

    loaded = ["isolate False", "open False", "selective True"]
    assert result.stdout.splitlines() == loaded, result.stderr
