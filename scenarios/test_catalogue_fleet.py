"""Two replicas of real vLLM, without kernels, whose only link is one real PostgreSQL."""

import contextlib
import json
import secrets
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import pytest

from prefixwall import SMALL_MODEL
from prefixwall.config.editing import set_keys
from prefixwall.config.keys import Role
from prefixwall.lab.local_server import serve_command
from prefixwall.lab.managed_server import ManagedServer
from testbed.configs import add_key
from testbed.fixtures import OWN
from testbed.servers import BLOCK, FLAGS, NO_KERNELS, fresh_text, fresh_tokens, running
from tests.commands import prefixwall

pytestmark = pytest.mark.engine(OWN)

REACH_SECONDS = 2
# Far below the shortest wait for the database, which is 5 s.
SLOWEST_REPLY_SECONDS = 1
# Of `new_preamble`.
BLOCKS = 2
UP = "prefixwall_catalogue_up"


class Fleet:
    """Each replica has a folder with its own copy of the config and the secret."""

    def __init__(self, folder, database):
        self.folder, self.config = folder, folder / "prefixwall.toml"
        self.operate("init", "--database", database)
        self._admin = ManagedServer(folder, 300)
        self._unused = iter(self._admin.tenant_keys)
        self.publisher = add_key(self.config, "docs", Role.PUBLISHER)
        set_keys(self.config, usage_log="usage.jsonl")
        self.replicas, self._running = [None, None], [contextlib.ExitStack() for _ in range(2)]

    def start(self, number, secret=None):
        self.stop(number)
        folder = self.folder / f"replica-{time.monotonic_ns()}-{number}"
        folder.mkdir()
        for name in ("prefixwall.toml", "prefixwall.secret"):
            shutil.copy(self.folder / name, folder)
        if secret:
            (folder / "prefixwall.secret").write_text(secret)
        admin = copy(self._admin)
        admin.config = folder / "prefixwall.toml"
        flags = [*FLAGS, "--no-async-scheduling", "--disable-hybrid-kv-cache-manager"]
        replica = running(serve_command(SMALL_MODEL, flags, admin.config), admin, env=NO_KERNELS)
        self.replicas[number] = self._running[number].enter_context(replica)

    def start_both(self):
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.start, range(2)))

    def stop(self, number):
        self._running[number].close()

    def new_tenant(self):
        return next(self._unused)

    def operate(self, *arguments):
        result = prefixwall(*arguments, "--config", self.config)
        assert result.code == 0, result.err
        return result.out

    def entries(self):
        return {each["id"]: each for each in json.loads(self.operate("prefixes", "list", "--json"))}

    def suggest(self, preamble):
        """Neither replica sees enough senders by itself."""
        before = self.entries().keys()
        for number in (0, 1, 0):
            assert chat_hit(self.replicas[number], self.new_tenant(), preamble) == 0
        (entry,) = eventually(lambda: self.entries().keys() - before)
        return entry

    def approved(self, preamble):
        entry = self.suggest(preamble)
        self.decide("approve", entry)
        return entry

    def decide(self, action, entry):
        """Returns when the time is up in which a decision must reach every replica."""
        self.operate("prefixes", action, entry)
        time.sleep(REACH_SECONDS)

    def shared_blocks(self, preamble, earlier_senders=1):
        """On each replica, what a tenant finds of a preamble that only others have sent."""
        return [
            [chat_hit(each, self.new_tenant(), preamble) for _ in range(earlier_senders + 1)][-1]
            for each in self.replicas
        ]

    def metric(self, name):
        return [replica.admin.metric(name) for replica in self.replicas]

    @contextlib.contextmanager
    def under_selective(self):
        for replica in self.replicas:
            replica.admin.configure(policy="selective")
        try:
            yield
        finally:
            for replica in self.replicas:
                replica.admin.configure(policy="isolate")


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, postgresql, servers):
    servers.stop()
    fleet = Fleet(tmp_path_factory.mktemp("fleet"), postgresql.new_database())
    with contextlib.ExitStack() as stack:
        for number in range(2):
            stack.callback(fleet.stop, number)
        fleet.start_both()
        yield fleet


def new_preamble():
    """Its first block is like no other's."""
    return f"{secrets.randbelow(10**6):06} {fresh_text(64)}"


def chat_hit(replica, key, system):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": "Why?"}]
    response = replica.post("/v1/chat/completions", key, messages=messages, max_tokens=1)
    assert response.is_success, response.text
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"] // BLOCK


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def usage_line(replica, key):
    def lines():
        text = replica.admin.config.with_name("usage.jsonl").read_text()
        records = map(json.loads, text.split("\n")[:-1])
        return [record for record in records if record["tenant"] == replica.admin.name_of(key)]

    return eventually(lines)[-1]


def test_senders_on_both_replicas_make_one_suggestion(fleet):
    preamble, before = new_preamble(), fleet.entries().keys()
    entry = fleet.suggest(preamble)
    assert fleet.shared_blocks(preamble) == [0, 0]

    eventually(lambda: fleet.entries()[entry]["tenants"] == 7)
    (listed,) = (each for id, each in fleet.entries().items() if id not in before)
    assert (listed["state"], listed["tokens"]) == ("suggested", BLOCKS * BLOCK)


def test_an_approval_and_a_withdrawal_reach_both_in_time(fleet):
    entry = fleet.approved(preamble := new_preamble())
    assert fleet.shared_blocks(preamble) == [BLOCKS, BLOCKS]

    fleet.decide("withdraw", entry)
    assert fleet.shared_blocks(preamble, earlier_senders=0) == [0, 0]


def test_a_denial_reaches_both_in_time_and_stops_selective(fleet):
    entry = fleet.suggest(preamble := new_preamble())
    with fleet.under_selective():
        assert fleet.shared_blocks(preamble) == [BLOCKS, BLOCKS]

        fleet.decide("deny", entry)
        assert fleet.shared_blocks(preamble, earlier_senders=0) == [0, 0]
    fleet.decide("withdraw", entry)


def test_usage_lines_name_the_entry(fleet):
    entry = fleet.approved(preamble := new_preamble())
    fleet.shared_blocks(preamble)
    for replica in fleet.replicas:
        user, bystander = fleet.new_tenant(), fleet.new_tenant()
        chat_hit(replica, user, preamble)
        chat_hit(replica, bystander, new_preamble())
        assert usage_line(replica, user)["prefix"] == entry
        assert "prefix" not in usage_line(replica, bystander)


def test_what_is_published_through_one_is_public_on_the_other(fleet, tmp_path):
    (first, second), prompt = fleet.replicas, fresh_tokens(2)
    (file := tmp_path / "public.json").write_text(json.dumps({"prompt": prompt}))

    def through(replica, command):
        result = prefixwall(command, file, "--url", replica.url, "--key", fleet.publisher)
        assert result.code == 0, result.err
        time.sleep(REACH_SECONDS)

    assert [second.hit(fleet.new_tenant(), prompt) for _ in range(2)] == [0, 0]
    through(first, "publish")
    assert [second.hit(fleet.new_tenant(), prompt) for _ in range(2)] == [0, 2]
    assert first.hit(fleet.new_tenant(), prompt) == 2
    through(second, "unpublish")
    assert [replica.hit(fleet.new_tenant(), prompt) for replica in fleet.replicas] == [0, 0]


@pytest.mark.parametrize("fault", ["stopped", "frozen"])
def test_replicas_serve_through_an_outage_and_recover(fleet, postgresql, fault):
    entry = fleet.approved(preamble := new_preamble())
    assert fleet.shared_blocks(preamble) == [BLOCKS, BLOCKS]
    assert fleet.metric(UP) == [1, 1]
    user, slowest = fleet.new_tenant(), 0

    def serve_and_see_outage():
        nonlocal slowest
        for replica in fleet.replicas:
            # The second is new, so that the replica also has something to write.
            for system, blocks in ((preamble, BLOCKS), (new_preamble(), 0)):
                started = time.monotonic()
                assert chat_hit(replica, user, system) == blocks
                slowest = max(slowest, time.monotonic() - started)
        return min(fleet.metric("prefixwall_catalogue_age_seconds")) > 7

    with getattr(postgresql, fault)():
        eventually(serve_and_see_outage)
        assert slowest < SLOWEST_REPLY_SECONDS
        assert fleet.shared_blocks(preamble, earlier_senders=0) == [BLOCKS, BLOCKS]
        assert fleet.metric(UP) == [0, 0]

    eventually(lambda: fleet.metric(UP) == [1, 1])
    fleet.decide("withdraw", entry)
    assert fleet.shared_blocks(preamble, earlier_senders=0) == [0, 0]
    suggestion = fleet.suggest(new_preamble())
    assert fleet.entries()[suggestion]["tenants"] == 3


def test_decisions_outlast_a_restart_and_a_change_of_policy(fleet):
    approved, denied, undecided = (new_preamble() for _ in range(3))
    fleet.approved(approved)
    fleet.decide("deny", denial := fleet.suggest(denied))
    suggestion = fleet.suggest(undecided)

    fleet.start_both()
    assert fleet.entries()[suggestion]["state"] == "suggested"
    assert fleet.shared_blocks(approved) == [BLOCKS, BLOCKS]
    with fleet.under_selective():
        assert fleet.shared_blocks(approved) == [BLOCKS, BLOCKS]
        assert fleet.shared_blocks(denied) == [0, 0]
        assert fleet.shared_blocks(undecided) == [0, 0]
        fleet.decide("withdraw", denial)
        assert fleet.shared_blocks(undecided) == [BLOCKS, BLOCKS]
    assert fleet.shared_blocks(approved) == [BLOCKS, BLOCKS]


def test_a_replica_with_another_secret_is_told_so_and_shares_nothing(fleet):
    """The last test, since it leaves that replica running."""
    fleet.approved(preamble := new_preamble())
    fleet.start(1, secret=secrets.token_hex(32))
    stranger = fleet.replicas[1]

    assert "different secret" in stranger.log.read_text()
    assert "different secret" in stranger.admin.status()["catalogue"]["fault"]
    assert fleet.metric("prefixwall_catalogue_halted") == [0, 1]
    assert fleet.shared_blocks(preamble) == [BLOCKS, 0]
    with fleet.under_selective():
        assert fleet.shared_blocks(new_preamble()) == [BLOCKS, 0]
