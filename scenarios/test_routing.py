"""Three replicas without kernels, behind each recipe of deploy/routers/ and the gateway."""
# ruff: noqa: B023  (each closure is called within its own turn of the loop)

import contextlib
import os
import signal
import socket
import time

import httpx
import pytest

from prefixwall import SMALL_MODEL
from testbed import routers
from testbed.fixtures import OWN
from testbed.fleets import ROUTERS, Fleet
from testbed.gateways import HTTP, wait_for
from testbed.servers import BLOCK, FLAGS, Server, fresh_text, fresh_tokens

pytestmark = [pytest.mark.engine(OWN), pytest.mark.timeout(1200)]

TENANTS = ["victim", "guesser", "bystander", "newcomer"]
CHAT = "/v1/chat/completions"
# The gateway has read an approval by then.
GATEWAY_READS_SECONDS = 3
# Enough that chance does not put them all on one replica.
CONVERSATIONS = 12
# SLOW_TOKEN of testbed/servers.py, as text, since smg takes no token ids.
SLOW_TEXT = "s"


@contextlib.contextmanager
def three_replicas(folder):
    with Fleet(folder, TENANTS) as fleet:
        fleet.start_replicas(3, [*FLAGS, "--num-gpu-blocks-override=1000"])
        yield fleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with three_replicas(tmp_path_factory.mktemp("fleet")) as fleet:
        yield fleet


@contextlib.contextmanager
def through(fleet, router, **options):
    with fleet.gateway(router, **options) as url:
        yield Server(url, SMALL_MODEL, None, None, HTTP)


def replica_of(fleet, send):
    """Which replica serves what `send` sends."""

    def counts():
        name = "vllm:prefix_cache_queries_total"
        return [replica.admin.metric(name) for replica in fleet.replicas]

    before, deadline = counts(), time.monotonic() + 10
    send()
    while (after := counts()) == before:
        assert time.monotonic() < deadline
    (number,) = [n for n, count in enumerate(after) if count != before[n]]
    return number


def is_closed(url):
    with socket.socket() as connection:
        return connection.connect_ex(("127.0.0.1", httpx.URL(url).port)) != 0


def turns(first, later):
    answered = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "Go on"}]
    return [{"role": "user", "content": first}, *answered * later]


# Each route's body for a conversation's first text and number of later turns, and where its reply
# gives the cached tokens.
ROUTES = {
    CHAT: (
        lambda first, later: {"messages": turns(first, later), "max_tokens": 1},
        lambda usage: (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0),
    ),
    "/v1/completions": (
        lambda first, later: {"prompt": first + " Go on" * later, "max_tokens": 1},
        lambda usage: (usage["prompt_tokens_details"] or {}).get("cached_tokens", 0),
    ),
    "/v1/messages": (
        lambda first, later: {"messages": turns(first, later), "max_tokens": 1},
        lambda usage: usage.get("cache_read_input_tokens") or 0,
    ),
    "/v1/responses": (
        lambda first, later: {"input": turns(first, later), "max_output_tokens": 16},
        lambda usage: usage["input_tokens_details"]["cached_tokens"],
    ),
}


@pytest.mark.parametrize("router", ROUTERS)
def test_conversations_are_spread_and_each_stays_on_its_replica(fleet, router):
    with through(fleet, router) as wall:
        for path, (body_of, cached_in) in ROUTES.items():
            hits, used = [], set()

            def send(first, later, tenant="victim", user="ann"):
                # What a router would go by, if it could.
                chosen = str(time.monotonic_ns())
                names = ("x-session-id", routers.SMG_HEADER, "x-request-id", "x-user-id")
                # One user has every conversation, so to go by this would spread none.
                body = body_of(first, later) | {"user": user}
                reply = wall.post(path, fleet.keys[tenant], dict.fromkeys(names, chosen), **body)
                assert reply.is_success, (path, reply.text)
                hits.append(cached_in(reply.json()["usage"]) >= 2 * BLOCK)

            for _ in range(CONVERSATIONS):
                first = fresh_text(3 * BLOCK)
                used.add(replica_of(fleet, lambda: send(first, 0)))
                send(first, 1)
                send(first, 2)
                send(first, 0, "guesser")
                send(first, 0, user="bob")
            assert hits == [False, True, True, False, False] * CONVERSATIONS, path
            assert len(used) > 1, path


@pytest.mark.parametrize("router", ["vllm-router", "haproxy"])
def test_a_stored_response_is_found_by_its_owner_alone(fleet, router):
    owner, other = fleet.keys["victim"], fleet.keys["guesser"]
    with through(fleet, router) as wall:

        def create(key, **fields):
            return wall.post(
                "/v1/responses", key, input=fresh_text(9), max_output_tokens=16, **fields
            )

        for _ in range(CONVERSATIONS):
            first = create(owner).json()["id"]
            second = create(owner, previous_response_id=first).raise_for_status().json()["id"]
            path = f"/v1/responses/{second}"
            assert wall.request("GET", path, owner).json()["id"] == second
            assert wall.request("GET", path, other).status_code == 404
            assert create(other, previous_response_id=second).status_code == 404

            body = {"input": "Hello", "max_output_tokens": 1900, "ignore_eos": True}
            body |= {"background": True, "prompt_cache_key": first}
            cancel = (
                f"/v1/responses/{wall.post('/v1/responses', owner, **body).json()['id']}/cancel"
            )
            assert wall.request("POST", cancel, other).status_code == 404
            assert wall.request("POST", cancel, owner).json()["status"] == "cancelled"


def test_by_prefix_tenants_meet_on_an_approved_prompt_and_not_before(fleet):
    system = {"role": "system", "content": fresh_text(5 * BLOCK)}
    with through(fleet, "haproxy", routing="prefix", env={"BALANCE_FACTOR": "150"}) as wall:

        def ask(tenant):
            messages = [system, {"role": "user", "content": fresh_text(9)}]
            reply = wall.post(CHAT, fleet.keys[tenant], messages=messages, max_tokens=1)
            return ROUTES[CHAT][1](reply.json()["usage"]) // BLOCK

        def replicas_used():
            return {replica_of(fleet, lambda: ask(name)) for name in TENANTS[:3] * 4}

        assert len(replicas_used()) > 1
        with fleet.admin.catalogue() as catalogue:

            def suggested():
                entries = catalogue.entries(with_text=True)
                return [each.id for each in entries if system["content"][:99] in "".join(each.text)]

            wait_for(suggested)
            catalogue.approve(*suggested(), "test")
        time.sleep(GATEWAY_READS_SECONDS)
        assert len(replicas_used()) == 1
        assert ask("newcomer") == 5


def send_under_uneven_load(entrance, key, prompts):
    """One long reply makes the replicas' loads differ meanwhile."""
    with contextlib.closing(slow_stream(entrance, key)):
        for prompt in prompts:
            entrance.hit(key, prompt)
    time.sleep(1)


def replicas_of(fleet, entrance, key, prompts):
    return [replica_of(fleet, lambda: entrance.hit(key, prompt)) for prompt in prompts]


def guessers_replicas(fleet, new_entrance, new_prompt=lambda: fresh_tokens(3)):
    """Where the same guesses go in two worlds: the victim has sent them, or other prompts.

    `new_entrance` starts a router with no memory, and gives it with the two tenants' keys.
    """
    guesses, worlds = [new_prompt() for _ in range(CONVERSATIONS)], []
    for guesses_are_right in (True, False):
        with new_entrance() as (entrance, (victim, guesser)):
            sent = guesses if guesses_are_right else [new_prompt() for _ in guesses]
            send_under_uneven_load(entrance, victim, sent)
            worlds.append(replicas_of(fleet, entrance, guesser, guesses))
    return worlds


@pytest.mark.parametrize("router", ROUTERS)
def test_where_a_request_goes_does_not_depend_on_anothers_text(fleet, router):
    @contextlib.contextmanager
    def new_entrance():
        with through(fleet, router) as wall:
            yield wall, (fleet.keys["victim"], fleet.keys["guesser"])

    as_text = {"new_prompt": lambda: fresh_text(3 * BLOCK)} if router == "smg" else {}
    right, wrong = guessers_replicas(fleet, new_entrance, **as_text)
    assert right == wrong
    assert len(set(right)) > 1


def test_under_routing_by_text_it_does(fleet):
    """vllm-router's default policy, with tenants that hold keys to the replicas themselves."""
    victim, guesser = fleet.add_tenants_to_replicas(["direct-victim", "direct-guesser"])
    secrets, others = ([fresh_tokens(3) for _ in range(CONVERSATIONS)] for _ in range(2))

    # One router for both kinds of guess, since two starts need not break ties alike.
    with routers.vllm_router(fleet.folder, fleet.urls, "cache_aware") as router:
        entrance = Server(router.url, SMALL_MODEL, None, None, HTTP)
        send_under_uneven_load(entrance, victim, secrets)
        right, wrong = (replicas_of(fleet, entrance, guesser, each) for each in (secrets, others))

    # A right guess follows the victim's prompt. The others go to the first idle replica.
    assert len(set(wrong)) == 1
    assert set(wrong).isdisjoint(right)


def slow_stream(entrance, key, **fields):
    body = {"prompt": SLOW_TEXT, "max_tokens": 50, "ignore_eos": True, "stream": True}
    request = HTTP.build_request(
        "POST",
        f"{entrance.url}/v1/completions",
        json=body | {"model": SMALL_MODEL} | fields,
        headers={"authorization": f"Bearer {key}"},
    )
    return HTTP.send(request, stream=True).raise_for_status()


def completes(stream):
    """smg sends [DONE] after a broken stream too."""
    with contextlib.closing(stream), contextlib.suppress(httpx.HTTPError):
        return '"finish_reason":"length"' in stream.read().decode()
    return False


@pytest.mark.parametrize("router", ROUTERS)
def test_losing_a_replica_loses_only_its_own_streams(tmp_path, router):
    with three_replicas(tmp_path) as fleet, through(fleet, router) as wall:
        key = fleet.keys["victim"]
        prompts = {f"chat-{number}": fresh_text(2 * BLOCK + 9) for number in range(24)}

        def hit(name):
            return wall.hit(key, prompts[name], prompt_cache_key=name)

        homes = {name: replica_of(fleet, lambda: hit(name)) for name in prompts}
        doomed = homes["chat-0"]
        survives = {name: home != doomed for name, home in homes.items()}
        assert any(survives.values())

        streams = {name: slow_stream(wall, key, prompt_cache_key=name) for name in prompts}
        os.killpg(fleet.processes[doomed].pid, signal.SIGKILL)
        # A request that the replica takes in as it dies would be one of its own streams. Its forked
        # engine holds the port too, and may outlive it by a moment.
        wait_for(lambda: is_closed(fleet.replicas[doomed].url))
        # At once, before the router has noticed.
        assert hit("chat-0") == 0
        assert {name: completes(stream) for name, stream in streams.items()} == survives

        # The others kept their replicas. The lost one's conversations settle on new ones.
        del survives["chat-0"]
        assert {name: hit(name) == 2 for name in survives} == survives
        assert {hit(name) for name in survives} == {2}
