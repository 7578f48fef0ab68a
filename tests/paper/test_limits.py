"""Each limit that docs/experiments.md states, beside what the same probe finds elsewhere."""

import pytest

from prefixwall.core.rule import PolicyName
from prefixwall.lab.strategies import STRATEGIES, ModelTarget, capacity_for, told_apart
from tests.core.worlds import WINDOW, World, scope

N = 6
CHAT_PLACES = ("conversation", "forged", "preamble")


@pytest.mark.parametrize(
    ("strategy", "selective"),
    [
        ("dictionary", 1),
        ("repeated guess", 1),
        ("first block", N),
        ("whole document", N),
        ("flush and retry", 1),
        ("plant and read", N),
        ("plant and age", N),
        ("plant and refill", N),
        ("two accounts", 1),
        ("many accounts", 1),
        ("many readers", 1),
        ("plant against a reader", N),
        *((f"{place}: dictionary", 1) for place in CHAT_PLACES),
        *((f"{place}: many accounts", 1) for place in CHAT_PLACES),
        *((f"{place}: plant against a reader", N) for place in CHAT_PLACES),
    ],
)
def test_secrets_told_apart(strategy, selective):
    def found(policy):
        return told_apart(STRATEGIES[strategy], lambda: ModelTarget(policy, capacity_for(N)), N)

    results = {policy.value: found(policy) for policy in PolicyName}

    # Under `open` the victim's hit leaves nothing for a second account to read.
    unprotected = 0 if strategy == "plant and read" else N
    assert results == {"open": unprotected, "isolate": 0, "selective": selective}


@pytest.mark.parametrize(
    ("policy", "leaking"),
    [
        ("isolate", []),
        ("selective", ["dictionary", "many accounts", "plant against a reader"]),
    ],
)
def test_sharing_only_preambles_leaves_only_preambles_open(policy, leaking):
    def new_target():
        return ModelTarget(PolicyName(policy), capacity_for(N), preamble_only=True)

    found = [name for name, probe in STRATEGIES.items() if told_apart(probe, new_target, N)]

    assert found == [f"preamble: {name}" for name in leaking]


@pytest.mark.parametrize(("policy", "hit"), [("selective", 1), ("open", 3)])
def test_one_divergence_after_a_header_ends_selective_sharing_for_everyone(policy, hit):
    world = World(policy)
    for tenant in "abc":
        world.send(scope(tenant), ["header", "system", "prompt"])
    world.send(scope("d"), ["header", "something else"])

    assert world.send(scope("e"), ["header", "system", "prompt"]) == hit


def test_a_new_window_gives_selective_a_new_first_guess():
    world = World("selective")
    world.send(scope("victim"), "ts")
    world.send(scope("prober"), "tx")
    assert world.send(scope("prober 2"), "ts") == 1

    world.now += WINDOW
    world.send(scope("victim"), "ts")

    assert world.send(scope("prober 3"), "ts") == 2
