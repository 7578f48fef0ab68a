"""`keys`, `rotate` and `purge` with a database, against a process that follows it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from prefixwall.config import editing
from prefixwall.config.editing import edit
from prefixwall.config.keys import digest, key_id, new_key
from prefixwall.config.reading import load_config
from prefixwall.store import presence
from prefixwall.store.tables import replicas
from prefixwall.tenants.stored.importing import import_tenants
from prefixwall.tenants.stored.registry import ConflictError, TenantRegistry
from testbed.configs import add_key
from testbed.gateways import wait_for
from tests.commands import prefixwall


def test_a_key_works_from_when_it_is_printed_until_it_is_revoked(site):
    text = site.path.read_text()
    first, second = site.add("acme", "--sharing", "READ", "--scope", "user"), site.add("acme")

    assert site.holder(first) == site.holder(second)
    assert (site.holder(first).rules.sharing, site.holder(first).rules.scope) == ("read", "user")
    assert f"tenant\tacme\t{key_id(digest(second))}" in site.run("keys", "list").out

    assert site.run("keys", "revoke", "acme", "--id", key_id(digest(first))).code == 0
    assert (site.holder(first), site.holder(second).name) == (None, "acme")
    confirmation = "In force on every replica of this database (1)"
    assert confirmation in site.run("keys", "revoke", "acme").err
    assert site.holder(second) is None
    assert site.path.read_text() == text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("keys", "add", "a b"), "not a valid name"),
        (("keys", "add", "a\0"), "not a valid name"),
        (("keys", "add", "new", "--group", "a b"), "not a valid name"),
        (("keys", "add", "new", "--gateway", "absent"), "no gateway"),
        (("keys", "add", "new", "--group", "filed"), "in both places"),
        (("keys", "add", "new", "--group", "team", "--sharing", "none"), "has one cache"),
        (("keys", "add", "new", "--role", "operator", "--scope", "user"), "Only a tenant"),
        (("keys", "revoke", "absent"), "No tenant"),
        (("keys", "revoke", "acme", "--id", "zz"), "matches 0"),
        (("keys", "list", "absent"), "no holder"),
        (("rotate", "absent"), "no tenant"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(new_site, arguments, cause):
    site = new_site(tenants={"old": {"group": "filed"}})
    site.add("acme", "--group", "team")
    before = site.run("keys", "list").out

    result = site.run(*arguments)

    assert (result.code, result.out, cause in result.err) == (2, "", True), result.err
    assert (site.run("keys", "list").out, site.stored.revision) == (before, 1)


def test_the_flags_work_without_a_database(new_site):
    site = new_site()
    site.configure(database=None)
    site.add("acme", "--sharing", "none", "--scope", "user", "--group", "team")
    table = load_config(site.path).tenants["acme"]
    assert (table.sharing, table.scope, table.group) == ("none", "user", "team")


def test_a_group_has_one_cache_that_no_former_member_reaches(site):
    for name in "abc":
        site.add(name, "--group", "team")
    seen = {site.namespace(name) for name in "abc"}
    assert len(seen) == 1

    with site.changing() as registry:
        registry.change("c", {"group": None})
    assert site.namespace("a") == site.namespace("b")
    seen |= {site.namespace("a"), site.namespace("c")}
    site.run("rotate", "a")
    seen.add(site.namespace("b"))
    with site.changing() as registry:
        registry.remove("b")
    assert len(seen | {site.namespace("a")}) == 5


def test_rotation_and_a_reused_name_inherit_nothing(new_site):
    site = new_site(gateways=["edge"])
    seen = [site.namespace("acme", "edge")]
    for step in (("rotate", "acme"), ("keys", "add", "acme"), ("rotate", "acme")):
        assert site.run(*step).code == 0
        seen.append(site.namespace("acme", "edge"))
    with site.changing() as registry:
        registry.remove("acme")
    seen.append(site.namespace("acme", "edge"))
    site.add("acme")
    assert len({*seen, site.namespace("acme")}) == 6


def test_the_file_takes_precedence_and_a_revocation_reaches_both(new_site):
    site = new_site()
    stored_key = site.add("acme")
    add_key(site.path, "acme")
    filed_key = site.add("acme")
    assert (site.holder(stored_key), site.holder(filed_key).name) == (None, "acme")

    assert site.run("keys", "revoke", "acme").code == 0
    with site.editing() as values:
        del values["tenants"]["acme"]
    assert [site.holder(stored_key), site.holder(filed_key)] == [None, None]


def test_a_replica_whose_own_file_overrules_a_revocation_says_so(new_site):
    site = new_site()
    key, config = site.add("acme"), load_config(site.path)
    with site.editing() as values:
        values["tenants"]["acme"] = {"keys": [digest(key)]}

    registry = TenantRegistry(site.database, config, "test")
    registry.revoke("acme", None)

    assert site.holder(key)
    assert "its config file lists the tenant" in str(registry.confirm())


def test_a_silent_replica_is_named_and_no_success_is_reported(new_site):
    site = new_site()
    key = site.add("acme")
    with site.database.writing() as connection:
        row = {"name": "server lost:1", "has_cache": True, "last_seen": time.time() - 60}
        connection.execute(replicas.insert().values(**row, **presence.Progress()._asdict()))

    for command in (("keys", "revoke", "acme"), ("rotate", "acme"), ("purge",)):
        result = site.run(*command)
        assert (result.code, "server lost:1, last heard 6" in result.err) == (2, True)
    assert site.holder(key) is None
    assert site.holder(site.add("acme"))


def test_a_purge_with_no_server_fails(new_site):
    assert "Nothing was purged" in new_site().run("purge").err


def test_a_replica_that_stops_is_not_waited_for(new_site):
    site = new_site()
    site.add("acme")
    site.live.close()
    assert "No server or gateway is running" in site.run("keys", "revoke", "acme").err


def test_changes_made_at_once_all_land(site):
    def add(number):
        registry = TenantRegistry(site.database, site.live.current.config, "test")
        registry.add_key(f"t{number % 4}", digest(key := new_key()), {"group": "team"}, {})
        return key

    with ThreadPoolExecutor(6) as pool:
        keys = list(pool.map(add, range(24)))

    wait_for(lambda: site.stored.revision == 24)
    assert len({site.holder(key).namespace_seed for key in keys}) == 1


TABLES = {
    "plain": {},
    "strict": {"sharing": "none", "scope": "user", "client_salt": "ignore", "gateways": []},
    "left": {"group": "team", "share": "preamble"},
    "right": {"group": "team"},
}


def test_an_import_keeps_keys_rules_and_namespaces(new_site, database_url):
    site = new_site(database_url, tenants=TABLES, gateways=["edge"])
    keys = {name: site.add(name) for name in TABLES} | {"by-hand": "typed by hand"}
    with site.editing() as values:
        values["tenants"]["by-hand"] = {"keys": [digest("typed by hand")]}
    site.run("rotate", "strict")

    def state():
        holders = {name: site.holder(key) for name, key in keys.items()}
        rules = {n: each.rules.model_dump(exclude={"id", "keys"}) for n, each in holders.items()}
        seeds = [site.namespace(name) for name in ("plain", "by-hand")]
        identities = [(each.identity, each.sender) for each in holders.values()]
        return rules, identities, seeds, site.principal("strict", "edge").identity

    before, listed = state(), sorted(site.run("keys", "list").out.splitlines())
    assert "Moved 5 tenants" in site.run("keys", "import").err

    assert not load_config(site.path).tenants
    assert state() == before
    assert site.principal("left").namespace_seed == site.principal("right").namespace_seed
    assert sorted(site.run("keys", "list").out.splitlines()) == listed
    assert "Moved 0 tenants" in site.run("keys", "import").err


def cut_an_import_short(site):
    with site.database.writing() as connection:
        row = {"name": "server lost:1", "has_cache": True, "last_seen": time.time() - 60}
        connection.execute(replicas.insert().values(**row, **presence.Progress()._asdict()))
    assert "Then run this again" in site.run("keys", "import").err
    with site.database.writing() as connection:
        connection.execute(replicas.delete().where(replicas.c.name == row["name"]))


def test_an_import_that_was_cut_short_can_be_repeated(new_site):
    site = new_site(tenants=TABLES)
    key = site.add("plain")
    cut_an_import_short(site)
    later_key = add_key(site.path, "plain")

    assert site.run("keys", "import").code == 0
    assert site.holder(key) == site.holder(later_key) == site.principal("plain")


def test_an_old_file_does_not_undo_a_revocation_from_before_the_import(new_site):
    site = new_site(tenants={"acme": {}})
    key, old_text = site.add("acme"), site.path.read_text()
    site.run("keys", "revoke", "acme")
    site.run("keys", "import")
    new_text = site.path.read_text()
    site.path.write_text(old_text)

    assert "Nothing was imported" in site.run("keys", "import").err
    site.path.write_text(new_text)
    site.reload()
    assert site.holder(key) is None


@pytest.mark.parametrize("is_finished", [True, False])
def test_an_import_does_not_replace_another_files_tenant_of_that_name(new_site, is_finished):
    site = new_site(tenants={"acme": {}})
    key = site.add("acme")
    site.run("keys", "import") if is_finished else cut_an_import_short(site)
    with site.editing() as values:
        values["tenants"] = {"acme": {"id": "someone else", "keys": [digest("theirs")]}}

    assert "Nothing was imported" in site.run("keys", "import").err
    assert site.stored.by_name["acme"].keys == [digest(key)]


def test_an_import_says_when_no_replica_follows_that_database(new_site):
    site = new_site(tenants=TABLES)
    site.live.close()
    assert "No server or gateway is running" in site.run("keys", "import").err


def test_a_key_added_during_an_import_makes_no_second_tenant(new_site, monkeypatch):
    site = new_site(tenants=TABLES)
    key, add_digests = site.add("strict"), editing.add_digests

    def once_the_import_has_let_go_of_the_file(*arguments, **options):
        import_tenants(site.path, TenantRegistry(site.database, load_config(site.path), "test"))
        return add_digests(*arguments, **options)

    monkeypatch.setattr(editing, "add_digests", once_the_import_has_let_go_of_the_file)
    result = site.run("keys", "add", "strict")

    assert (result.code, result.out, "Try again" in result.err) == (2, "", True)
    assert site.holder(key).rules.sharing == "none"


def test_a_change_in_both_places_does_not_vouch_for_other_files(new_site, tmp_path):
    site = new_site(tenants={"acme": {}})
    key = site.add("acme")
    cut_an_import_short(site)
    (own_copy := tmp_path / "copy.toml").write_text(site.path.read_text())

    result = prefixwall("keys", "revoke", "acme", "--config", own_copy)

    assert site.holder(key)
    assert "In force" not in result.err
    assert "give it the changed file" in result.err


@pytest.mark.parametrize("change", ["revoke", "remove", "same key", "same group"])
def test_an_import_overwrites_nothing(new_site, change):
    site = new_site(tenants=TABLES)
    key = site.add("plain")
    with edit(site.path) as (values, _):
        table = values["tenants"]["plain"]
    site.run("keys", "import")
    with site.changing() as registry:
        {"revoke": lambda name: registry.revoke(name, None), "remove": registry.remove}.get(
            change, registry.rotate
        )("plain")
    again = {"same key": {"other": {"keys": [digest(key)]}}, "same group": {"x": {"group": "team"}}}
    with site.editing() as values:
        values["tenants"] = {"new": {}} | again.get(change, {"plain": table})
    text, revision = site.path.read_text(), site.stored.revision

    assert "Nothing was imported" in site.run("keys", "import").err
    assert (site.path.read_text(), site.stored.revision) == (text, revision)


def test_tenants_with_a_hosted_account_stay_in_the_file(new_site):
    site = new_site(tenants=TABLES, upstream={"accounts": {"left": {"organization": "x"}}})
    assert "2 stay" in site.run("keys", "import").err
    assert set(load_config(site.path).tenants) == {"left", "right"}


def test_a_new_tenant_that_has_a_hosted_account_goes_in_the_file(new_site):
    site = new_site(upstream={"accounts": {"acme": {"organization": "x"}}})
    with pytest.raises(ConflictError, match="accounts"), site.changing() as registry:
        registry.create("acme", {})
    site.add("acme")
    assert (set(load_config(site.path).tenants), site.stored.by_name) == ({"acme"}, {})


def test_the_catalogue_hears_of_a_gateways_tenant_that_is_listed_to_opt_out(new_site):
    site = new_site(gateways=["edge"])
    site.add("acme", "--sharing", "none")
    assert list(site.stored.changed) == ["acme"]


def test_a_table_that_copies_a_stored_tenants_id_shares_no_cache_with_it(new_site):
    site = new_site(tenants={"acme": {"id": "copied-id"}})
    site.run("keys", "import")
    with site.editing() as values:
        values["tenants"] = {"other": {"id": "copied-id"}}
    assert site.namespace("acme") != site.namespace("other")
