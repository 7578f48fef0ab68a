"""Every edit writes exactly what it meant to, whatever the file's layout, or changes nothing."""

import itertools
import tomllib
from pathlib import Path

import pytest

from prefixwall.config import editing
from prefixwall.config.keys import Role, digest
from testbed.configs import load_deployment
from tests.commands import prefixwall

CONFIG = Path("prefixwall.toml")
A, B = (f'keys = ["{digest(key)}"]' for key in "ab")
EDGE, DEFAULTS = "[gateways.edge]\nkeys = []\n", '[defaults]\nsharing = "read"  # sign-up\n'
LAYOUTS = [
    *map(
        "".join,
        itertools.permutations([f"[tenants.a]\n{A}\n", DEFAULTS, f"[tenants.b]\n{B}\n", EDGE]),
    ),
    f"tenants = {{a = {{{A}}}, b = {{{B}}}}}\n{DEFAULTS}{EDGE}",
    f"tenants.a.{A}\nsuggest_after = 4\ntenants.b.{B}\n{DEFAULTS}{EDGE}",
    f"[tenants]\na = {{{A}}}\n{DEFAULTS}{EDGE}[tenants.b]\n{B}",
    f"[tenants]\na.{A}\nb.{B}\na.scope = 'user'\n{DEFAULTS}{EDGE}",
    f'\ufeff[tenants.a]\r\n{A}\r\n{DEFAULTS}{EDGE}[tenants."b"]\r\n{B}\r\n',
]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With no database, tenants stay in the file.
    CONFIG.write_text('policy = "isolate"\n')


def values():
    return tomllib.loads(CONFIG.read_text("utf-8-sig"))


def directory():
    return load_deployment(CONFIG).directory


def behind(gateway, name):
    return directory().behind_gateway(directory().staff(Role.GATEWAY, gateway), name)


def add(*arguments):
    result = prefixwall("keys", "add", *arguments)
    assert result.code == 0, result.err
    return result


@pytest.mark.parametrize("layout", LAYOUTS, ids=range(len(LAYOUTS)))
def test_each_command_changes_what_it_should_and_nothing_else(layout):
    CONFIG.write_text(layout, newline="")
    expected = values()

    new, second = (editing.add_key(CONFIG, name) for name in ("new.one", "b"))
    editing.revoke_keys(CONFIG, "a", Role.TENANT, None)
    for name in ("b", "team:1"):
        editing.rotate_namespace(CONFIG, name)

    written = values()
    ids = {name: table.get("id") for name, table in written["tenants"].items()}
    expected["tenants"]["new.one"] = {
        "id": ids["new.one"],
        "sharing": "read",
        "keys": [digest(new)],
    }
    expected["tenants"]["b"] = {"id": ids["b"], "keys": [digest("b"), digest(second)]}
    expected["tenants"]["a"]["keys"] = []
    assert written.pop("rotations").keys() == {"b", "team:1"}
    assert written == expected
    assert "# sign-up" in CONFIG.read_text()


def test_comments_on_the_keys_that_stay_are_kept():
    CONFIG.write_text(
        f'[tenants.a]\nkeys = [\n  "{digest("old")}",\n  "{digest("new")}",  # laptop\n]\n'
    )

    editing.revoke_keys(CONFIG, "a", Role.TENANT, digest("old"))

    assert values()["tenants"]["a"]["keys"] == [digest("new")]
    assert "# laptop" in CONFIG.read_text()


def refused(*arguments):
    before = CONFIG.read_bytes()
    result = prefixwall(*arguments)
    assert (result.code, result.out, CONFIG.read_bytes()) == (2, "", before)
    return result.err


def test_an_edit_that_would_read_back_wrong_is_not_written(monkeypatch):
    add("a")
    monkeypatch.setattr("tomlkit.dumps", lambda _: "[tenants.new]\n")

    assert "nothing was changed" in refused("keys", "add", "new")


def test_an_edit_may_not_take_the_file_past_its_size_limit(monkeypatch):
    add("a")
    monkeypatch.setattr(editing, "MAX_CONFIG_BYTES", CONFIG.stat().st_size + 20)

    assert "16 MiB" in refused("keys", "add", "new")
    assert prefixwall("keys", "revoke", "a").code == 0


def test_an_edit_does_not_replace_a_file_that_is_being_written():
    add("a")
    with CONFIG.open("a"):
        assert "another program" in refused("keys", "add", "new")


def two_gateways():
    for name in ("east", "west"):
        add(name, "--role", "gateway")
    editing.set_keys(CONFIG, defaults={"sharing": "read", "scope": "user"})


@pytest.mark.parametrize("command", [("rotate",), ("keys", "add")])
def test_two_gateways_tenants_of_one_name_stay_apart_and_keep_their_rules(command):
    two_gateways()
    before = [behind(gateway, "team:1") for gateway in ("east", "west")]

    assert prefixwall(*command, "team:1").code == 0

    after = [behind(gateway, "team:1") for gateway in ("east", "west")]
    assert after[0].namespace_seed != after[1].namespace_seed
    for old, new in zip(before, after, strict=True):
        assert (new.namespace_seed != old.namespace_seed) == (command == ("rotate",))
        assert (new.sender, new.rules) == (old.sender, old.rules)


def test_a_bound_tenant_is_reached_through_its_gateways_only_and_rotation_moves_all():
    two_gateways()
    key = add("team:1", "--gateway", "east").out.strip()
    with editing.edit(CONFIG) as (tables, _):
        tables["tenants"]["team:1"]["sharing"] = "none"
    listed, other = directory().api_keys.holder_of(key), behind("west", "team:1")

    assert behind("east", "team:1") == listed
    assert other.namespace_seed != listed.namespace_seed
    assert other.rules.sharing == "none"

    prefixwall("rotate", "team:1")
    assert not {behind(g, "team:1").namespace_seed for g in ("east", "west")} & {
        listed.namespace_seed,
        other.namespace_seed,
    }
    assert "no gateway 'north'" in refused("keys", "add", "x", "--gateway", "north")


def test_a_lone_gateway_reaches_a_new_tenant_which_keeps_the_defaults():
    add("edge", "--role", "gateway")
    editing.set_keys(CONFIG, defaults={"sharing": "read"})

    result = add("team:1")

    assert behind("edge", "team:1") == directory().api_keys.holder_of(result.out.strip())
    assert behind("edge", "team:1").rules.sharing == "read"
    assert 'sharing = "read"' in result.err


def test_a_second_gateway_brings_a_warning_about_unbound_tenants():
    add("acme")

    assert "Warning" not in add("east", "--role", "gateway").err
    assert "such as acme, can be named by any gateway" in add("west", "--role", "gateway").err
    assert "Warning" not in add("acme", "--gateway", "east").err
