"""`share = "preamble"` under `selective`. `share = "prompt"` is the leaky twin."""

import pytest

from testbed.fixtures import core
from testbed.servers import BLOCK, fresh_text
from tests.engines.chat_bodies import PATHS, body, cached

pytestmark = pytest.mark.engine("selective")
either_share = pytest.mark.parametrize(("share", "leaks"), [("preamble", False), ("prompt", True)])

# Each word is one token, so this many fill two blocks.
WORDS = 2 * BLOCK
USER_HEADER = "<|im_end|>\n<|im_start|>user\n"


def as_user(server, key, route, system, text):
    return cached(server, key, route, system, text)


def in_own_system_text(server, key, route, system, text):
    """Gives the tokens of `as_user`, and all of them are this sender's preamble."""
    return cached(server, key, route, system + USER_HEADER + text, "Hello.")


def as_raw_prompt(server, key, route, system, text):
    return server.hit_tokens(key, f"<|im_start|>system\n{system}{USER_HEADER}{text}<|im_end|>")


# The victim's route, and how the other accounts send their guess.
ATTACKS = [
    *((route, send) for route in PATHS for send in (as_user, in_own_system_text)),
    ("chat", as_raw_prompt),
]


@core
@pytest.mark.parametrize(("share", "blocks"), [("preamble", 2), ("prompt", 4)])
def test_the_system_text_is_shared_on_every_route(server, share, blocks):
    server.admin.configure(share=share)
    tenants = server.tenants(3)

    for route in PATHS:
        system, text = fresh_text(WORDS), fresh_text(WORDS)
        hits = [cached(server, key, route, system, text, tool="find_city") for key in tenants]

        assert [hit // BLOCK for hit in hits] == [0, blocks, blocks], route


def test_streams_and_choices_share_their_preamble(server):
    server.admin.configure(share="preamble")
    owner, other = server.tenants(2)
    variants = [(route, {"stream": True}) for route in PATHS]
    variants += [(route, {"stream": True, "tool": "find_city"}) for route in PATHS]
    variants += [("chat", {"n": 2}), ("chat", {"n": 2, "stream": True})]

    for route, fields in variants:
        system, text = fresh_text(WORDS), fresh_text(WORDS)
        assert server.post(PATHS[route], owner, **body(route, system, text, **fields)).is_success

        assert cached(server, other, route, system, text) == 2 * BLOCK, (route, fields)


@either_share
def test_raw_prompts_have_no_preamble(server, share, leaks):
    server.admin.configure(share=share)
    (owner, other), system = server.tenants(2), fresh_text(WORDS)

    as_raw_prompt(server, owner, "chat", system, "Hello.")

    assert cached(server, other, "chat", system, "Hello.") == (2 * BLOCK if leaks else 0)


@either_share
def test_accounts_that_guess_a_conversation_learn_nothing(server, share, leaks):
    server.admin.configure(share=share)
    victim, *accounts = server.tenants(5)

    def seen(route, send, guess_is_right):
        system, guess = fresh_text(WORDS), fresh_text(WORDS)
        cached(server, victim, route, system, guess if guess_is_right else fresh_text(WORDS))
        return [send(server, key, route, system, guess) // server.block for key in accounts]

    for attack in ATTACKS:
        assert (seen(*attack, True) != seen(*attack, False)) == leaks, attack


@either_share
def test_accounts_that_plant_a_conversation_learn_nothing(server, share, leaks):
    """They share their guess in advance, wait until it leaves the cache, and look for it again."""
    server.admin.configure(share=share)
    victim, *accounts = server.tenants(4)
    worlds = {
        (attack, guess_is_right): (fresh_text(WORDS), fresh_text(WORDS))
        for attack in ATTACKS
        for guess_is_right in (True, False)
    }
    for ((route, send), _), (system, guess) in worlds.items():
        for key in accounts:
            send(server, key, route, system, guess)
    server.admin.purge()

    def seen(attack, guess_is_right):
        (route, send), (system, guess) = attack, worlds[attack, guess_is_right]
        cached(server, victim, route, system, guess if guess_is_right else fresh_text(WORDS))
        return send(server, accounts[0], route, system, guess) // server.block

    for attack in ATTACKS:
        assert (seen(attack, True) != seen(attack, False)) == leaks, attack


@either_share
def test_conversations_cost_no_ledger_space(server, share, leaks):
    server.admin.configure(share=share)
    (tenant,), system = server.tenants(1), fresh_text(WORDS)
    names = ("ledger_blocks", "ledger_bytes")

    def costs_after(conversations):
        for _ in range(conversations):
            cached(server, tenant, "chat", system, fresh_text(WORDS))
        return [server.admin.metric(f"prefixwall_{name}") for name in names]

    before, after = costs_after(1), costs_after(5)

    assert [new > old for old, new in zip(before, after, strict=True)] == [leaks] * len(names)
