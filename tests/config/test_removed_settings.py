"""A config with a setting that does nothing is refused, with every line to change."""

import re
from pathlib import Path

import pytest

from prefixwall.config.keys import digest
from testbed.configs import load_deployment
from tests.commands import prefixwall

CONFIG = Path("prefixwall.toml")
TEXT = f"""# policy = "isolate"
policy = "quorum"
shadow_trace = "trace.jsonl"

quorum = 4
windw = "1h"
  votes_per_branch=8  # Few.
theta = 7
"shadow" = ["open", "quorum"]

[tenants.quorum]
keys = ["{digest("key")}"]
sharing = "all"
"""
COMMANDS = [
    "serve MODEL",
    "serve MODEL --salt-only",
    "serve MODEL --engine sglang",
    "check MODEL",
    "check MODEL --engine sglang",
    "check vllm serve MODEL",
    "check sglang serve MODEL",
    "gateway --upstream http://127.0.0.1:1 --port 0",
]


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Its handler would outlast the test.
    monkeypatch.setattr("prefixwall.gateway.server.show_logs", lambda: None)
    Path("prefixwall.secret").write_text("s" * 64)


def refusal(command="check MODEL"):
    result = prefixwall(*command.split())
    assert (result.code, result.out) == (2, "")
    return result.err


def lines_named(message):
    found = re.findall(r"prefixwall.toml, line (\d+): (\w+)", message)
    return [(int(number), key) for number, key in found]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_line_is_named_at_once_also_beside_other_mistakes(command):
    CONFIG.write_text(TEXT)

    message = refusal(command)

    assert lines_named(message) == [
        (2, "policy"),
        (5, "quorum"),
        (6, "windw"),
        (7, "votes_per_branch"),
        (8, "theta"),
        (9, "shadow"),
    ]
    assert "tenants.quorum.sharing" in message
    assert CONFIG.read_text() == TEXT


@pytest.mark.parametrize(
    "line",
    [
        'policy = "Quorum"',
        "policy='QUORUM'",
        '"policy" = " quorum "',
        "'policy'\t= '''quorum'''",
        'policy = "\\u0071uorum"',
    ],
)
def test_the_policy_is_recognised_however_it_is_spelled(line):
    CONFIG.write_bytes(f"\ufeff# Ours.\r\n\r\n{line}\r\n".encode())

    assert re.search(r'line 3: policy = "quorum": .*removed.* Write "isolate"', refusal())


@pytest.mark.parametrize("line", ["quorum = 3", "votes_per_branch = 8", "shadow = []"])
def test_each_key_is_refused_on_its_own_whatever_its_value(line):
    CONFIG.write_text(f'policy = "isolate"\n{line}\n')

    assert f"line 2: {line.split()[0]}: delete this line" in refusal()


def test_doing_what_the_message_says_is_enough():
    lines = TEXT.replace("windw", "window").replace("7", "0.5", 1).splitlines()[:-1]
    CONFIG.write_text("\n".join(lines))
    for number, remedy in re.findall(r"line (\d+): (.*)", refusal()):
        lines[int(number) - 1] = "" if "delete this line" in remedy else 'policy = "isolate"'
    CONFIG.write_text("\n".join(lines))

    deployment = load_deployment(CONFIG)

    assert (deployment.config.window, deployment.config.theta) == (3600, 0.5)
    assert deployment.config.shadow_trace == Path("trace.jsonl")
    assert deployment.directory.api_keys.holder_of("key").name == "quorum"
