"""`replay --config`."""

import contextlib
import json
import sqlite3
from pathlib import Path

import pytest

from tests.commands import prefixwall

# Each of four tenants sends the same two blocks twice.
TWICE = [{"tenant": tenant, "hash_ids": [1, 2], "preamble_blocks": 1} for tenant in "abcd" * 2]


@pytest.fixture
def hits(planned, tmp_path):
    def run(config, records=TWICE, *options):
        path = tmp_path / "prefixwall.toml"
        if config is not None:
            path.write_text(config)
        policies = planned(records, "--config", path, *options)["policies"]
        return policies["isolate"]["hit_blocks"], policies["selective"]["hit_blocks"]

    return run


def tables(names, rules):
    return "".join(f"[tenants.{name}]\n{rules}\n" for name in names)


@pytest.mark.parametrize(
    ("config", "isolate_and_selective"),
    [
        ("", (8, 14)),
        (tables("abcd", 'sharing = "none"'), (8, 8)),
        ('[defaults]\nsharing = "read"', (8, 8)),
        ('[defaults]\nsharing = "read"\n' + tables("a", ""), (8, 14)),
        (tables("abcd", 'group = "one"'), (14, 14)),
        (tables([f'"team:{name}"' for name in "abcd"], 'sharing = "none"'), (8, 8)),
        (tables("abc", 'group = "one"'), (12, 14)),
        ('[defaults]\nscope = "request"', (0, 0)),
        ('share = "preamble"', (8, 11)),
    ],
)
def test_tenants_rules_count(hits, config, isolate_and_selective):
    assert hits(config) == isolate_and_selective


def test_the_flag_overrules_the_configs_share(hits):
    assert hits('share = "preamble"', TWICE, "--share", "prompt") == (8, 14)


def test_end_users_and_salts_divide_a_tenant(hits):
    def sent(**fields):
        return {"tenant": "a", "prompt": list(range(9)), **fields}

    users, salts = [sent(user=name) for name in "xyx"], [sent(cache_salt=name) for name in "xyx"]

    assert hits('[defaults]\nscope = "pooled"', users)[0] == 4
    assert hits("", users)[0] == 2
    assert hits('[defaults]\nscope = "user"', users)[0] == 2
    assert hits("", salts)[0] == 2
    assert hits('client_salt = "ignore"', salts)[0] == 4


def test_tenants_in_the_database_count_and_a_lost_database_is_named(hits, tmp_path):
    config = tmp_path / "prefixwall.toml"
    prefixwall("init", "--config", config)
    for name in "abcd":
        assert prefixwall("keys", "add", name, "--group", "one", "--config", config).code == 0

    assert hits(None)[0] == 14

    (tmp_path / "prefixwall.db").unlink()
    result = prefixwall("replay", tmp_path / "records.jsonl", "--config", config)
    assert (result.code, "names no database" in result.err) == (2, True)


@pytest.mark.parametrize(("version", "listed"), [(1, 0), (2, 1), (3, 1)])
def test_a_database_of_any_format_gives_its_tenants_and_stays_as_it_is(tmp_path, version, listed):
    config, database, trace = (tmp_path / name for name in ("c.toml", "old.db", "trace"))
    dump = Path(__file__).parents[1] / "formats" / f"database-{version}" / "sqlite.sql"
    with contextlib.closing(sqlite3.connect(database)) as connection:
        connection.executescript(dump.read_text())
    before = database.read_bytes()
    config.write_text('database = "sqlite:///old.db"')
    trace.write_text(json.dumps({"tenant": "acme", "hash_ids": [1]}))

    result = prefixwall("replay", trace, "--config", config)

    assert f"lists {listed} of the trace's 1 tenants" in result.err
    assert database.read_bytes() == before


def test_a_published_prompt_is_shared_with_all_but_those_who_share_nothing(hits, tmp_path):
    (tmp_path / "public.json").write_text(json.dumps({"prompt": list(range(8))}))
    records = [{"tenant": tenant, "model": "m", "prompt": list(range(13))} for tenant in "ab"]
    config = 'publish = ["public.json"]\n'

    assert hits(config, records)[0] == 4
    assert hits(config + tables("a", 'sharing = "none"'), records)[0] == 2
