import socket
import stat
from pathlib import Path

import pytest

from prefixwall.config.reading import load_config
from tests.commands import prefixwall

CONFIG = Path("prefixwall.toml")
SECRET = Path("prefixwall.secret")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def files():
    return sorted(str(file) for file in Path().rglob("*") if file.is_file())


def test_it_writes_the_recommended_config_a_secret_and_a_database():
    result = prefixwall("init")

    config = load_config(CONFIG)
    assert (config.policy, config.share, config.suggest_after) == ("isolate", "preamble", 3)
    assert (config.database, config.defaults.sharing) == ("sqlite:///prefixwall.db", "read")
    assert files() == ["prefixwall.db", "prefixwall.secret", "prefixwall.toml"]
    assert {stat.S_IMODE(Path(file).stat().st_mode) for file in files()} == {0o600}
    assert "prefixwall keys add" in result.out
    assert SECRET.read_text().strip() not in result.out + result.err
    assert prefixwall("prefixes", "list", "--json").out.strip() == "[]"


def test_adding_a_key_keeps_what_it_wrote():
    assert "NOT protected" in prefixwall("init", "--policy", "Selective").out
    written = CONFIG.read_text()

    assert prefixwall("keys", "add", "acme").code == 0
    assert CONFIG.read_text().startswith(written)
    assert load_config(CONFIG).policy == "selective"


def test_the_secret_and_the_database_go_beside_the_config():
    Path("my etc").mkdir()

    result = prefixwall("init", "--config", "my etc/a.toml", "--database", 'sqlite:///b"\\{x}.db')

    assert files() == ["my etc/a.toml", 'my etc/b"\\{x}.db', "my etc/prefixwall.secret"]
    assert "--config 'my etc/a.toml'" in result.out


def test_it_overwrites_neither_a_config_nor_a_secret():
    SECRET.write_text("s" * 64)
    assert prefixwall("init").code == 0
    CONFIG.write_text("# Mine.")

    result = prefixwall("init")

    assert result.code == 2
    assert "does not overwrite" in result.err
    assert (CONFIG.read_text(), SECRET.read_text()) == ("# Mine.", "s" * 64)


def test_the_environment_supplies_the_secret_and_the_database(monkeypatch):
    monkeypatch.setenv("PREFIXWALL_SECRET", "s" * 64)
    monkeypatch.setenv("PREFIXWALL_DATABASE", "sqlite:///other.db")

    assert "PREFIXWALL_DATABASE chose that" in prefixwall("init").out
    assert files() == ["other.db", "prefixwall.toml"]


@pytest.mark.parametrize(
    "arguments",
    [
        "--policy open",
        "--policy quorum",
        "--config missing/prefixwall.toml",
        "--config prefixwall.secret",
        "--database sqlite:///missing/prefixwall.db",
        "--database sqlite:///prefixwall.toml",
        "--database sqlite:///a\x1b.db",
        "--database mysql://app:hunter2@127.0.0.1:{port}/db",
        "--database postgresql://app:hunter2@127.0.0.1:{port}/db",
        "--database postgresql://app@127.0.0.1:{port}/db?password=hunter2",
        "--database postgresql://app:a@hunter2@127.0.0.1:{port}/db",
        "--database postgresql://app:hunter2",
    ],
)
def test_a_failure_leaves_nothing_behind_and_shows_no_password(arguments):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        result = prefixwall("init", *arguments.format(port=refusing.getsockname()[1]).split())

    assert result.code == 2
    assert "hunter2" not in result.out + result.err
    assert files() == []


def test_a_database_of_another_secret_is_left_alone():
    prefixwall("init")
    CONFIG.unlink()
    SECRET.unlink()

    assert "different secret" in prefixwall("init").err
    assert files() == ["prefixwall.db"]
