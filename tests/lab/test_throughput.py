"""The throughput benchmark's intervals, CPU clock and results file."""

import contextlib
import json
import random
import subprocess
import sys

import pytest

from prefixwall.lab.bench import paired, throughput
from prefixwall.lab.bench.setup import Setup
from prefixwall.lab.bench.throughput import Round, Sizes, cpu_seconds, descendants, report


def test_the_ratios_interval_holds_the_truth_19_times_in_20_under_drift():
    rng, held = random.Random(0), 0
    for _ in range(400):
        speeds = [rng.uniform(1, 3) for _ in range(30)]
        these, those = ([k * s * rng.gauss(1, 0.05) for s in speeds] for k in (0.98, 1))
        low, high = paired.ratio(these, those).ci95
        held += low < 0.98 < high
        assert high - low < 0.1

    assert 0.92 < held / 400 < 0.98


def test_a_difference_has_students_interval_and_one_pair_has_none():
    assert paired.difference([11, 22, 33], [10, 20, 30]).show(2) == "2.00 (-0.48 to 4.48)"
    assert paired.ratio([1], [2]) == (0.5, None)


def test_cpu_time_is_that_of_the_named_process():
    code = "import time; sum(range(10**6)); print(time.process_time(), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as child:
        own_figure = float(child.stdout.readline())
        assert child.pid in descendants()
        assert cpu_seconds([child.pid]) == pytest.approx(own_figure, rel=0.5)
        child.communicate(b"\n")


def test_the_results_keep_the_earlier_keys(tmp_path):
    rounds = {"stock": [Round(1, 100), Round(3, 100)], "isolate": [Round(2, 110), Round(3, 130)]}

    report(Setup("model", [], tmp_path, 2), rounds, Sizes(4, 2, 64, 8))

    results = json.loads((tmp_path / "throughput.json").read_text())
    assert list(results["sizes"]) == ["requests", "concurrency", "prompt_tokens", "output_tokens"]
    assert (results["stock"]["runs"], results["isolate"]["runs"]) == ([1, 1 / 3], [0.5, 1 / 3])
    assert results["ratio"]["mean"] == 0.75
    assert [results[key]["value"] for key in ("overall_ratio", "cpu_ratio")] == [0.8, 1.2]
    assert results["added_cpu_us"]["value"] == 20


def test_each_server_starts_first_in_turn_and_rounds_stay_paired(tmp_path, monkeypatch):
    started = []

    def arm(name):
        started.append(name)
        return contextlib.nullcontext(len(started))

    async def measure(setup, targets, sizes):
        return {name: [Round(number, 0)] for name, number in targets.items()}

    monkeypatch.setattr(throughput, "measure", measure)
    arms = {"stock": lambda: arm("stock"), "isolate": lambda: arm("isolate")}

    rounds = throughput.measure_over_starts(Setup("model", [], tmp_path, 1), arms, None, 2)

    assert started == ["stock", "isolate", "isolate", "stock"]
    assert rounds == {"stock": [(1, 0), (4, 0)], "isolate": [(2, 0), (3, 0)]}
