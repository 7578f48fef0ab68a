"""SGLang's cache matches token by token. Across tenants, a hit must be whole granted blocks."""

import json

import pytest

from testbed.fixtures import core, on
from testbed.servers import fresh_tokens
from tests.engines.publishing import publish

BLOCK = 16
TEMPLATE = 2 * BLOCK


def tokens(count):
    return fresh_tokens(0, extra=count)


def parting(prompt, at):
    """As long as `prompt`, and equal to it for exactly `at` tokens."""
    return prompt[:at] + [token + 1 for token in prompt[at:]]


def whole_blocks(count):
    return count - count % BLOCK


@core
@pytest.mark.parametrize(
    ("publishes", "hits"),
    [
        on("sglang-stock", False, [99, 99, 64]),
        on("sglang-isolate", True, [99, 64, 64]),
    ],
)
def test_an_own_repeat_a_right_guess_and_a_wrong_one(server, tmp_path, publishes, hits):
    (owner, right, wrong), secret = server.tenants(3), tokens(100)
    if publishes:
        (file := tmp_path / "public.json").write_text(json.dumps({"prompt": secret[:64]}))
        server.admin.configure(publish=[str(file)])
    server.hit(owner, secret)

    seen = map(server.hit_tokens, [owner, right, wrong], [secret, secret, parting(secret, 64)])

    assert list(seen) == hits


@pytest.mark.parametrize(
    ("publishes", "hit_for"),
    [
        on("sglang-stock", False, lambda right: TEMPLATE + right),
        on("sglang-open", False, lambda right: TEMPLATE + right),
        on("sglang-selective", False, lambda right: TEMPLATE + whole_blocks(right)),
        on("sglang-isolate", True, lambda right: TEMPLATE),
        on("sglang-isolate", False, lambda right: 0),
    ],
)
def test_the_hit_of_a_guess_for_each_number_of_right_tokens(server, publishes, hit_for):
    (victim, prober), hits = server.tenants(2), {}

    for right in range(2 * BLOCK + 2):
        secret = tokens(TEMPLATE + 3 * BLOCK)
        if publishes:
            publish(server, prompt=secret[:TEMPLATE])
        server.hit(victim, secret)
        guess = secret[: TEMPLATE + right] + [50] * (3 * BLOCK - right)
        hits[right] = server.hit_tokens(prober, guess)

    assert hits == {right: hit_for(right) for right in hits}


@core
@pytest.mark.parametrize(
    ("lends", "hit_for"),
    [
        on("sglang-stock", False, lambda common: common),
        on("sglang-selective", True, whole_blocks),
    ],
)
def test_a_borrower_cannot_see_where_the_lenders_secret_leaves_an_evicted_prefix(
    server, lends, hit_for
):
    """The shared prefix is kept in the lender's namespace, beside the lender's other prompts."""
    (lender, borrower), hits = server.tenants(2), {}

    for common in (1, BLOCK - 1, BLOCK, BLOCK + 1, BLOCK + 7, 2 * BLOCK - 1, 3 * BLOCK - 1):
        prefix = tokens(3 * BLOCK + 1)
        if lends:
            server.hit(lender, prefix)
            server.admin.purge()
        server.hit(lender, parting(prefix, common))
        hits[common] = server.hit_tokens(borrower, prefix)

    assert hits == {common: hit_for(common) for common in hits}


@core
@pytest.mark.parametrize("leaks", [on("sglang-stock", True), on("sglang-isolate", False)])
def test_a_second_turn_after_a_public_prefix_reuses_generated_tokens_for_its_owner(server, leaks):
    (owner, prober), prefix = server.tenants(2), tokens(TEMPLATE)
    if not leaks:
        publish(server, prompt=prefix)
    first_turn, fields = prefix + tokens(5), {"ignore_eos": True, "return_token_ids": True}
    answer = server.post("/v1/completions", owner, prompt=first_turn, max_tokens=20, **fields)
    history = first_turn + answer.json()["choices"][0]["token_ids"]

    hits = [server.hit_tokens(key, history + tokens(5)) for key in (owner, prober)]

    # The first turn never put its last generated token through the model. The second does.
    assert hits == [len(history) - 1, len(history) if leaks else TEMPLATE]
