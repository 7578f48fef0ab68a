"""The conversation and preamble probes of `audit` and `bench probes`, on real vLLM."""

import json
import os

import pytest

from prefixwall import SMALL_MODEL
from prefixwall.audit.reports.results import Signal, Verdict, named
from prefixwall.audit.runner import run_audit
from prefixwall.audit.settings import COLLUSION_NAMES, PLACED_NAMES, AuditSettings
from prefixwall.audit.statistics.evidence import HINT, NOISE
from prefixwall.lab.bench import probes
from prefixwall.lab.bench.setup import Setup
from prefixwall.lab.local_server import serve_command
from prefixwall.lab.managed_server import ManagedServer
from testbed.environments import ROOT
from testbed.fixtures import OWN
from testbed.servers import BLOCK, FLAGS, NO_KERNELS, running
from testbed.simulated_endpoint import Transcript
from tests.commands import prefixwall

CHECKS = ("chat-system", "pooled-guess", *PLACED_NAMES)


def leaks(server, keys, *only):
    victim, prober, *extras = keys
    # Without a model, a hit shows only in token counts. A hybrid layout needs several blocks.
    size = {"samples": 12, "prompt_tokens": 2 * BLOCK + 8, "victim_sends": 2}
    settings = AuditSettings(server.url, victim, prober, tuple(extras), only=only, **size)
    report = run_audit(settings, Transcript())
    assert not named(report.checks, Verdict.NOT_OFFERED)
    for check in report.checks:
        if check.verdict is Verdict.INCONCLUSIVE:
            # With so few samples, latencies may leave a doubt by chance. Token counts may not.
            assert check.detail in (HINT, NOISE), check.detail
            assert all(
                each.p_value > 0.1
                for level in check.levels[1:]
                for each in level.comparisons
                if each.signal is Signal.CACHED
            )
    return set(named(report.checks, Verdict.LEAK))


@pytest.mark.engine("hybrid")
def test_with_no_protection_both_parts_leak(server):
    server.admin.configure(policy="open")
    assert leaks(server, server.tenants(3), *PLACED_NAMES) == set(PLACED_NAMES)


@pytest.mark.engine("hybrid")
def test_selective_over_preambles_leaks_only_one_that_is_guessed_whole(server):
    """The other probes put their secrets after text that all have sent, where a flag stops them."""
    server.admin.configure(policy="selective")
    assert leaks(server, server.tenants(3), *CHECKS) == {"chat-system"}


@pytest.mark.engine(OWN)
@pytest.mark.timeout(1200)
def test_the_config_that_init_writes_passes_the_whole_audit(tmp_path):
    config = tmp_path / "prefixwall.toml"
    assert prefixwall("init", "--config", config).code == 0
    written = config.read_text()
    admin = ManagedServer(tmp_path, 8)
    assert config.read_text().startswith(written)
    # If the clock shows no hit, every check runs to its last look, where each of some forty levels
    # has a 1% chance of a hint. If it does, as with a model, a hint must last through every look.
    flags = [*FLAGS, "--no-async-scheduling", "--disable-hybrid-kv-cache-manager"]
    flags += ["--worker-cls=scenarios.timed_worker.TimedWorker"]
    env = NO_KERNELS | {"PYTHONPATH": os.pathsep.join([NO_KERNELS["PYTHONPATH"], str(ROOT)])}

    with running(serve_command(SMALL_MODEL, flags, config), admin, env=env) as server:

        def audit(*options):
            victim, prober, *extras = server.tenants(4)
            keys = [f"--victim-key={victim}", f"--prober-key={prober}"]
            keys += [f"--extra-key={key}" for key in extras]
            size = [f"--prompt-tokens={2 * BLOCK + 8}", "--samples=192"]
            result = prefixwall("audit", server.url, *keys, *size, *options, "--json")
            return result.code, json.loads(result.out)

        code, report = audit()
        assert code == 0, report["summary"]
        verdicts = {check["name"]: check["verdict"] for check in report["collusion"]["probes"]}
        assert verdicts == dict.fromkeys(COLLUSION_NAMES, "no_leak_found")
        # The catalogue was at work: it has not counted the colluders' preambles.
        assert admin.metric("prefixwall_catalogue_up") == 1
        assert admin.metric("prefixwall_catalogue_entries", state="suggested") == 0

        admin.configure(policy="open")
        assert audit("--only=pooled-preamble")[0] == 1


@pytest.mark.engine(OWN)
def test_the_simulated_probe_table_equals_the_real_one(tmp_path, monkeypatch):
    for name, value in NO_KERNELS.items():
        monkeypatch.setenv(name, value)
    flags = ["--no-async-scheduling", "--disable-hybrid-kv-cache-manager"]

    def tables(simulate):
        probes.run(Setup(SMALL_MODEL, flags, tmp_path), 2, simulate)
        return json.loads((tmp_path / "probes.json").read_text()) | {"simulated": None}

    assert tables(simulate=False) == tables(simulate=True)
