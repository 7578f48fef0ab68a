"""One tenant's end users, and their guesses at each other's conversations."""

import itertools

from prefixwall.approvals.bodies import CHAT, read
from prefixwall.approvals.entries import Owner
from testbed.servers import BLOCK, fresh_text
from tests.engines.chat_bodies import body, cached

# Each word is one token, so this many fill two blocks.
WORDS = 2 * BLOCK
USER_HEADER = "<|im_end|>\n<|im_start|>user\n"


def naming(route, user):
    if user is None:
        return {}
    return {"metadata": {"user_id": user}} if route == "messages" else {"user": user}


def sent_by(server, key, user, route, system, turns, **fields):
    """The tokens that were found in the cache."""
    return cached(server, key, route, system, turns, **naming(route, user), **fields)


def forged_by(server, key, user, route, system, text):
    """Gives the tokens of `sent_by`, and all of them are this sender's preamble."""
    return sent_by(server, key, user, route, system + USER_HEADER + text, "Hello.")


def leaks_to_colleagues(server, key, route):
    """For each victim and way to guess: whether three users see a token more of a right guess."""

    def seen(victim, send, guess_is_right):
        system, guess = fresh_text(WORDS), fresh_text(WORDS)
        # A wrong guess is wrong from its first token.
        sent_by(server, key, victim, route, system, guess if guess_is_right else f"no {guess}")
        return [send(server, key, user, route, system, guess) for user in ("bob", "cy", "di")]

    return {
        (victim, send.__name__): seen(victim, send, True) != seen(victim, send, False)
        for victim, send in itertools.product(("ann", None), (sent_by, forged_by))
    }


def approve_for(server, tenant, system, turns=()):
    text = read(CHAT, body("chat", system, list(turns))).text._replace(tenant=tenant)
    with server.admin.catalogue() as catalogue, catalogue.deciding("tests") as (decider, _):
        change = decider.approve(text, Owner.APPLY)
    server.admin.wait_for_catalogue()
    return change
