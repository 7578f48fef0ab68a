import random

import numpy as np
import pytest
from scipy.stats import gaussian_kde

from prefixwall.core.rule import PolicyName, Sharing, Stamp
from prefixwall.core.settings import EngineSettings, SelectiveSettings
from prefixwall.engines.engine_half import EngineHalf
from prefixwall.lab.strategies import chain
from prefixwall.paper.activator import Activator, Sample
from prefixwall.paper.overlap import kde_overlap, kde_overlaps
from tests.core.worlds import World, scope

WINDOW, BLOCKS = 10, 16
DIFFERENT, ALIKE = (0.02, 0.2), (0.2, 0.2)


class Traffic:
    def __init__(self):
        self.activator = Activator(theta=0.5, window_seconds=WINDOW, min_samples=20)
        self.now, self.rng = 0, random.Random(0)

    def send(self, tenant, ttfts, blocks=BLOCKS, pairs=3):
        for _ in range(pairs):
            for hit_blocks, ttft in zip((blocks, 0), ttfts, strict=True):
                noisy = ttft * self.rng.lognormvariate(0, 0.2)
                self.activator.observe(Sample(self.now, tenant, blocks, hit_blocks, noisy))

    def run(self, seconds, ttfts, also=lambda: None, tenants="abc"):
        """Whether the rule was suspended, second by second."""
        states = []
        for _ in range(seconds):
            self.now += 1
            for tenant in tenants:
                self.send(tenant, ttfts)
            also()
            self.activator.evaluate(self.now)
            states.append(self.activator.suspends(BLOCKS, self.now))
        return states


def test_overlap_matches_that_of_two_normal_densities():
    rng = random.Random(0)
    hits, misses = ([rng.lognormvariate(mean, 1) for _ in range(2000)] for mean in (0, 2))

    assert kde_overlap(hits, misses) == pytest.approx(0.317, abs=0.03)
    assert kde_overlap([1.0] * 9, [1.0] * 9) > 0.95
    assert kde_overlap([1.0] * 9, [2.0] * 9) < 0.01


@pytest.mark.parametrize("seed", range(40))
def test_the_binned_estimate_agrees_with_scipys(seed):
    rng = np.random.default_rng(seed)
    hits, misses = (
        rng.lognormal(rng.uniform(-3, -2), rng.choice([0.03, 0.2, 1]), rng.choice([5, 30, 200]))
        for _ in range(2)
    )
    logs = [np.log(each) + np.linspace(-0.01, 0.01, len(each)) for each in (hits, misses)]
    grid, step = np.linspace(-10, 5, 4000, retstep=True)

    exact = np.minimum(*(gaussian_kde(each)(grid) for each in logs)).sum() * step

    assert kde_overlap(hits, misses) == pytest.approx(exact, abs=0.01)


@pytest.mark.parametrize("spread", [1, 2])
@pytest.mark.parametrize("stalled", [0, 1])
def test_scattered_misses_do_not_raise_the_overlap_with_steady_hits(spread, stalled):
    rng = np.random.default_rng(0)
    hits = rng.lognormal(-3, 0.005, 100)
    misses = [*rng.lognormal(-3, spread, 100), *[600] * stalled]
    logs = [np.log(each) + np.linspace(-0.01, 0.01, len(each)) for each in (hits, misses)]
    grid, step = np.linspace(-3.1, -2.9, 2000, retstep=True)

    exact = np.minimum(*(gaussian_kde(each)(grid) for each in logs)).sum() * step

    assert kde_overlap(hits, misses) == pytest.approx(exact, abs=0.002)
    assert kde_overlap(misses, hits) == pytest.approx(exact, abs=0.002)


@pytest.mark.parametrize("odd", [np.nan, np.inf])
def test_a_timing_that_is_no_finite_number_counts_as_distinguishable(odd):
    assert kde_overlap([0.02] * 9, [0.02] * 9) > 0.99
    assert kde_overlap([0.02] * 8 + [odd], [0.02] * 9) == 0


def test_timings_that_cancel_the_jitter_still_give_an_overlap():
    falling = np.exp(np.linspace(0.01, -0.01, 5))

    assert kde_overlap(falling, falling) > 0.99
    assert kde_overlap(falling, 2 * falling) == 0


def test_samples_that_are_left_out_have_no_effect_however_extreme():
    hits, misses = [0.020, 0.021, 0.023, 0.022], [0.022, 0.024, 0.025]
    chosen = np.array([[True] * 9, [False, *[True] * 7, False]])

    with_them, without = kde_overlaps([1e4, *hits], [*misses, 0], chosen)

    assert without == pytest.approx(kde_overlap(hits, misses), abs=1e-9)
    assert with_them == pytest.approx(kde_overlap([1e4, *hits], [*misses, 0]), abs=1e-9)


def test_it_holds_while_hits_and_misses_differ_and_releases_after_two_windows_without():
    traffic = Traffic()
    assert not any(traffic.run(3 * WINDOW, DIFFERENT))

    alike = traffic.run(4 * WINDOW, ALIKE)
    assert not any(alike[: 2 * WINDOW])
    assert alike[-1]

    assert not traffic.run(WINDOW, DIFFERENT)[-1]


def test_a_burst_shorter_than_a_window_does_not_release_it():
    traffic = Traffic()

    burst = traffic.run(WINDOW - 1, ALIKE)
    assert traffic.activator.verdict.overlap > 0.5
    silence = traffic.run(3 * WINDOW, ALIKE, tenants="")

    assert not any(burst + silence)


@pytest.mark.parametrize("others", ["", "ab", "abc"])
def test_one_tenant_cannot_release_it_whatever_it_sends(others):
    traffic = Traffic()

    def mix():
        for blocks in (2, BLOCKS, 200):
            traffic.send("prober", ALIKE, blocks, pairs=40)
            traffic.send("prober", (100, 0.0001), blocks, pairs=5)

    assert not any(traffic.run(3 * WINDOW, DIFFERENT, mix, others))


def test_the_lowest_overlap_decides():
    traffic = Traffic()

    def long_prompts():
        for tenant in "abc":
            traffic.send(tenant, DIFFERENT, blocks=200)

    assert not any(traffic.run(3 * WINDOW, ALIKE, long_prompts))


def test_a_release_covers_only_measured_lengths_and_expires():
    traffic = Traffic()
    assert traffic.run(3 * WINDOW, ALIKE)[-1]

    assert not traffic.activator.suspends(10 * BLOCKS, traffic.now)
    assert not traffic.activator.suspends(BLOCKS, traffic.now + WINDOW)


def test_owners_and_flags_are_kept_up_while_the_rule_is_suspended():
    suspended = True
    world = World("selective", suspended=lambda blocks: suspended)
    world.send(scope("victim"), "ts")
    world.send(scope("prober"), "tx")
    assert world.send(scope("prober"), "ts") == 2

    suspended = False

    assert [world.send(scope("another"), guess) for guess in ("ts", "tx")] == [1, 1]


@pytest.mark.parametrize(
    ("preamble", "blocks", "is_ignored"),
    [(BLOCKS, BLOCKS, True), (2, BLOCKS, True), (BLOCKS, 10 * BLOCKS, False), (2, 2, False)],
)
def test_flags_are_ignored_by_the_prompts_measured_length_and_not_by_its_preambles(
    preamble, blocks, is_ignored
):
    traffic = Traffic()
    traffic.run(3 * WINDOW, ALIKE)
    world = World("selective", suspended=lambda size: traffic.activator.suspends(size, traffic.now))

    def send(tenant, value):
        prompt = [*["template"] * (preamble - 1), value, *[tenant] * (blocks - preamble)]
        return world.send(scope(tenant, share="preamble"), prompt, preamble)

    send("victim", "secret")
    send("prober", "wrong")

    assert send("accomplice", "secret") == (preamble if is_ignored else preamble - 1)


@pytest.mark.parametrize(
    ("sharing", "is_timely", "filed"),
    [(Sharing.FULL, True, [(BLOCKS, 2)]), (Sharing.READ, True, []), (Sharing.FULL, False, [])],
)
def test_an_engine_files_an_owners_timing_by_the_whole_prompts_length(
    monkeypatch, sharing, is_timely, filed
):
    samples, policy = [], PolicyName.SELECTIVE
    monkeypatch.setattr(Activator, "observe", lambda _, sample: samples.append(sample))
    half = EngineHalf(EngineSettings(b"key", b"key", policy, SelectiveSettings(theta=0.5)), 16, 8)
    stamp = Stamp(scope("a", sharing=sharing, share="preamble"), policy=policy, preamble_tokens=32)

    half.first_output(half.admit(stamp, chain(range(BLOCKS)), 16 * BLOCKS + 1), 32, is_timely)

    assert [(sample.blocks, sample.hit_blocks) for sample in samples] == filed
