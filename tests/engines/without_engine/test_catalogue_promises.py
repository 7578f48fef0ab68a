"""What approvals and denials promise, as properties over any order of requests and decisions."""

from itertools import takewhile

import pytest
from hypothesis import Phase, example, find, given, settings
from hypothesis import strategies as st

from prefixwall.core.rule import PUBLIC, Sharing, decide
from prefixwall.engines import stamping
from tests.core.worlds import scope
from tests.engines.without_engine.catalogue_worlds import CatalogueWorld

OWNERS = [scope(f"owner {n}") for n in range(3)]
READER = scope("reader", sharing=Sharing.READ)
ACCOUNTS = [*OWNERS, READER, *(scope(f"limited {n}", share="preamble") for n in range(3))]
SHARING_POLICIES = ["selective", "open"]

PROMPTS = st.sampled_from(["a", "aa", "aab", "aaba", "aabab", "aabb", "ab", "abab", "b", "baab"])
WIDTHS = st.sampled_from([1, 1, 2, 3])
CROWDS = st.builds(
    lambda first, count: (ACCOUNTS * 2)[first:][:count], st.integers(0, 6), st.integers(1, 7)
)
SENDS = st.tuples(st.just("send_each"), CROWDS, PROMPTS, st.integers(0, 5))
DECISIONS = st.tuples(st.sampled_from(["approve", "approve", "deny", "withdraw"]), PROMPTS)
EVENTS = st.sampled_from([("end_window",), ("halt", True), ("halt", False), ("halt", False)])
POLICY_CHANGES = st.tuples(st.just("use_policy"), st.sampled_from([*SHARING_POLICIES, "isolate"]))


def scripts(*others):
    step = st.booleans().flatmap(lambda sends: SENDS if sends else st.one_of(others))
    return st.lists(step, min_size=12, max_size=30)


def found(cases, condition):
    return find(cases, condition, settings=settings(max_examples=60, phases=[Phase.generate]))


def hits_promised_by_isolate(world):
    """From each tenant's own requests, and from which approved blocks anyone has used."""
    used, hits = set(), []
    for served in world.served:
        public = 0 if served.halted else served.approved
        blocks = [
            (key, "approved" if number < public else served.requester)
            for number, key in enumerate(served.keys)
        ]
        hits.append(len(list(takewhile(used.__contains__, blocks))))
        used.update(blocks)
    return hits


@settings(max_examples=60)
@given(scripts(DECISIONS, EVENTS), WIDTHS)
def test_under_isolate_hits_follow_from_own_requests_and_approved_entries(script, width):
    world = CatalogueWorld("isolate", width).play(script)

    assert world.hits_of(ACCOUNTS) == hits_promised_by_isolate(world)


@pytest.mark.parametrize("policy", SHARING_POLICIES)
def test_under_other_policies_they_do_not(policy):
    def differs(script):
        world = CatalogueWorld(policy).play(script)
        return world.hits_of(ACCOUNTS) != hits_promised_by_isolate(world)

    assert differs(found(scripts(DECISIONS, EVENTS), differs))


@pytest.mark.parametrize("policy", ["isolate", "selective"])
@pytest.mark.parametrize(("approved", "hit"), [("abc", 3), ("x", 0)])
def test_an_approved_prefix_goes_past_the_preamble(policy, approved, hit):
    world = CatalogueWorld(policy)
    world.approve(approved)

    assert world.send_each(ACCOUNTS[-3:], "abcd", preamble=0) == [0, hit, hit]


def broken_promises(world):
    """Approved blocks are public. While a denial stands, all else is the sender's."""
    broken = []
    for served in world.served:
        # One block more than the prompt has, for those that will be generated.
        spans = served.placement.spans(len(served.keys) + 1)
        places = [namespace for start, stop, namespace in spans for _ in range(start, stop)]
        public = 0 if served.halted else served.approved
        if set(places[:public]) - {PUBLIC}:
            broken.append(f"the approved start of {served.prompt} is not public")
        private = served.has_denial or served.halted
        if private and set(places[public:]) != {served.requester.namespace}:
            broken.append(f"{served.prompt} is shared")
    return broken


def ignore_denials(monkeypatch):
    monkeypatch.setattr(stamping, "decide", lambda *parts: decide(*parts[:3], may_be_denied=False))


ANY_CHANGES = scripts(DECISIONS, DECISIONS, EVENTS, POLICY_CHANGES)
DENIED_INSIDE_A_BLOCK = [("deny", "a"), ("send", READER, "a")]


@pytest.mark.parametrize("policy", SHARING_POLICIES)
@settings(max_examples=50)
@given(script=ANY_CHANGES, width=WIDTHS)
@example(script=DENIED_INSIDE_A_BLOCK, width=2)
def test_a_denial_leaves_only_what_is_approved_shared_and_a_halt_nothing(policy, script, width):
    assert broken_promises(CatalogueWorld(policy, width).play(script)) == []


@pytest.mark.parametrize("policy", SHARING_POLICIES)
def test_the_same_search_finds_a_denial_that_is_ignored(policy, monkeypatch):
    ignore_denials(monkeypatch)

    def is_broken(script):
        return bool(broken_promises(CatalogueWorld(policy).play(script)))

    assert is_broken(found(scripts(DECISIONS), is_broken))


@pytest.mark.parametrize("policy", SHARING_POLICIES)
@pytest.mark.parametrize(
    ("step", "hit"), [(("end_window",), 3), (("deny", "ts"), 1), (("halt", True), 0)]
)
def test_what_was_shared_stops_being_so_whatever_comes_after(policy, step, hit):
    world = CatalogueWorld(policy).play([("approve", "t"), ("send_each", OWNERS, "tsx")])
    assert world.send(READER, "tsx") == 3
    world.play([step])

    later = [("end_window",), *(("use_policy", each) for each in SHARING_POLICIES)]
    for number, change in enumerate([("use_policy", policy), *later]):
        world.play([change, ("send_each", OWNERS, "tsx")])
        assert world.send(scope(f"newcomer {number}", sharing=Sharing.READ), "tsx") == hit


COLLUDERS = [*(scope(f"colluder {n}") for n in range(6)), READER]


@st.composite
def after_a_denial(draw):
    """`?` stands for the secret. It may have been shared before it was denied."""
    start, ending = draw(st.sampled_from(["", "t", "tt"])), draw(st.sampled_from(["", "x"]))
    secret, senders = f"{start}?{ending}", OWNERS[: draw(st.integers(0, 3))]
    script = [("approve", start)] if start and draw(st.sampled_from([True, True, False])) else []
    script += [("send_each", senders, secret), ("deny", secret)]
    guesses = st.sampled_from(["0", "0x", "1", "1x", "2"]).map(start.__add__)
    step = st.one_of(
        st.tuples(st.just("send"), st.sampled_from(COLLUDERS), guesses),
        st.tuples(st.just("send_each"), st.just(COLLUDERS), guesses),
        st.just(("send_each", senders, secret)),
    )
    return script + draw(st.lists(step, min_size=5, max_size=15))


def with_secret(secret, policy, script, capacity=None):
    """The colluders' hits, and the metrics."""
    steps = [[p.replace("?", secret) if isinstance(p, str) else p for p in step] for step in script]
    world = CatalogueWorld(policy, capacity=capacity).play(steps)
    return world.hits_of(COLLUDERS), world.engine.metrics()


@pytest.mark.parametrize("policy", ["isolate", *SHARING_POLICIES])
@settings(max_examples=25)
@given(after_a_denial(), st.none() | st.integers(4, 12))
def test_no_number_of_accounts_can_tell_which_text_is_denied(policy, script, capacity):
    assert with_secret("0", policy, script, capacity) == with_secret("1", policy, script, capacity)


@pytest.mark.parametrize("policy", SHARING_POLICIES)
def test_the_same_search_finds_the_text_if_the_denial_is_ignored(policy, monkeypatch):
    ignore_denials(monkeypatch)

    def hits_differ(script):
        return with_secret("0", policy, script)[0] != with_secret("1", policy, script)[0]

    assert hits_differ(found(after_a_denial(), hits_differ))
