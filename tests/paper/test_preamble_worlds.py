"""The promises of `share = "preamble"`: a conversation is hidden from any number of accounts, and
costs its sender nothing."""

from dataclasses import asdict

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from prefixwall.core.rule import Sharing
from tests.core.worlds import SECRET, WINDOW, Send, Wait, World, room_for, scope

# Six owners and two readers. `share` is each tenant's own.
HOSTILE = [
    scope(f"hostile {n}", sharing=sharing, share=share)
    for n, (sharing, share) in enumerate(
        (sharing, share)
        for sharing in (Sharing.FULL, Sharing.FULL, Sharing.FULL, Sharing.READ)
        for share in ("prompt", "preamble")
    )
]
SYSTEM_TEXTS = st.sampled_from([(), ("a",), ("a",), ("a", "b")])
ENDINGS = st.sampled_from([(), ("c",)])
LIMITS = st.fixed_dictionaries(
    {
        "capacity": st.none() | st.integers(4, 16),
        "max_tenants": st.sampled_from([4, 100, 100]),
        "tenant_bytes": st.sampled_from([room_for(2), room_for(1000), room_for(1000)]),
    }
)


@st.composite
def guesses(draw, system_texts=SYSTEM_TEXTS):
    """Several accounts send one guess. They may pass all of it off as their preamble."""
    blocks = (*draw(system_texts), draw(st.integers(0, 1)), *draw(ENDINGS))
    preamble = len(blocks) - draw(st.sampled_from([0, 0, 0, 1]))
    first, count = draw(st.integers(0, len(HOSTILE) - 1)), draw(st.integers(1, len(HOSTILE)))
    return [Send(account, blocks, True, preamble) for account in (HOSTILE * 2)[first:][:count]]


def scripts(sharing, share):
    victims = st.sampled_from([scope("victim", user, sharing, share) for user in "uv"])

    def conversation(victim, system, ending):
        return [Send(victim, (*system, SECRET, *ending), False, len(system))]

    def flood(name):
        return [Send(HOSTILE[-1], (("flood", name),) * 16, True)]

    floods = st.builds(flood, st.integers(0, 9))

    @st.composite
    def plantings(draw):
        """The guess is shared and then evicted. A victim that used it would bring it back."""
        system = draw(SYSTEM_TEXTS)
        guess = draw(guesses(st.just(system)))
        return guess + draw(floods) + conversation(draw(victims), system, draw(ENDINGS)) + guess

    conversations = st.builds(conversation, victims, SYSTEM_TEXTS, ENDINGS)
    step = st.one_of(guesses(), conversations, plantings(), floods, st.just([Wait(0.4 * WINDOW)]))
    steps = st.lists(step, min_size=8, max_size=20)
    return steps.map(lambda groups: [step for group in groups for step in group])


def observed(script, limits, secret):
    """The hostile accounts' hits, and what the metrics show."""
    world = World("selective", **limits)
    hits, selective = world.view(script, secret), world.selective
    return hits, asdict(selective.counts), selective.ledger.charged_bytes


@pytest.mark.parametrize("sharing", [Sharing.FULL, Sharing.READ])
@settings(max_examples=40)
@given(data=st.data(), limits=LIMITS)
def test_no_number_of_accounts_learns_a_conversation(sharing, data, limits):
    script = data.draw(scripts(sharing, "preamble"))

    assert observed(script, limits, 0) == observed(script, limits, 1)


@pytest.mark.parametrize("sharing", [Sharing.FULL, Sharing.READ])
def test_the_same_search_finds_the_conversation_under_share_prompt(sharing):
    def hits_differ(case):
        return observed(*case, 0)[0] != observed(*case, 1)[0]

    cases = st.tuples(scripts(sharing, "prompt"), LIMITS)
    found = find(cases, hits_differ, settings=settings(max_examples=60, phases=[Phase.generate]))

    assert hits_differ(found)


def after_busy_tenants(share, conversations):
    """A reader's hit on a new common prompt that three tenants send after much talk, and the
    ledger's size before they did."""
    world = World("selective", tenant_bytes=room_for(2))
    tenants = [scope(f"busy {n}", share=share) for n in range(3)]
    for tenant in tenants:
        world.send(tenant, ["template", "old system"], preamble=2)
        for number in range(conversations):
            talk = [(tenant.sender, number), "answer", "question"]
            # Every other one is a raw prompt, which has no preamble.
            system = ["template", "old system"] if number % 2 else []
            world.send(tenant, [*system, *talk], preamble=len(system))
    charged = world.selective.ledger.charged_bytes
    for tenant in tenants:
        world.send(tenant, ["new", "system", tenant.sender], preamble=2)
    reader = scope("reader", sharing=Sharing.READ, share=share)
    return world.send(reader, ["new", "system", "hello"], preamble=2), charged


def test_conversations_cost_no_ledger_space():
    _, without_talk = after_busy_tenants("preamble", 0)

    assert after_busy_tenants("preamble", 500) == (2, without_talk)


def test_under_share_prompt_they_crowd_a_new_common_prompt_out():
    hits = [after_busy_tenants("prompt", count)[0] for count in (0, 500)]

    assert hits == [2, 0]
