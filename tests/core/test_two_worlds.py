"""The promises, as properties: what the prober sees does not depend on the victim's secret."""

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from prefixwall.core.rule import Sharing
from tests.core.worlds import SECRET, WINDOW, Approve, Send, Wait, World, room_for, scope

COMMON = st.lists(st.sampled_from("ab"), max_size=2).map(tuple)
READERS = [scope(f"reader {n}", sharing=Sharing.READ) for n in range(3)]
BYSTANDERS = [scope(f"bystander {n}") for n in range(3)]
VICTIM_USERS = [scope("victim", user) for user in "uvw"]


def around(middle, before=COMMON):
    return st.builds(lambda a, b, c: (*a, b, *c), before, middle, COMMON)


def sends(requesters, prompts, watched=False):
    return st.builds(Send, st.sampled_from(requesters), prompts, st.just(watched))


def floods(requester):
    return st.builds(
        lambda name, size: Send(requester, (("flood", name),) * size, True),
        st.integers(0, 20),
        st.integers(1, 12),
    )


def scripts(probers):
    guesses = around(st.sampled_from([0, 1, 2]))
    step = st.one_of(
        sends(VICTIM_USERS, around(st.just(SECRET))),
        sends(probers, guesses, watched=True),
        sends(READERS, guesses, watched=True),
        sends(probers + READERS, COMMON, watched=True),
        sends(BYSTANDERS + VICTIM_USERS, COMMON),
        st.builds(Approve, st.lists(COMMON, max_size=2)),
        floods(probers[0]),
        st.just(Wait(0.6 * WINDOW)),
    )
    return st.lists(step, min_size=15, max_size=60)


CAPACITIES = st.none() | st.integers(4, 24)
LIMITS = st.fixed_dictionaries(
    {
        "capacity": CAPACITIES,
        "max_tenants": st.sampled_from([2, 4, 100]),
        "tenant_bytes": st.sampled_from([room_for(1), room_for(3), room_for(1000)]),
    }
)
OUTSIDER = [scope("prober", user) for user in "xyz"]
CROWD = [scope(f"colluder {n}", user) for n in range(8) for user in "xy"]
COLLEAGUES = [scope("victim", user) for user in "xy"]


def leaks(policy, script, limits):
    return World(policy, **limits).view(script, 0) != World(policy, **limits).view(script, 1)


@pytest.mark.parametrize(
    "probers", [OUTSIDER, CROWD, COLLEAGUES], ids=["a lone prober", "a crowd", "colleagues"]
)
@settings(max_examples=60)
@given(data=st.data(), capacity=CAPACITIES)
def test_under_isolate_any_number_of_accounts_see_the_same(probers, data, capacity):
    assert not leaks("isolate", data.draw(scripts(probers)), {"capacity": capacity})


@pytest.mark.parametrize(
    ("policy", "probers"),
    [
        ("open", OUTSIDER),
        ("open", CROWD),
        ("open", COLLEAGUES),
        ("selective", OUTSIDER),
    ],
)
def test_the_same_search_finds_the_leak_where_there_is_one(policy, probers):
    script, limits = find(
        st.tuples(scripts(probers), LIMITS),
        lambda case: leaks(policy, *case),
        # The search ends at the first leak. Hypothesis draws on the constants in our source, so
        # how soon that is changes with any edit.
        settings=settings(max_examples=2500, phases=[Phase.generate]),
    )
    assert leaks(policy, script, limits)


TEMPLATE = ("a", "b")
COLLUDERS = [scope(f"colluder {n}") for n in range(3)] + READERS[:1]
AFTER_THE_FLAG = st.lists(
    st.one_of(
        sends(COLLUDERS, around(st.sampled_from([0, 1]), st.just(TEMPLATE)), watched=True),
        sends(COLLUDERS, around(st.sampled_from([0, 1])), watched=True),
        sends(COLLUDERS, COMMON, watched=True),
        sends(VICTIM_USERS[:1], around(st.just(SECRET), st.just(TEMPLATE))),
        floods(COLLUDERS[0]),
    ),
    min_size=15,
    max_size=60,
)


@settings(max_examples=100)
@given(st.sampled_from(COLLUDERS), AFTER_THE_FLAG, LIMITS)
def test_selective_hides_the_secret_once_a_first_guess_was_wrong(first_prober, rest, limits):
    script = [Send(VICTIM_USERS[0], (*TEMPLATE, SECRET)), Send(first_prober, (*TEMPLATE, 2)), *rest]

    assert not leaks("selective", script, limits)


def test_open_does_not_hide_it():
    opening = [Send(VICTIM_USERS[0], (*TEMPLATE, SECRET)), Send(COLLUDERS[0], (*TEMPLATE, 2))]

    rest = find(
        AFTER_THE_FLAG,
        lambda rest: leaks("open", opening + rest, {}),
        settings=settings(phases=[Phase.generate]),
    )

    assert leaks("open", opening + rest, {})
