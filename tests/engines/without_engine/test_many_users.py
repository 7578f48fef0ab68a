"""More users take no more memory, once the bounded tables are full.

It counts the items of every container that the server or a module of PrefixWall can reach, so a
new table needs no new test, only its bound among `SMALL_BOUNDS`.
"""

import gc
import sys
import types
from collections import deque

import pytest

from prefixwall.engines import grammars
from tests.engines.without_engine.letters import text_of
from tests.engines.without_engine.senders import Gateway, chat, issuers, token_holder

USERS = 40
SMALL_BOUNDS = {
    "core.block_keys._CACHED_CIPHERS": 8,
    "reporting.probing._MAX_REMEMBERED": 8,
    "reporting.user_churn.MOST_USERS": 8,
    "suggestions.recorder.MAX_WAITING": 8,
    "tenants.authenticators.tokens.MAX_REMEMBERED_TOKENS": 8,
    "tenants.directory._CACHED_SEEDS": 8,
    "engines.renderings._ITEM_BYTES": 2**23,
}
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.FrameType)
# Background threads change these as they please.
_BUSY = ("logging", "sqlalchemy", "threading", "asyncio", "prefixwall.store")


def items_held(server):
    modules = [each for name, each in sys.modules.items() if name.startswith("prefixwall")]
    waiting, seen, items = [server, *(v for each in modules for v in vars(each).values())], {}, 0
    while waiting:
        each = waiting.pop()
        is_busy = str(type(each).__module__).startswith(_BUSY)
        if id(each) not in seen and not isinstance(each, _NOT_DATA) and not is_busy:
            seen[id(each)] = each
            items += len(each) if isinstance(each, dict | list | set | deque) else 0
            waiting += gc.get_referents(each)
    return items


@pytest.fixture
def growth(new_deployment, tmp_path, monkeypatch):
    """How many items each further user adds. Each has a system text of its own, and some a salt."""

    def measure(way, bounds, **config):
        for name, bound in bounds.items():
            monkeypatch.setattr(f"prefixwall.{name}", bound)
        config |= {"ledger_tenants": 2, "ledger_memory": "32KiB", "issuers": issuers(tmp_path)}
        server = new_deployment({"acme": {}}, ["edge"], capacity=32, **config)
        gateway = Gateway(server, acme={})
        if recorder := server.adapter.counting._recorder:
            recorder.stop()

        def held_after(users):
            for user in users:
                body = chat(text_of([user, 1, 2]), text_of([user]), f"user {user}")
                body |= {"cache_salt": str(user)} if user % 4 == 0 else {}
                if way == "token":
                    server.post(token_holder(server, "acme", body["user"]), body)
                else:
                    (server if way == "key" else gateway).post("acme", body)
            server.finish(server.adapter.counting.collect())
            server.front_end.rendered.clear()
            return items_held([server, gateway])

        full = held_after(range(USERS // 2))
        return (held_after(range(USERS // 2, USERS // 2 + USERS)) - full) / USERS

    return measure


@pytest.mark.parametrize("way", ["key", "token", "gateway"])
@pytest.mark.parametrize("policy", ["isolate", "selective"])
def test_no_table_grows_with_the_users(growth, tmp_path, way, policy):
    database = f"sqlite:///{tmp_path}/prefixwall.db"

    assert growth(way, SMALL_BOUNDS, policy=policy, database=database) < 0.1


@pytest.mark.parametrize(
    ("way", "bound"),
    [
        ("key", "core.block_keys._CACHED_CIPHERS"),
        ("key", "reporting.probing._MAX_REMEMBERED"),
        ("key", "reporting.user_churn.MOST_USERS"),
        ("key", "engines.renderings._ITEM_BYTES"),
        ("token", "tenants.authenticators.tokens.MAX_REMEMBERED_TOKENS"),
        ("gateway", "tenants.directory._CACHED_SEEDS"),
    ],
)
def test_the_same_count_finds_a_table_that_is_not_yet_full(growth, way, bound):
    others = {name: value for name, value in SMALL_BOUNDS.items() if name != bound}

    assert growth(way, others) >= 0.5


def test_all_users_grammars_and_patterns_share_one_budget(monkeypatch):
    kept = type(grammars._kept)(2**20, getsizeof=grammars._kept.getsizeof)
    monkeypatch.setattr(grammars, "_kept", kept)
    table = grammars.ScopedTable()

    for user in range(1000):
        grammars.call_in(f"user {user}", table.__setitem__, "pattern", "compiled")

    assert 0 < len(kept) <= 2**20 // grammars._EMPTY_BYTES
