"""`keys add --from-stdin` and `tenants set`, for tenants in the file and in each database."""

import time

import pytest

from prefixwall.config.keys import Role, digest, key_id
from prefixwall.config.reading import load_config
from prefixwall.store import presence
from prefixwall.store.changes import tightenings_after
from prefixwall.store.tables import replicas
from prefixwall.tenants.stored.registry import TenantRegistry
from testbed.configs import add_key
from testbed.issuers import KEY_SHAPES
from tests.commands import prefixwall

A, B, C, HELD = (f"sk-{letter * 8}0123456789abcdef" for letter in "abch")


@pytest.fixture(params=["file", "sqlite", "postgresql"])
def site(request, new_site):
    if request.param == "postgresql":
        return new_site(request.getfixturevalue("postgresql").emptied_database())
    site = new_site()
    if request.param == "file":
        site.configure(database=None)
    return site


def give(site, text, *arguments):
    raw = text if isinstance(text, bytes) else text.encode()
    result = site.run("keys", "add", *arguments, "--from-stdin", stdin=raw)
    assert result.out == ""
    assert not any(key in result.err + site.path.read_text() for key in (A, B, C, HELD))
    return result


def listing(site):
    return site.run("keys", "list").out


@pytest.mark.parametrize("role", [Role.TENANT, Role.GATEWAY])
def test_a_given_key_works_and_is_added_once(site, role):
    first, second = (give(site, f"{A}\r\n", "acme", "--role", role) for _ in range(2))

    assert (first.code, second.code) == (0, 0)
    assert ": 1. There already: 0" in first.err
    assert ": 0. There already: 1" in second.err
    assert (site.holder(A).role, site.holder(A).name) == (role, "acme")
    assert listing(site).count(key_id(digest(A))) == 1


def test_a_list_adds_keys_and_rules_and_can_be_repeated(site):
    earlier = site.add("old")
    text = f"""name,key,sharing,scope,group,adapters
        acme,{A},,USER,team,legal {{tenant}}/*
        acme,{B}
        globex,{C},full,,team,
        old,{HELD},full"""

    assert ": 4. There already: 0" in give(site, text, "--sharing", "read").err
    before = listing(site), site.namespace("globex")
    assert ": 0. There already: 4" in give(site, text, "--sharing", "read").err

    assert (listing(site), site.namespace("globex")) == before
    assert (site.holder(A), site.holder(HELD)) == (site.holder(B), site.holder(earlier))
    rules = site.holder(A).rules
    assert (rules.sharing, rules.scope, rules.adapters) == ("read", "user", ("legal", "{tenant}/*"))
    assert site.holder(C).rules.sharing == "full"
    assert site.holder(A).namespace_seed == site.holder(C).namespace_seed


def test_thousands_land_as_one_change(site):
    rows = "".join(f"t{number},{A}{number}\n" for number in range(2000))

    assert give(site, f"name,key\n{rows}").code == 0

    assert {site.holder(f"{A}{number}").name for number in (0, 1999)} == {"t0", "t1999"}
    assert len(load_config(site.path).tenants) == 2000 or site.stored.revision == 1


BAD_LINES = {
    f"other,{HELD}": "has another holder",
    f"other,{A}": "an earlier line",
    f"{B},acme": "under 20 characters",
    "other,": "is missing",
    f"other,Bearer {B}": "has a space",
    f"other,{B}é": "not ASCII",
    f"other,pwp1.{B}": "never be accepted",
    f"other,{digest(B)}": "is a digest",
    f"other,{B}...abcd": "is masked",
    f"other,{B * 200}": "over 4,096",
    f"{C} x,{B}": "name is not valid",
    f"other,{B},{C}": "sharing",
    f"other,{B},,{C}": "no such gateway",
    f"other,{B},,,{C}": "under no heading",
    f"acme,{B},none": "differs in sharing",
    f"held,{B},full": "prefixwall tenants set",
}


def test_one_bad_line_is_named_and_nothing_lands(site):
    give(site, HELD, "held", "--sharing", "none")
    before = listing(site)

    for line, cause in BAD_LINES.items():
        result = give(site, f"name,key,sharing,gateways\nacme,{A},read\n\n{line}\n")

        assert (result.code, result.err.count("Line")) == (2, 1), result.err
        assert cause in result.err.partition("Line 4: ")[2]
    assert listing(site) == before


def test_a_group_that_disagrees_undoes_the_whole_list(site):
    result = give(site, f"name,key,sharing\na,{A},full\nb,{B},none\n", "--group", "team")

    assert (result.code, "tenant\t" in listing(site)) == (2, False)


def test_a_list_is_compared_with_every_member_of_a_group(new_site):
    site = new_site()
    site.add("early")
    TenantRegistry(site.database, load_config(site.path), "test").remove("early")
    site.add("member", "--group", "team", "--sharing", "none")

    result = give(site, f"name,key\nearly,{A}\nlate,{B}\n", "--group", "team")

    assert (result.code, "has one cache" in result.err, site.holder(A)) == (2, True, None)


def test_a_tenant_of_the_file_cannot_join_a_group_of_the_database(new_site):
    site = new_site(tenants={"filed": {}})
    site.add("stored", "--group", "team")

    for result in (
        site.run("tenants", "set", "filed", "--group", "team"),
        site.run("keys", "add", "filed", "--group", "team"),
    ):
        assert (result.code, "cannot be in both places" in result.err) == (2, True)
    assert load_config(site.path).tenants["filed"].group is None
    assert site.run("tenants", "set", "stored", "--sharing", "read").code == 0
    assert site.run("tenants", "set", "filed", "--group", "other").code == 0


def test_a_key_has_one_holder_across_roles_and_places(site):
    give(site, A, "acme")
    give(site, B, "acme", "--role", "scraper")

    for result in (give(site, A, "acme", "--role", "operator"), give(site, B, "acme")):
        assert (result.code, "has another holder" in result.err) == (2, True)
    assert (site.holder(A).role, site.holder(B).role) == (Role.TENANT, Role.SCRAPER)


def test_an_old_list_brings_back_no_revoked_key_and_a_mistake_can_be_mended(new_site):
    site = new_site()
    give(site, f"name,key\nacme,{A}")
    site.run("keys", "revoke", "acme")

    for name in ("acme", "renamed"):
        assert "Line 2: The key has been revoked" in give(site, f"name,key\n{name},{A}").err
    assert site.holder(A) is None
    assert "had been revoked" in give(site, A, "globex").err
    assert site.holder(A).name == "globex"


def test_a_list_for_both_places_is_refused(new_site):
    site = new_site(tenants={"filed": {}})

    assert "Line 3: This tenant belongs" in give(site, f"name,key\nnew,{A}\nfiled,{B}").err
    assert (site.holder(A), site.holder(B)) == (None, None)
    assert give(site, f"name,key\nfiled,{B}").code == 0
    assert load_config(site.path).tenants["filed"].keys == (digest(B),)


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeffOur customers\r\n\r\nAPI Key;Tenant;\r\n;;\r\n {A} ;acme;\r\n",
        f'"name"\t"key"\r"acme"\t"{A}"\r',
        f'Name, Key\nacme, "{A}"',
        f'"Customers, as exported on the first of May\nname,key\n"acme" ,{A}',
    ],
)
def test_a_list_as_people_save_it(new_site, text):
    site = new_site()

    assert give(site, text).code == 0
    assert site.holder(A).name == "acme"


@pytest.mark.parametrize(
    ("text", "arguments", "cause"),
    [
        (f"acme,{A}", (), "no header"),
        ("name,key\n", (), "no keys"),
        (f"name,key,shareing\nacme,{A},none", (), "column 3"),
        (f"name,key\nacme,{A}".encode("utf-16"), (), "Save it as UTF-8"),
        (b" " * (16 * 2**20 + 1), (), "over 16 MiB"),
        (f"name,key,scope\nops,{A},user", ("--role", "operator"), "Only a tenant"),
        (f"{A}\n{B}", ("acme",), "line break"),
        ("", ("acme",), "is missing"),
        (f"acme,{A}\nname,key\nzeta,{B}", (), "Line 1: A key stands above the header"),
        (f'name,key,adapters\nacme,{B},"legal\nzeta,{A},\n', (), "Line 2: Not valid CSV"),
        (f'name,key,adapters,sharing\nacme,{A},"legal,none', (), "Line 2: Not valid CSV"),
        (f"name,key,group\nacme,{A},NULL", (), 'Line 2: "NULL" would name a group'),
        ("name,key\n" + "a,b\n" * 100_000, (), "over 100,000 lines"),
    ],
    ids=range(13),
)
def test_other_input_names_its_cause_and_leaves_no_files(tmp_path, text, arguments, cause):
    raw = text if isinstance(text, bytes) else text.encode()
    config = tmp_path / "prefixwall.toml"

    result = prefixwall("keys", "add", *arguments, "--from-stdin", "--config", config, stdin=raw)

    assert (result.code, cause in result.err, A in result.err) == (2, True, False), result.err
    assert list(tmp_path.iterdir()) == []


def test_keys_of_the_usual_shapes_are_taken(site):
    assert give(site, "name,key\n" + "".join(f"acme,{key}\n" for key in KEY_SHAPES)).code == 0
    assert {site.holder(key).name for key in KEY_SHAPES} == {"acme"}


def test_set_changes_and_clears_rules_and_makes_no_key(site):
    key = site.add("acme", "--group", "team", "--adapter", "legal", "--scope", "user")
    before = listing(site)

    flags = ("--sharing", "NONE", "--clear", "group", "--clear", "adapters")
    result = site.run("tenants", "set", "acme", *flags)

    assert (result.code, result.out, listing(site)) == (0, "", before)
    rules = site.holder(key).rules
    assert (rules.sharing, rules.scope, rules.group, rules.adapters) == ("none", "user", None, None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("absent", "--scope", "user"), "No tenant is named"),
        (("acme",), "Name a rule"),
        (("acme", "--group", "team", "--clear", "group"), "both set and cleared"),
        (("acme", "--group", "a b"), "not a valid name"),
        (("acme", "--group", "none"), "--clear group"),
        (("acme", "--gateway", "absent"), "no gateway"),
    ],
)
def test_a_mistaken_set_changes_nothing(site, arguments, cause):
    key = site.add("acme")
    before = listing(site), site.holder(key)

    result = site.run("tenants", "set", *arguments)

    assert (result.code, cause in result.err) == (2, True), result.err
    assert (listing(site), site.holder(key)) == before


def test_set_is_logged_for_a_restore_and_fails_while_a_replica_is_silent(new_site, monkeypatch):
    site = new_site()
    site.add("acme")
    with site.database.writing() as connection:
        running = connection.execute(replicas.select()).one()._asdict()
        silent = running | {"name": "silent", "last_seen": time.time() - 600}
        connection.execute(replicas.insert().values(silent))
    monkeypatch.setattr(presence, "CONFIRM_SECONDS", 0.2)

    for _ in ("change", "retry"):
        result = site.run("tenants", "set", "acme", "--sharing", "none")
        assert (result.code, "silent" in result.err) == (2, True)
    with site.database.reading() as connection:
        assert [each.tenant for each in tightenings_after(connection, 0, None)] == ["acme"]


def test_set_in_the_file_waits_for_the_replicas_that_have_it(new_site, monkeypatch):
    site = new_site()
    add_key(site.path, "acme")
    assert site.run("tenants", "set", "acme", "--scope", "user").code == 0
    monkeypatch.setattr(presence, "CONFIRM_SECONDS", 0.2)

    # Outside `site.run`, the replica does not read its file.
    result = prefixwall("tenants", "set", "acme", "--scope", "request", "--config", site.path)

    assert (result.code, "The change is in" in result.err) == (2, True)


def test_forgetting_an_unknown_name_lists_nothing_that_remains(new_site):
    site = new_site()
    site.live.close()
    site.add("acme")

    unknown, known = site.run("forget", "acne"), site.run("forget", "acme")

    assert (unknown.code, "Check the spelling" in unknown.err) == (2, True)
    assert ("What remains" in unknown.out, "What remains" in known.out) == (False, True)
