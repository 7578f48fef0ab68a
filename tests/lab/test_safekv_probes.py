"""`bench probes --baseline safekv`, with the patterns alone for a classifier."""

import json
import sys

import pytest

from prefixwall.lab import strategies
from prefixwall.lab.bench.safekv_probes import SECRETS, Remembering, SafeKVTarget
from prefixwall.lab.safekv.classifier import Classifier
from prefixwall.lab.safekv.rules import MONITOR_HITS
from tests.commands import prefixwall


@pytest.fixture
def _patterns_only(monkeypatch):
    monkeypatch.setattr(Classifier, "by_model", lambda *_: None)


def probes(out, *flags):
    return prefixwall("bench", "probes", "--simulate", "--secrets", 2, "--out", out, *flags)


@pytest.mark.usefixtures("_patterns_only")
def test_the_baseline_adds_one_key_and_changes_no_other(tmp_path):
    probes(tmp_path)
    without = json.loads((tmp_path / "probes.json").read_text())

    result = probes(tmp_path, "--baseline", "safekv")

    results = json.loads((tmp_path / "probes.json").read_text())
    table = results.pop("safekv")["told_apart"]
    assert results == without
    assert table.keys() == strategies.STRATEGIES.keys()
    assert (table["dictionary"]["e-mail"], table["dictionary"]["price"]) == (0, 2)
    assert "simulated" in result.out


@pytest.mark.usefixtures("_patterns_only")
@pytest.mark.parametrize(
    ("strategy", "reopens", "found"),
    [
        # Only the guess that meets the closed template goes unanswered.
        (strategies.dictionary, True, 14),
        (strategies.dictionary, False, MONITOR_HITS),
        # Wrong guesses hit nothing, so the monitor has nothing to count.
        (strategies.first_block, False, 15),
    ],
)
def test_how_far_the_monitor_bounds_a_prober(strategy, reopens, found):
    classifier = Remembering(Classifier())

    def target():
        return SafeKVTarget(classifier, SECRETS["price"], strategies.capacity_for(15), reopens)

    assert strategies.told_apart(strategy, target, 15) == found


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--baseline", "noise"], "must be safekv"),
        (["--pii-model", "any"], "needs --baseline"),
        (["--baseline", "safekv", "--pii-model", "never loaded"], "pip install torch"),
    ],
)
def test_a_baseline_that_cannot_run_is_refused(tmp_path, monkeypatch, flags, message):
    monkeypatch.setitem(sys.modules, "torch", None)

    result = probes(tmp_path, *flags)

    assert (result.code, message in result.err, list(tmp_path.iterdir())) == (2, True, [])
