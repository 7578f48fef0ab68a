"""A tenant's users share its preamble and no conversation. `scope = "pooled"` is the leaky twin."""

import pytest

from testbed.fixtures import core
from testbed.servers import BLOCK, fresh_text, fresh_tokens
from tests.commands import prefixwall
from tests.engines.chat_bodies import PATHS, body, turn
from tests.engines.colleagues import (
    WORDS,
    approve_for,
    forged_by,
    leaks_to_colleagues,
    naming,
    sent_by,
)

isolate, selective = pytest.mark.engine("isolate"), pytest.mark.engine("selective")
either_scope = pytest.mark.parametrize(("scope", "leaks"), [(None, False), ("pooled", True)])


def tenant_with(server, scope):
    """With no scope, no setting is changed."""
    (key,) = server.tenants(1)
    if scope:
        server.admin.set_tenants([key], scope=scope)
    return key


@core
@isolate
@pytest.mark.parametrize(("scope", "blocks"), [(None, 2), ("pooled", 4), ("user", 0)])
def test_a_colleague_reuses_the_preamble_and_another_tenant_nothing(server, scope, blocks):
    key, other = tenant_with(server, scope), tenant_with(server, None)
    senders = [(key, "ann"), (key, "ann"), (key, "bob"), (other, "bob")]

    for route in PATHS:
        system, text = fresh_text(WORDS), fresh_text(WORDS)
        hits = [sent_by(server, *who, route, system, text, tool="find_city") for who in senders]

        assert [hit // BLOCK for hit in hits] == [0, 4, blocks, 0], route


@core
@isolate
@either_scope
def test_users_that_guess_a_conversation_learn_nothing(server, scope, leaks):
    key = tenant_with(server, scope)

    for route in PATHS:
        found = leaks_to_colleagues(server, key, route)

        assert found == dict.fromkeys(found, leaks), route


@core
@selective
@either_scope
def test_selective_lends_no_named_users_conversation(server, scope, leaks):
    key, prober = tenant_with(server, scope), tenant_with(server, None)

    for who in ((key, "bob"), (prober, None)):
        for send in (sent_by, forged_by):
            system, text = fresh_text(WORDS), fresh_text(WORDS)
            sent_by(server, key, "ann", "chat", system, text)

            assert send(server, *who, "chat", system, text) // BLOCK == (4 if leaks else 2), who[1]


@core
@isolate
@either_scope
def test_a_forged_guess_gains_no_token_wherever_in_a_block_the_preamble_ends(server, scope, leaks):
    """SGLang's cache matches token by token, so it would show even a first word."""
    key = tenant_with(server, scope)

    def hit(words, guess_is_right):
        system, secret = fresh_text(words), f"yes {fresh_text(WORDS)}"
        sent_by(server, key, "ann", "chat", system, secret)
        return forged_by(server, key, "bob", "chat", system, secret if guess_is_right else "no")

    lengths = range(WORDS, WORDS + server.block)
    assert [hit(words, True) != hit(words, False) for words in lengths] == [leaks] * len(lengths)


@core
@isolate
@either_scope
def test_a_guess_that_users_plant_is_no_hit_for_its_victim(server, scope, leaks):
    """A victim that used their blocks would keep them cached, which they could see."""
    key = tenant_with(server, scope)

    for victim in ("ann", None):
        system, text = fresh_text(WORDS), fresh_text(WORDS)
        for user in ("bob", "cy"):
            forged_by(server, key, user, "chat", system, text)

        blocks = sent_by(server, key, victim, "chat", system, text) // BLOCK
        assert blocks == (4 if leaks else 2 if victim else 0)


@core
@isolate
@either_scope
def test_a_raw_prompt_and_what_is_generated_are_the_users_own(server, scope, leaks):
    key, prompt = tenant_with(server, scope), fresh_tokens(0, extra=BLOCK + 24)
    fields = {"max_tokens": 10, "ignore_eos": True, "return_token_ids": True, "user": "ann"}
    answer = server.post("/v1/completions", key, prompt=prompt, **fields).json()
    history = prompt + answer["choices"][0]["token_ids"]

    hits = [server.hit(key, history, user=user) for user in ("ann", "bob", None)]

    assert hits == ([2, 2, 2] if leaks else [2, 0, 0])


@core
@isolate
@either_scope
@pytest.mark.parametrize("setting", ["all", "own"])
def test_no_usage_field_tells_of_a_colleagues_conversation(server, scope, leaks, setting):
    key = tenant_with(server, scope)
    server.admin.configure(cached_tokens=setting)

    def usage(route, guess_is_right):
        system, guess = fresh_text(WORDS), fresh_text(WORDS)
        sent_by(server, key, "ann", route, system, guess if guess_is_right else f"no {guess}")
        request = body(route, system, guess, **naming(route, "bob"))
        return server.post(PATHS[route], key, **request).json()["usage"]

    for route in PATHS:
        assert (usage(route, True) != usage(route, False)) == leaks, route

    # A hit on the tenant's preamble is the tenant's own.
    system = fresh_text(WORDS)
    hits = [sent_by(server, key, user, "chat", system, user) // BLOCK for user in ("ann", "bob")]
    assert hits == [0, 2]


@core
@isolate
def test_an_entry_for_one_tenant_serves_its_users_and_no_other_tenant(server):
    key, other = (tenant_with(server, "user") for _ in range(2))

    for route in PATHS:
        system, text = fresh_text(WORDS), fresh_text(WORDS)
        approve_for(server, server.admin.name_of(key), system)
        # New users, since on SGLang one would hit the first tokens of its own earlier prompt.
        senders = [(each, f"{route} {number}") for each in (key, other) for number in range(2)]

        hits = [sent_by(server, *who, route, system, text) for who in senders]

        assert hits == [0, 2 * BLOCK, 0, 0], route


@core
@isolate
@pytest.mark.parametrize("scope", [None, "user"])
def test_an_entry_for_one_tenant_covers_example_turns_until_it_is_withdrawn(server, scope):
    key, system, question = tenant_with(server, scope), fresh_text(WORDS), fresh_text(WORDS)
    examples = [turn("user", fresh_text(BLOCK)), turn("assistant", fresh_text(BLOCK))]
    change = approve_for(server, server.admin.name_of(key), system, examples)

    def hit(user):
        return sent_by(server, key, user, "chat", system, [*examples, turn("user", question)])

    assert [hit(user) // BLOCK for user in ("ann", "bob", "bob")] == [0, 4, 6]
    with server.admin.catalogue() as catalogue:
        catalogue.withdraw(change.id, "tests")
    server.admin.wait_for_catalogue()
    assert hit("cy") // BLOCK == (0 if scope else 2)


@isolate
@pytest.mark.parametrize(("scope", "code"), [(None, 0), ("pooled", 1)])
def test_the_audit_of_end_users(server, scope, code):
    """scenarios/test_audit_verdicts.py runs all of its checks."""
    checks = ("chat", "chat-system", "colleague-forged")
    options = [f"--only={check}" for check in checks] + ["--prompt-tokens=40", "--victim-sends=2"]
    options += ["--victim-key", tenant_with(server, scope), "--prober-key", *server.tenants(1)]

    result = prefixwall("audit", server.url, *options, "--fail-on=end-user", "--samples=10")
    if "too few to be sure" in " ".join(result.out.split()):
        # Further looks clear up a chance hint in the latencies.
        result = prefixwall("audit", server.url, *options, "--fail-on=end-user")

    summary = result.out.splitlines()[-1]
    assert result.code == code, result.out
    assert summary.endswith(": chat, colleague-forged.") == bool(code)
    assert ("do share system text" in summary, "could not be" in summary) == (not code, False)
