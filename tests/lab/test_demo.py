"""The demo, on a server that starts warm. scenarios/test_demo.py runs it as a user does."""

import contextlib

import psutil
import pytest

from prefixwall.lab import starting
from prefixwall.lab.bench.guess import SECRET, play_collusion, standing_out
from prefixwall.lab.local_server import local_server
from testbed.demos import (
    alive,
    assert_it_shows_the_leak_and_the_cure,
    interrupt_while_it_starts,
    start_demo,
)
from testbed.fixtures import on
from testbed.warm_start import WarmProcess
from tests.commands import prefixwall

WITH_A_SERVER_THAT_HANGS = """
from prefixwall.cli.main import main
from prefixwall.lab import starting
starting.serve_command = lambda *_: ["sh", "-c", "sleep 60 & sleep 60 & wait"]
main()
"""


@pytest.mark.engine("own")
def test_the_demo_finds_the_secret_only_without_protection_and_leaves_nothing_behind(
    servers, tmp_path, monkeypatch
):
    started = []

    @contextlib.contextmanager
    def watched_server(*arguments, **options):
        options |= {"start_process": WarmProcess} if servers.quick else {}
        with local_server(*arguments, **options) as server:
            api_process = psutil.Process(server.process.pid)
            started.extend([api_process, *api_process.children(recursive=True)])
            assert tmp_path in server.log.parents
            yield server

    monkeypatch.setattr(starting, "local_server", watched_server)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("PREFIXWALL_SECRET", "a real deployment's secret, of 32 bytes or more")
    monkeypatch.setenv("PREFIXWALL_DATABASE", f"sqlite:///{tmp_path}/prefixwall-real.db")

    result = prefixwall("demo")

    assert result.code == 0, result
    assert_it_shows_the_leak_and_the_cure(result.out)
    assert len(started) >= 2
    assert not alive(started)
    assert not list(tmp_path.glob("prefixwall*"))


@pytest.mark.parametrize("found", [on("open", [SECRET]), on("isolate", [])])
def test_the_demos_collusion_finds_the_secret_only_without_protection(server, found):
    victim, *accounts = server.tenants(5)
    guesses = ("gout", SECRET, "lupus")
    server.admin.purge()

    seen = play_collusion(server.url, victim, accounts, guesses)

    assert [guess for replies in seen for guess in standing_out(replies, guesses)] == found


def test_ctrl_c_while_the_server_starts_leaves_no_process(tmp_path):
    with start_demo(tmp_path, ("-c", WITH_A_SERVER_THAT_HANGS)) as demo:
        started = interrupt_while_it_starts(demo)

    assert demo.returncode != 0
    assert not alive(started)


def test_a_platform_without_a_cpu_build_is_told_what_to_run(monkeypatch):
    monkeypatch.setattr(starting, "has_vllm", lambda: False)
    monkeypatch.setattr(starting.platform, "machine", lambda: "riscv64")

    result = prefixwall("demo")

    assert result.code == 2
    assert "no CPU build" in result.err
    assert "bench probes --simulate" in result.err
