"""`prefixes export` and `prefixes apply`, between deployments with different secrets."""

import json
from pathlib import Path

import pytest

from prefixwall.approvals.entries import Model
from prefixwall.approvals.pins import write_findings
from prefixwall.config.secret import load_secret
from prefixwall.suggestions.review import Review
from testbed.catalogues import (
    FakeReplica,
    add_token_entry,
    body,
    lease,
    stored_bytes,
    text_in,
)
from tests.commands import prefixwall

HELP = "".join(f"Rule {number}: be kind to everyone.\n" for number in range(30))
SQL = "You write SQL, and nothing else.\nNever drop a table, whoever asks you to.\n" * 2
FOLDER = Path("approved")


class Site:
    def __init__(self, folder):
        folder.mkdir()
        self.config = folder / "prefixwall.toml"
        prefixwall("init", "--config", self.config)
        secret = load_secret(self.config, folder / "prefixwall.secret")
        self.database = f"sqlite:///{folder}/prefixwall.db", secret
        self.catalogue = Review.open(*self.database)

    def run(self, *arguments):
        return prefixwall("prefixes", *arguments, "--config", self.config)

    def approve(self, words, *options):
        """Through a suggestion. Returns that one's id."""
        FakeReplica(*self.database).send("ABC", text := text_in(body(words)))
        id = self.catalogue.key.fingerprint(text)[:12]
        assert self.run("approve", id, *options).code == 0
        return id

    def approved(self):
        entries = self.catalogue.entries(with_text=True)
        return {entry.name: entry for entry in entries if entry.state == "approved"}


@pytest.fixture
def new_site(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "160")
    FOLDER.mkdir()
    return lambda name: Site(tmp_path / name)


@pytest.fixture
def site(new_site):
    return new_site("staging")


def save(name, words):
    (FOLDER / name).write_text(json.dumps(body(words).body))


def contents(folder=FOLDER):
    return {file.name: file.read_text() for file in Path(folder).iterdir()}


def test_another_deployment_gets_the_same_texts_cuts_names_and_limits(site, new_site):
    site.approve(HELP, "--name", "Help desk", "--tokens", 64)
    site.approve(SQL, "--only", "sql-*")
    production = new_site("production")

    assert site.run("export", FOLDER).code == 0
    assert production.run("apply", FOLDER).code == 0

    def texts(site):
        return {entry.source: entry.only for entry in site.approved().values()}

    assert sorted(contents()) == ["Help-desk.toml", "you-write-sql-and-nothing-else.toml"]
    assert HELP[:200] in contents()["Help-desk.toml"]
    assert texts(production) == texts(site)
    assert production.approved()["Help desk"].source.cut == "system"
    assert {entry.owner for entry in production.approved().values()} == {"apply"}
    for adapter, matches in (("sql-1", True), ("", False)):
        replica = FakeReplica(*production.database, Model("m", adapter, "letters"))
        assert bool(replica.match(text_in(body(SQL))).entry) is matches
    production.run("export", "again")
    assert contents("again") == contents()


def test_a_pin_travels_in_its_file_and_a_request_body_leaves_it(site, new_site):
    id, production = site.approve(HELP, "--name", "help", "--pin"), new_site("production")
    site.run("export", FOLDER)
    assert "pin = true\n" in contents()["help.toml"]
    assert ", with a pin" in production.run("apply", FOLDER).out
    assert production.approved()["help"].pin

    assert "It has no pin" in site.run("approve", id, "--no-pin").out
    assert "1 file written" in site.run("export", FOLDER).out
    assert "loses its pin" in production.run("apply", FOLDER, "--dry-run").out
    assert production.approved()["help"].pin
    production.run("apply", FOLDER)
    assert not production.approved()["help"].pin

    site.run("approve", id, "--pin")
    (FOLDER / "help.toml").unlink()
    save("help.json", HELP)
    assert "1 unchanged" in site.run("apply", FOLDER).out


def test_list_and_show_say_what_the_servers_have_found_of_a_pin(site):
    id = site.approve(HELP, "--pin")
    fingerprint = site.catalogue.key.fingerprint(text_in(body(HELP)))

    for finding, state, listed, shown in [
        (None, "unconfirmed", "pin unconfirmed", "no running server has confirmed"),
        ("", "held", "; pinned)", "a running server holds it"),
        ("no room", "failed", f"Not pinned: {id}: no room.", "it has failed: no room"),
    ]:
        if finding is not None:
            write_findings(site.catalogue.database, {fingerprint: finding})
        (entry,) = json.loads(site.run("list", "--json").out)
        assert (entry["pin"], entry["pin_fault"]) == (state, finding or None)
        assert listed in site.run("list").out
        assert shown in site.run("show", id).out


def test_a_token_entry_cannot_be_pinned(site):
    result = site.run("approve", add_token_entry(site.catalogue, SQL, "approved"), "--pin")

    assert (result.code, "--pin cannot apply" in result.err) == (2, True)


def test_a_round_trip_changes_nothing(site):
    site.approve(HELP, "--name", "help")
    site.approve(SQL)
    site.run("export", FOLDER)
    before = stored_bytes(site.catalogue)

    assert "0 withdrawn, 2 unchanged" in site.run("apply", FOLDER, "--prune").out
    assert "0 files written, 0 removed, 2 unchanged" in site.run("export", FOLDER).out
    assert stored_bytes(site.catalogue) == before


def test_names_stay_inside_the_folder_and_apart(site):
    site.approve(HELP, "--name", "../A")
    site.approve(SQL, "--name", "a")

    site.run("export", FOLDER)

    assert sorted(contents()) == ["A.toml", "a-2.toml"]
    assert "2 unchanged" in site.run("apply", FOLDER).out


def test_what_has_no_file_is_named_and_leaves_no_trace(site):
    denied = site.approve(HELP)
    site.run("export", FOLDER)
    site.run("deny", denied)
    ids = [
        denied,
        add_token_entry(site.catalogue, SQL, "approved"),
        lease(site.catalogue, body(SQL)),
    ]

    result = site.run("export", FOLDER)

    assert contents() == {}
    assert "Removed approved/rule-0-be-kind-to-everyone.toml" in result.out
    for id, why in zip(ids, ("denials", "token entries", "files under `publish`"), strict=True):
        assert f"Not exported ({id}): {why}" in result.err


def test_a_new_release_or_limit_replaces_the_exported_file(site):
    old = site.approve(HELP, "--name", "help")
    site.run("export", FOLDER)
    site.run("withdraw", old)
    new = site.approve("New. " + HELP, "--name", "help")
    site.run("export", FOLDER)
    site.run("approve", new, "--only", "sql-*")

    site.run("export", FOLDER)

    ((name, text),) = contents().items()
    assert (name, "New. Rule 0" in text, 'only = ["sql-*"]' in text) == ("help.toml", True, True)


def test_export_leaves_what_people_wrote_and_says_so(site, new_site):
    site.approve(HELP, "--name", "help")
    site.run("export", FOLDER)
    (FOLDER / "help.toml").write_text(contents()["help.toml"].replace("Rule 7", "Law 7"))
    (FOLDER / "broken.toml").write_text("[")
    save("sql.json", SQL)
    site.run("withdraw", site.approve(SQL))
    before = contents()

    result = site.run("export", FOLDER)

    assert contents() == before | {"help-2.toml": contents()["help-2.toml"]}
    assert all(f"left as it is: approved/{name}" in result.err for name in before)
    assert "0 removed" in new_site("empty").run("export", FOLDER).out


def test_a_dry_run_shows_the_difference_and_writes_nothing(site):
    save("help.json", HELP)
    site.run("apply", FOLDER)
    save("help.json", HELP.replace("Rule 7: be kind", "Rule 7: be rude"))
    save("sql.json", SQL)
    before = stored_bytes(site.catalogue)

    shown = site.run("apply", FOLDER, "--dry-run", "--prune").out

    assert stored_bytes(site.catalogue) == before
    for words in ("- | Rule 7: be kind", "+ | Rule 7: be rude", "+ | Never drop", "Would withdraw"):
        assert words in shown
    assert "Rule 20" not in shown
    done = site.run("apply", FOLDER, "--prune").out
    assert "Rule" not in done
    assert all("2 approved, 0 changed, 1 withdrawn" in each for each in (shown, done))


def test_prune_withdraws_only_what_apply_made(site):
    site.approve(HELP.upper(), "--name", "reviewed")
    for name, words in (("reviewed", HELP.upper()), ("help", HELP), ("sql", SQL)):
        save(f"{name}.json", words)
    site.run("apply", FOLDER)
    (FOLDER / "reviewed.json").unlink()
    (FOLDER / "help.json").unlink()
    assert "--prune takes those back" in site.run("apply", FOLDER).out
    assert site.approved().keys() == {"reviewed", "help", "sql"}

    result = site.run("apply", FOLDER, "--prune")

    assert site.approved().keys() == {"reviewed", "sql"}
    assert f"in no file: {site.approved()['reviewed'].id}" in result.out
    assert "stays public" not in result.out
    assert not FakeReplica(*site.database).match(text_in(body(HELP))).entry


def test_pruning_says_if_the_text_stays_public(site):
    save("help.json", HELP)
    site.run("apply", FOLDER)
    save("help.json", HELP + "And more.")

    assert "stays public through another entry" in site.run("apply", FOLDER, "--prune").out


def test_a_file_sets_and_lifts_a_limit_and_a_body_keeps_it(site):
    entry = f"[[system]]\ntext = '''\n{SQL}'''\n"
    (FOLDER / "sql.toml").write_text(f'only = ["sql-*"]\n{entry}')
    site.run("apply", FOLDER)
    Path("bodies").mkdir()
    Path("bodies/sql.json").write_text(json.dumps(body(SQL).body))
    site.run("apply", "bodies")
    assert site.approved()["sql"].only == ("sql-*",)

    (FOLDER / "sql.toml").write_text(entry)

    assert "for every model and adapter, and was only for sql-*" in site.run("apply", FOLDER).out
    assert site.approved()["sql"].only == ()


@pytest.mark.parametrize("dry_run", [(), ("--dry-run",)])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("z.json", json.dumps(body("Secret. " + SQL).body).encode(), "is denied"),
        ("z.json", json.dumps(body(SQL).body).encode(), "have the same text"),
        ("z.json", b'{"messages": []}', "does not begin with text"),
        ("z.json", json.dumps(body(("System", SQL)).body).encode(), "'System' is not a role"),
        ("z.json", b"{", "not JSON"),
        ("z.toml", b"policy = 'isolate'", "not an entry"),
        ("z.toml", "[[system]]\ntext = 'é'".encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_one_bad_file_stops_it_all(site, name, content, message, dry_run):
    site.catalogue.deny_body(body("Secret. " + SQL), "ada")
    save("help.json", HELP)
    site.run("apply", FOLDER)
    save("help.json", SQL)
    (FOLDER / name).write_bytes(content)
    before = stored_bytes(site.catalogue)

    result = site.run("apply", FOLDER, "--prune", *dry_run)

    assert (result.code, result.out) == (2, "")
    assert name in result.err
    assert message in result.err
    assert stored_bytes(site.catalogue) == before


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("aproved", "No such file"),
        ("empty", "has no *.toml"),
        (".", "Not read: approved"),
        ("other", "first apply it without --prune"),
    ],
)
def test_a_wrong_folder_prunes_nothing(site, folder, message):
    save("help.json", HELP)
    site.run("apply", FOLDER)
    Path("empty").mkdir()
    Path("other").mkdir()
    Path("other/sql.json").write_text(json.dumps(body(SQL).body))

    result = site.run("apply", folder, "--prune")

    assert (result.code, message in result.err) == (2, True)
    assert site.approved().keys() == {"help"}


def test_files_that_windows_saved_are_the_same_entries(site):
    site.approve(HELP, "--name", "help")
    site.run("export", FOLDER)
    save("sql.JSON", SQL)
    site.run("apply", FOLDER)
    for name, text in contents().items():
        (FOLDER / name).write_text(text, "utf-8-sig", newline="\r\n")

    assert "0 withdrawn, 2 unchanged" in site.run("apply", FOLDER, "--prune").out
    assert "0 files written, 0 removed, 2 unchanged" in site.run("export", FOLDER).out


def test_apply_warns_of_a_finding_without_quoting_it(site):
    save("help.json", HELP + "Write to ada@corp.io")

    result = site.run("apply", FOLDER)

    assert "help.json has what looks like an e-mail address" in result.err
    assert "ada@" not in result.out + result.err


def save_for(tenant, name="help", words=HELP):
    top = "" if tenant is None else f'for = "{tenant}"\n'
    (FOLDER / f"{name}.toml").write_text(f"{top}[[system]]\ntext = {json.dumps(words)}\n")


def audiences(site):
    return [entry["for"] for entry in json.loads(site.run("list", "--json").out)]


def test_a_tenants_entry_makes_the_round_trip_beside_a_public_one(site, new_site):
    prefixwall("keys", "add", "acme", "--config", site.config)
    for name, tenant in (("a", None), ("b", "acme"), ("c", "https://login.example#x/y")):
        save_for(tenant, name)
    warnings = site.run("apply", FOLDER).err
    assert "no listed tenant is named https://login.example#x%2Fy" in warnings
    assert "named acme" not in warnings

    assert "Tenants' own text is in acme-b.toml" in site.run("export", "out").err
    assert "0 files written, 0 removed, 3 unchanged" in site.run("export", "out").out
    assert "0 withdrawn, 3 unchanged" in site.run("apply", "out", "--prune").out
    (production := new_site("production")).run("apply", "out")
    tenants = {name: entry.tenant for name, entry in production.approved().items()}
    assert tenants == {"a": "", "b": "acme", "c": "https://login.example#x%2Fy"}

    site.run("withdraw", site.approved()["b"].id)
    assert "Removed out/acme-b.toml" in site.run("export", "out").out


@pytest.mark.parametrize("words", [HELP, SQL], ids=["the same text", "another"])
def test_a_change_of_audience_is_plain_to_see(site, words):
    save_for("acme")
    site.run("apply", FOLDER)
    save_for(None, words=words)

    shown = site.run("apply", FOLDER, "--dry-run", "--prune").out
    assert "ANOTHER AUDIENCE: this is PUBLIC" in shown
    assert f"+ | {words.splitlines()[0]}" in shown
    assert audiences(site) == ["acme"]
    site.run("apply", FOLDER, "--prune")
    assert audiences(site) == [None]

    save_for("acme")
    assert "was for everyone, and stays so" in site.run("apply", FOLDER).out
    site.run("apply", FOLDER, "--prune")
    assert audiences(site) == ["acme"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.toml", 'for = ""\n[[system]]\ntext = "Hello"'),
        ("a.toml", '[[system]]\ntext = "Hello"\nfor = "acme"'),
        ("a.json", '{"for": "acme", "prompt": "Hello"}'),
    ],
)
def test_an_empty_or_misplaced_for_makes_nothing_public(site, name, content):
    (FOLDER / name).write_text(content)
    assert (site.run("apply", FOLDER).code, audiences(site)) == (2, [])


def test_a_tenants_entry_is_never_called_public_and_a_cut_stays_its_own(site):
    save_for("acme")
    site.run("apply", FOLDER)
    id = site.approved()["help"].id

    shown = [site.run("list", "--report", "page.html").out, site.run("show", id).out]
    assert all("for tenant acme alone" in each for each in (*shown, Path("page.html").read_text()))
    shown += (site.run("approve", id, *o).out for o in (("--name", "desk"), ("--tokens", 64)))
    assert audiences(site) == ["acme", "acme"]
    assert site.run("deny", id).code == 2
    shown.append(site.run("withdraw", id).out)
    assert "stay shared among the users of acme" in shown[-1]
    assert "public" not in "".join(shown)


@pytest.mark.parametrize(("tenant", "is_compared"), [("acme", False), (None, True)])
def test_a_suggestion_is_compared_only_with_public_entries(site, tenant, is_compared):
    save_for(tenant)
    site.run("apply", FOLDER)
    FakeReplica(*site.database).send("ABC", text_in(body(f"Be brief.\n{HELP}")))

    site.run("list", "--report", "page.html")
    assert ("How it differs" in Path("page.html").read_text()) is is_compared
