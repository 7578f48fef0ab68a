"""The SafeKV baseline's rules, with bytes for tokens and a classifier that looks for one word."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixwall.core.rule import Namespace, Requester, Sharing
from prefixwall.lab.cache_model import CacheModel
from prefixwall.lab.safekv.rules import MONITOR_HITS, SafeKV
from prefixwall.lab.strategies import chain

BLOCK = 4
SYSTEM = "sys1sys2"


class Server:
    def __init__(self, flags="NAME", **options):
        self.flags, self.read = flags, []
        self.rules = SafeKV(self, lambda tokens: bytes(tokens).decode(), **options)
        self.cache = CacheModel(None)

    def first_finding(self, text, start, stop):
        self.read.append(text[start:stop])
        found = re.finditer(self.flags, text)
        return next((m.start() for m in found if m.start() < stop and m.end() > start), None)

    def serve(self, tenant, text, user="", sharing=Sharing.FULL):
        requester = Requester(Namespace(f"{tenant}/{user}".encode()), tenant.encode(), sharing)
        keys = chain(text[stop - BLOCK : stop] for stop in range(BLOCK, len(text) + 1, BLOCK))
        placement = self.rules.place(requester, keys, text.encode(), BLOCK)
        return self.cache.serve(requester.sender, keys, placement)

    def hits(self, *request, **options):
        return self.serve(*request, **options).blocks


@pytest.mark.parametrize(("secret", "seen"), [("NAME", 0), ("4200", 4)])
def test_only_what_the_classifier_misses_reaches_another_tenant(secret, seen):
    server, prompt = Server(), SYSTEM + secret + "tail"

    assert [server.hits(tenant, prompt) for tenant in "abca"] == [0, seen, seen, 4]


def test_a_later_request_frees_the_clean_start_of_a_private_node():
    server = Server()
    server.hits("a", SYSTEM + "NAMEtail")

    # It is private until classified, and that happens after the request that splits it.
    assert server.hits("b", SYSTEM + "ask1") == 0
    assert server.hits("c", SYSTEM + "ask1") == 3
    assert server.hits("d", SYSTEM + "NAMEtail") == 2


def test_sharing_a_node_does_not_cost_its_sender_the_copy_it_has():
    server = Server()
    server.hits("a", SYSTEM + "NAME")

    assert [server.hits("a", SYSTEM + end) for end in ("ask1", "ask2", "NAME")] == [2, 2, 3]


def test_children_of_private_text_are_private_and_are_not_read():
    server = Server()
    server.hits("a", "NAME")
    server.hits("a", "NAMEmore")

    assert (server.hits("b", "NAMEmore"), server.read) == (0, ["NAME"])


def test_only_new_text_is_read():
    server = Server()
    for tenant, end in [("a", "ask1"), ("b", "ask2"), ("c", "ask2"), ("a", "ask1more")]:
        server.hits(tenant, SYSTEM + end)

    assert server.read == [SYSTEM + "ask1", "ask2", "more"]


@pytest.mark.parametrize(
    ("earlier", "prompt", "seen"),
    [
        # The name runs on into the last, partial block.
        ([], "sys1..NAME", 0),
        # It starts in a node that was clean when it was read.
        (["sys1..NA"], "sys1..NAME..", 2),
        # A split cuts it, and the half that is left would pass.
        (["sys1..NAME..", "sys1..NAIL.."], "sys1..NAME..", 0),
        # It lies wholly in the partial block, which is never cached.
        ([], "sys1sys2NAM", 2),
    ],
)
def test_a_name_across_the_edge_of_a_node_is_found(earlier, prompt, seen):
    server = Server(flags="NAME?")
    for text in [*earlier, prompt]:
        server.hits("a", text)

    assert server.hits("b", prompt) == seen


@pytest.mark.parametrize(("reopens", "later"), [(True, 2), (False, 0)])
def test_the_monitor_closes_a_node_with_one_creator(reopens, later):
    server = Server(reopens=reopens)
    server.hits("owner", SYSTEM)

    hits = [server.hits(f"tenant {number}", SYSTEM) for number in range(MONITOR_HITS + 3)]

    assert hits == [2] * MONITOR_HITS + [0, later, later]
    assert server.hits("owner", SYSTEM) == 2


@pytest.mark.parametrize("reopens", [True, False])
def test_the_monitor_leaves_a_node_that_two_tenants_created(reopens):
    server = Server(reopens=reopens)
    server.hits("a", SYSTEM + "NAME")
    server.hits("b", SYSTEM + "ask1")

    assert {server.hits(f"tenant {number}", SYSTEM) for number in range(3 * MONITOR_HITS)} == {2}


def test_a_tenants_own_users_are_neither_foreign_hits_nor_second_creators():
    server = Server()
    server.hits("a", SYSTEM + "NAME")
    for user in range(2 * MONITOR_HITS):
        server.hits("a", SYSTEM, user=str(user))

    hits = [server.hits(f"tenant {number}", SYSTEM) for number in range(MONITOR_HITS + 1)]

    assert hits == [2] * MONITOR_HITS + [0]


def test_a_tenant_that_shares_nothing_neither_gives_nor_takes():
    server = Server()
    server.hits("a", SYSTEM, sharing=Sharing.NONE)

    assert server.hits("b", SYSTEM) == 0
    assert server.hits("c", SYSTEM, sharing=Sharing.NONE) == 0
    assert server.hits("d", SYSTEM) == 2


blocks = st.lists(st.sampled_from(["aaaa", "bbbb", "NAME"]), max_size=5)


@given(st.lists(st.tuples(st.sampled_from("abc"), blocks), max_size=30))
def test_no_order_of_requests_shares_flagged_text_or_what_follows_it(requests):
    server = Server()
    for tenant, prompt in requests:
        clean = [*prompt, "NAME"].index("NAME")
        assert server.serve(tenant, "".join(prompt)).between_tenants <= clean
