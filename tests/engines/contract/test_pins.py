"""A tenant's first request hits a pinned entry, and misses its twin that is only approved."""

import time

import pytest

from prefixwall.approvals.entries import Owner
from prefixwall.approvals.text import SYSTEM, Part, Text
from prefixwall.lab.managed_server import ManagedServer
from testbed.servers import SGLANG, SPECS, fresh_text
from tests.engines.chat_bodies import chat_hit
from tests.engines.contract.test_dates import DAY_SECONDS, WORDS, on_one_day
from tests.engines.waiting import eventually


def approve_twins(admin):
    systems = fresh_text(WORDS), fresh_text(WORDS)
    with admin.catalogue() as catalogue, catalogue.deciding("test") as (decider, _):
        for system, pin in zip(systems, (True, False), strict=True):
            decider.approve(Text((Part(SYSTEM, system),)), Owner.REVIEW, pin=pin)
    return systems


def first_hits(server, systems):
    (key,) = server.tenants(1)
    return [chat_hit(server, key, system) for system in systems]


def wait_for_pin(admin):
    eventually(lambda: [*admin.status()["pins"].values()] == ["held"])


@pytest.mark.engine("dated")
def test_after_approval_a_purge_and_midnight(server):
    admin = server.admin
    systems = approve_twins(admin)
    wait_for_pin(admin)
    assert on_one_day(lambda: first_hits(server, systems)) == [2, 0]

    def after_a_purge():
        admin.purge()
        return first_hits(server, systems)

    assert on_one_day(after_a_purge) == [2, 0]

    time.sleep(DAY_SECONDS - time.time() % DAY_SECONDS)
    assert on_one_day(lambda: first_hits(server, systems)) == [2, 0]
    with admin.catalogue() as catalogue:
        eventually(lambda: [each.pin for each in catalogue.entries() if each.pin] == ["held"])


@pytest.mark.engine("dated")
def test_after_start_up(servers, engine, tmp_path):
    """It needs a server of its own. As the last test of "dated", it stops none that is needed."""
    servers.stop()
    admin = ManagedServer(tmp_path, 1)
    systems = approve_twins(admin)

    with servers.start(SPECS["sglang-isolate" if engine == SGLANG else "isolate"], admin) as server:
        assert first_hits(server, systems) == [2, 0]
