import os
import pickle

import pytest

from prefixwall.config.keys import digest
from prefixwall.engines.hooked import engine_settings
from prefixwall.errors import PrefixWallError
from testbed.configs import load_deployment

KEY = "pw-pasted-by-mistake"
HELD = f'keys = ["{digest(KEY)}"]'


@pytest.fixture
def config(tmp_path):
    (tmp_path / "prefixwall.secret").write_bytes(b"\x20" + os.urandom(30) + b"\xff")
    return tmp_path / "prefixwall.toml"


@pytest.mark.parametrize(
    ("text", "key", "remedy"),
    [
        ('polcy = "isolate"', "polcy", "Rename it to policy"),
        ('[tenants.a]\nshareing = "read"', "tenants.a.shareing", "Rename it to sharing"),
        ('[tenants.a]\npolicy = "open"', "tenants.a.policy", "Move it above"),
        ('[defaults]\ncolour = "red"', "defaults.colour", "the keys here are scope, sharing"),
        ('policy = "strict"', "policy", "'isolate'"),
        ("suggest_after = 1", "suggest_after", "greater than or equal to 2"),
        ("suggest_after = true", "suggest_after", "valid integer"),
        ('window = "soon"', "window", '"24h"'),
        ("theta = 1.5", "theta", "less than or equal to 1"),
        ('ledger_memory = "1KB"', "ledger_memory", "Raise it"),
        (f"[tenants.a]\n{HELD}\n[tenants.b]\n{HELD}", "tenants.b.keys", "under tenants.a"),
        (f"[tenants.a]\n{HELD}\n[operators.b]\n{HELD}", "operators.b.keys", "keys add"),
        ('[tenants.a]\nid = "12345678"\n[tenants.b]\nid = "12345678"', "tenants.b.id", "group"),
        (f'[tenants.a]\nkeys = ["{KEY}"]', "tenants.a.keys", "keys add"),
        (f'[tenants.a]\nkeys = "{KEY}"', "tenants.a.keys", "brackets"),
        ('[tenants."a b"]', "tenants.a b", "letters, digits"),
        (
            '[tenants.a]\ngroup = "g"\n[tenants.b]\ngroup = "g"\nsharing = "none"',
            "tenants.b.sharing",
            "for all of its tenants",
        ),
        ('secret_file = "absent"', "secret_file", "openssl rand"),
        ('publish = ["absent.json"]', "publish", "absent.json: No such file"),
        ("policy = isolate", "line 1", "Correct that line"),
    ],
)
def test_bad_config_is_refused_with_file_key_and_remedy(config, text, key, remedy):
    config.write_text(text)

    with pytest.raises(PrefixWallError) as refusal:
        load_deployment(config)

    message = str(refusal.value)
    assert message.startswith(str(config))
    assert key in message
    assert remedy in message
    assert KEY not in message


def test_a_short_secret_is_refused_and_not_shown(config, monkeypatch):
    config.write_text("")
    monkeypatch.setenv("PREFIXWALL_SECRET", "hunter2".ljust(40))

    with pytest.raises(PrefixWallError, match=r"PREFIXWALL_SECRET.*only 7 bytes") as refusal:
        load_deployment(config)

    assert "hunter2" not in str(refusal.value)


def test_a_text_secret_is_the_same_in_a_file_and_in_the_environment(config, monkeypatch):
    config.write_text("")
    config.with_suffix(".secret").write_text("a1" * 32 + "\r\n")
    from_file = load_deployment(config).directory.secret
    monkeypatch.setenv("PREFIXWALL_SECRET", "a1" * 32)

    assert load_deployment(config).directory.secret == from_file
    assert "a1" not in repr(from_file)


def test_a_config_as_windows_saves_it_reads_like_the_clean_one(config):
    config.write_text('policy = "isolate"\nwindow = "90m"\n[tenants.a]\nsharing = "read"\n')
    clean = load_deployment(config).config
    config.write_bytes(
        b'\xef\xbb\xbfpolicy = "Isolate"\r\n\r\nwindow = "1.5 H"\r\n[tenants.a]\r\nsharing = "READ"'
    )

    assert load_deployment(config).config == clean


def test_engines_get_their_rules_and_no_key_digest(config):
    config.write_text(f'theta = 0.5\nwindow = "1h"\nusage_log = "u"\n[tenants.a]\n{HELD}')
    deployment = load_deployment(config)

    settings = engine_settings(deployment)

    assert (settings.selective.theta, settings.selective.window_seconds) == (0.5, 3600)
    assert settings.usage_log == str(config.with_name("u"))
    assert digest(KEY).encode() not in pickle.dumps(settings)
    assert deployment.directory.secret.material not in pickle.dumps(settings)


@pytest.mark.parametrize("text", ["", 'share = "prompt"\n[tenants.a]\nsharing = "full"'])
def test_a_config_that_names_no_policy_is_isolate(config, text):
    config.write_text(text)
    deployment = load_deployment(config)

    assert deployment.config.policy == engine_settings(deployment).policy == "isolate"
