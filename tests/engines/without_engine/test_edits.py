"""What edits do to namespaces, flags and the ledger, each beside the case without the edit."""

import pytest

from prefixwall.approvals.entries import BLOCK_TOKENS
from prefixwall.paper.ledger import ACCOUNT_BYTES

SECRET = ["template", "secret"]
TENANTS = {name: {} for name in ("a", "b", "c", "prober", "accomplice")}
TENANTS |= {"reader": {"sharing": "read"}}


@pytest.fixture
def deployment(new_deployment):
    return new_deployment(TENANTS, ["edge"])


def test_a_rotated_gateway_tenant_stays_one_sender_and_follows_later_defaults(deployment):
    before = deployment.principal("team:1", "edge").sender
    assert [deployment.send("team:1", SECRET, "edge") for _ in range(2)] == [0, 2]
    deployment.rotate("team:1")

    assert deployment.send("team:1", SECRET, "edge") == 0
    assert deployment.principal("team:1", "edge").sender == before
    deployment.set(defaults={"sharing": "none"})
    assert deployment.principal("team:1", "edge").rules.sharing == "none"


def test_removing_a_table_does_not_undo_a_rotation(deployment):
    deployment.send("team:1", SECRET, "edge")
    deployment.add_key("team:1")
    deployment.rotate("team:1")
    with deployment.editing() as values:
        del values["tenants"]["team:1"]

    assert deployment.send("team:1", SECRET, "edge") == 0


def test_a_namesake_keeps_the_listed_tenants_salts(deployment):
    deployment.set(client_salt="ignore")
    deployment.set("a", gateways=[], client_salt="subdivide")

    assert deployment.live.current.directory.honours_salt(deployment.principal("a", "edge"))


@pytest.mark.parametrize(("names", "shares"), [("xxx", 1), ("xyz", 3)])
def test_one_name_through_three_gateways_has_one_share_of_the_ledger(new_deployment, names, shares):
    deployment = new_deployment(TENANTS, "123", policy="selective")
    for name, gateway in zip(names, "123", strict=True):
        deployment.send(name, SECRET, gateway)

    assert deployment.engines[0].metrics()["ledger_tenants"] == shares


def test_a_group_is_the_sender_that_our_gateway_makes_it_under_another_name(deployment):
    deployment.set("a", group="firm")

    assert deployment.principal("group:firm", "edge").sender == deployment.principal("a").sender


@pytest.mark.parametrize(("sharing", "hit"), [("full", 2), ("read", 2), ("none", 0)])
def test_a_request_that_names_no_user_reads_what_is_public_and_keeps_nothing(
    deployment, sharing, hit
):
    deployment.set("a", scope="user", sharing=sharing)
    deployment.publish("ts")

    assert [deployment.send("a", "tsx") for _ in range(4)] == [hit] * 4


@pytest.mark.parametrize("engines_too", [True, False])
@pytest.mark.parametrize(
    ("change", "sees_the_use"),
    [({}, True), ({"sharing": "none"}, False), ({"share": "preamble"}, False)],
)
def test_a_reader_cannot_see_when_a_former_lender_uses_the_blocks(
    new_deployment, change, sees_the_use, engines_too
):
    deployment = new_deployment(TENANTS, engines=2, capacity=4, policy="selective")
    for world in range(2):
        deployment.send("a", SECRET, engine=world)
    deployment.set("a", **change, engines_too=engines_too)
    for world in range(2):
        deployment.send("reader", "flood", engine=world)

    deployment.send("a", SECRET, engine=0)

    first, second = (deployment.send("reader", SECRET, engine=world) for world in range(2))
    assert (first != second) == sees_the_use


@pytest.fixture
def flagged(new_deployment):
    """A first guess at the secret has been wrong."""
    deployment = new_deployment(TENANTS, policy="selective")
    deployment.send("a", SECRET)
    deployment.send("prober", ["template", "wrong"])
    return deployment


@pytest.mark.parametrize(
    "edits",
    [
        [{"ledger_tenants": 2048}],
        [{"ledger_tenants": 9}],
        [{"ledger_memory": "1GiB"}],
        [{"window": "48h"}],
        [{"window": "12h"}],
        [{"theta": 0.5}, {"theta": None}],
        [{"policy": "isolate"}, {"policy": "selective"}],
        [{"policy": "open"}, {"policy": "selective"}],
        [{"names": ["prober"], "group": "x"}, {"names": ["accomplice"], "group": "y"}],
        [{"names": ["accomplice"], "sharing": s} for s in ("read", "full")],
    ],
    ids=str,
)
def test_no_edit_hands_out_a_fresh_guess(flagged, edits):
    for changes in map(dict, edits):
        flagged.set(*changes.pop("names", ()), **changes)
    flagged.send("a", SECRET)

    assert flagged.send("accomplice", SECRET) == 1


def test_the_end_of_the_window_does(flagged):
    flagged.end_window()
    flagged.send("a", SECRET)

    assert flagged.send("accomplice", SECRET) == 2


def test_more_shares_are_handed_out_at_once_and_within_the_memory_bound(new_deployment):
    deployment = new_deployment(
        gateways=["edge"], policy="selective", ledger_tenants=1, ledger_memory="30KiB"
    )

    def fill(names):
        for name in names:
            for prompt in range(8):
                deployment.send(name, [name, prompt], "edge")
        return deployment.engines[0].metrics()

    assert fill("abcd")["ledger_tenants"] == 3
    deployment.set(ledger_tenants=4)
    crowded = fill("defg")
    assert crowded["ledger_bytes"] <= crowded["ledger_limit_bytes"] + ACCOUNT_BYTES
    deployment.set(ledger_tenants=8, ledger_memory="1MiB")
    assert fill("defg")["ledger_tenants"] == 7


@pytest.mark.parametrize("policy", ["isolate", "selective", "open"])
@pytest.mark.parametrize("prober", ["reader", "prober"])
def test_only_under_open_does_a_metric_move_for_the_right_guess(new_deployment, policy, prober):
    deployment, differs_at = new_deployment(TENANTS, engines=2, policy=policy), []
    for world, pin in enumerate((7, 1000)):
        deployment.send("a", ["template", pin, "question"], engine=world)

    for pin in range(12):
        for world in range(2):
            deployment.send(prober, ["template", pin, "question"], engine=world)
        if deployment.engines[0].metrics() != deployment.engines[1].metrics():
            differs_at.append(pin)

    assert differs_at[:1] == ([7] if policy == "open" else [])


def test_the_withheld_count_shows_what_a_flag_costs(flagged):
    flagged.send("b", [*SECRET, "question"])

    assert flagged.engines[0].metrics()["withheld_tokens"] == 2 * BLOCK_TOKENS
