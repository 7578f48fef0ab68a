import asyncio
import contextlib
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from prefixwall.approvals import catalogue
from prefixwall.cli import keys as keys_command
from prefixwall.config.keys import Role
from prefixwall.config.reading import load_config
from prefixwall.tenants.deployment import LiveDeployment
from testbed.configs import add_key
from tests.commands import prefixwall

CONFIG = Path("prefixwall.toml")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def holder(key):
    with contextlib.closing(LiveDeployment(CONFIG)) as live:
        live.follow_database(has_cache=False)
        return asyncio.run(live.current.directory.authenticate(key))


def modes_of_files(folder=Path()):
    files = (file for file in folder.iterdir() if file.is_file())
    return {file.name: stat.S_IMODE(file.stat().st_mode) for file in files}


@pytest.mark.parametrize("role", Role)
def test_in_an_empty_folder_add_does_what_init_and_add_do_and_prints_only_the_key(role):
    (other := Path("other")).mkdir()
    prefixwall("init", "--config", other / CONFIG)
    written = (other / CONFIG).read_text()
    prefixwall("keys", "add", "acme", "--role", role, "--config", other / CONFIG)

    result = prefixwall("keys", "add", "acme", "--role", role)

    (key,) = result.out.splitlines()
    assert (holder(key).role, holder(key).name) == (role, "acme")
    assert key not in CONFIG.read_text() + result.err
    assert "Back it up" in result.err
    assert CONFIG.read_text().startswith(written)
    assert (CONFIG.read_text() == written) == (role is Role.TENANT)
    assert modes_of_files() == modes_of_files(other)
    assert modes_of_files()["prefixwall.secret"] == 0o600


@pytest.mark.parametrize(
    "arguments",
    [
        ("two words",),
        ("acme", "--group", "two words"),
        ("acme", "--gateway", "absent"),
        ("acme", "--role", "operator", "--scope", "user"),
        ("acme", "--sharing", "some"),
        ("acme", "--config", "missing/prefixwall.toml"),
        ("acme", "--config", "prefixwall.secret"),
    ],
)
def test_a_first_add_that_is_refused_leaves_no_files(arguments):
    result = prefixwall("keys", "add", *arguments)

    assert (result.code, result.out, list(Path().iterdir())) == (2, "", [])


@pytest.mark.parametrize(("name", "value"), [("DATABASE", "sqlite:///no/db"), ("SECRET", "short")])
def test_a_first_add_that_fails_half_way_leaves_no_files(monkeypatch, name, value):
    monkeypatch.setenv(f"PREFIXWALL_{name}", value)

    result = prefixwall("keys", "add", "acme")

    assert (result.code, result.out, list(Path().iterdir())) == (2, "", [])


def test_first_adds_that_run_at_once_all_land_in_one_setup():
    holders = [("a", "tenant"), ("b", "tenant"), ("c", "operator")]
    command = [sys.executable, "-m", "prefixwall", "keys", "add"]

    def add(name, role):
        return subprocess.run([*command, name, "--role", role], capture_output=True, text=True)

    with ThreadPoolExecutor(len(holders)) as pool:
        results = list(pool.map(add, *zip(*holders, strict=True)))

    assert [each.returncode for each in results] == [0] * 3, results
    assert sum("Wrote prefixwall.toml" in each.stderr for each in results) == 1
    assert [holder(each.stdout.strip()).name for each in results] == ["a", "b", "c"]
    assert load_config(CONFIG).tenants == {}


def test_an_add_does_not_use_a_setup_that_is_under_way(monkeypatch):
    prepare, is_under_way, may_end = catalogue.prepare, threading.Event(), threading.Event()

    def slowly(*arguments):
        is_under_way.set()
        may_end.wait(60)
        return prepare(*arguments)

    monkeypatch.setattr(catalogue, "prepare", slowly)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(keys_command.add, "a")
        assert is_under_way.wait(60)
        second = pool.submit(keys_command.add, "b")
        try:
            with pytest.raises(TimeoutError):
                second.result(timeout=1)
        finally:
            may_end.set()

    assert (first.result(), second.result()) == (None, None)
    assert len(prefixwall("keys", "list").out.splitlines()) == 2


def test_a_second_key_keeps_the_namespace_the_secret_and_the_comments():
    first = add_key(CONFIG, "acme")
    CONFIG.write_text(f"# Reviewed in March.\n{CONFIG.read_text()}")
    CONFIG.chmod(0o640)
    before = holder(first)

    second = add_key(CONFIG, "acme")

    assert holder(second).namespace_seed == holder(first).namespace_seed == before.namespace_seed
    assert CONFIG.read_text().startswith("# Reviewed in March.")
    assert stat.S_IMODE(CONFIG.stat().st_mode) == 0o640


def test_list_and_revoke_one_key_or_all():
    first, second, third = (add_key(CONFIG, name) for name in ("acme", "acme", "globex"))
    lines = [line.split("\t") for line in prefixwall("keys", "list", "acme").out.splitlines()]
    assert [line[:2] for line in lines] == [["tenant", "acme"]] * 2

    assert prefixwall("keys", "revoke", "acme", "--id", lines[0][2]).code == 0
    assert [bool(holder(key)) for key in (first, second, third)] == [False, True, True]

    assert prefixwall("keys", "revoke", "acme").code == 0
    assert [bool(holder(key)) for key in (second, third)] == [False, True]


@pytest.mark.parametrize(
    "arguments",
    [
        ("keys", "add", "two words"),
        ("keys", "add", ""),
        ("keys", "revoke", "nobody"),
        ("keys", "revoke", "acme", "--id", "zz"),
        ("keys", "list", "nobody"),
        ("rotate", "nobody"),
        ("keys", "add", "acme", "--config", "prefixwall.toml/below"),
    ],
)
def test_a_mistake_changes_nothing(arguments):
    add_key(CONFIG, "acme")
    before = CONFIG.read_text()

    result = prefixwall(*arguments)

    assert (result.code, result.out) == (2, "")
    assert result.err.startswith("prefixwall: ")
    assert CONFIG.read_text() == before


def test_keys_added_at_once_are_all_kept():
    with ThreadPoolExecutor(8) as pool:
        keys = list(pool.map(lambda number: add_key(CONFIG, f"t{number}"), range(16)))

    assert all(map(holder, keys))


def test_a_reused_name_inherits_nothing():
    before = holder(add_key(CONFIG, "acme"))
    CONFIG.unlink()

    assert holder(add_key(CONFIG, "acme")).namespace_seed != before.namespace_seed
