"""The config, secret and database of release 0.1.0's `init` serve unchanged on real vLLM."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path
from types import SimpleNamespace

import pytest

from testbed.servers import SPECS, fresh_tokens

FILES = Path(__file__).with_name("release-0.1.0")
KEYS = json.loads((FILES / "expected.json").read_text())["keys"]


@pytest.mark.engine("own")
def test_its_tenants_keep_their_keys_groups_and_revocations(servers, tmp_path):
    config = Path(shutil.copy(FILES / "config.toml", tmp_path / "prefixwall.toml"))
    shutil.copy(FILES / "secret.txt", tmp_path / "prefixwall.secret")
    with contextlib.closing(sqlite3.connect(tmp_path / "prefixwall.db")) as database:
        database.execute("PRAGMA journal_mode=WAL")
        database.executescript((FILES / "sqlite.sql").read_text())
    prompt = fresh_tokens(3)

    with servers.start(SPECS["isolate"], SimpleNamespace(config=config)) as server:
        hits = [server.hit(KEYS[name], prompt) for name in ("acme", "acme", "left", "right")]
        refusal = server.post("/v1/completions", KEYS["revoked"], prompt="a")

    # `left` and `right` are one group.
    assert hits == [0, 3, 0, 3]
    assert refusal.status_code == 401
    assert config.read_text() == (FILES / "config.toml").read_text()
