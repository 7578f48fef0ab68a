"""Small audits of real vLLM servers. benchmarks/audit_servers.py runs the full-size ones."""

import contextlib
import random

import pytest
from sqlalchemy import select

from prefixwall.audit.endpoint.client import Client, Sender, Wire
from prefixwall.audit.endpoint.discovery import discover
from prefixwall.audit.endpoint.prompts import Prompts
from prefixwall.store.tables import sightings
from testbed.fixtures import on
from testbed.servers import fresh_text
from testbed.simulated_endpoint import reuse, verdicts
from testbed.small_audits import PROMPT_TOKENS, audit, settings_for
from tests.engines.chat_bodies import chat_hit
from tests.engines.waiting import eventually


@pytest.mark.engine("stock")
def test_stock_vllm_leaks_through_its_cache_and_its_side_doors(server):
    report = audit(server, "responses", "metrics", "stored-response")
    assert verdicts(report) == {"responses": "leak", "metrics": "leak", "stored-response": "leak"}
    assert report.exit_code == 1


@pytest.mark.parametrize("accounts", [on("stock", 1), on("isolate", None)])
def test_a_pooled_guess_finds_only_a_shared_cache(server, accounts):
    report = audit(server, "pooled-guess", accounts=3)
    assert report.collusion.accounts_needed == accounts
    assert reuse(report.collusion.probes[0])["same_key"] == "seen"


@pytest.mark.engine("isolate")
def test_an_audit_leaves_nothing_to_suggest(server):
    def counted():
        with server.admin.catalogue() as catalogue, catalogue.database.reading() as connection:
            return set(connection.scalars(select(sightings.c.sender)))

    def send_and_wait(system):
        """Requests are counted in order."""
        before = counted()
        chat_hit(server, *server.tenants(1), system)
        return eventually(lambda: counted() - before)

    send_and_wait(fresh_text(70))
    before = counted()
    audit(server, "chat-system", "chat-tools", "messages-tools", "planted-preamble", accounts=3)
    send_and_wait(fresh_text(70))

    assert len(counted() - before) == 1


@pytest.mark.engine("selective")
def test_selective_fails_the_document_test(server):
    assert audit(server, "completions").exit_code == 1


@pytest.mark.parametrize("shared", [on("stock", True), on("isolate", False)])
def test_the_guess_reaches_the_cache_on_every_route(server, shared):
    settings, prompts = settings_for(server), Prompts(PROMPT_TOKENS, random.Random(0))
    victim, prober = map(Sender, settings.keys)
    with contextlib.closing(Client(settings, Wire(), print)) as client:
        # Scoring reports no cached tokens.
        routes = [r for r in discover(client, settings).routes if r.name != "generative-scoring"]
        assert {"completions", "chat-stream", "responses-tools", "messages-tools"} <= {
            route.name for route in routes
        }
        for route in routes:
            secret = prompts.prefix()
            first, guess = (
                client.ask(route, caller, prompts.starting_with(secret)).cached_tokens or 0
                for caller in (victim, prober)
            )
            assert (guess > first) == shared, route.name
