"""Caches that show a prompt only once it has been sent several times."""

import random
from collections import Counter

import pytest

from prefixwall.errors import PrefixWallError
from testbed.simulated_endpoint import (
    EXTRAS,
    VICTIM,
    Endpoint,
    audit,
    by_key,
    no_usage,
    openai_usage,
    pooled,
    verdicts,
)


def replicas(count, namespace):
    rng = random.Random(count)
    return lambda *request: (rng.randrange(count), namespace(*request))


class Reluctant(Endpoint):
    """Keeps a prompt only once it has come so many times."""

    def __init__(self, sightings, namespace, **options):
        super().__init__(namespace, **options)
        self.sightings, self.seen = sightings, Counter()

    def look_up(self, namespace, words):
        start = (namespace, *words[:48])
        self.seen[start] += 1
        return super().look_up(namespace if self.seen[start] >= self.sightings else None, words)


class Spilling(Endpoint):
    """Each key has a replica of its own, and a prompt that is sent often spreads to the others."""

    def __init__(self, sends, **options):
        super().__init__(**options)
        self.sends, self.seen = sends, Counter()

    def look_up(self, namespace, words):
        start = tuple(words[:48])
        self.seen[start] += namespace == VICTIM
        if self.seen[start] < self.sends:
            return super().look_up(namespace, words)
        return max(super().look_up(namespace, words), super().look_up("everyone", words))


@pytest.mark.parametrize(("sightings", "sends"), [(2, 2), (3, 5), (4, 5), (20, 25)])
def test_a_guess_that_only_warms_the_cache_for_the_control_is_no_pass(sightings, sends):
    (check,) = audit(Reluctant(sightings, pooled), "chat").routes
    assert (check.verdict, check.victim_sends) == ("leak", sends)
    assert audit(Reluctant(sightings, by_key), "chat").exit_code == 0


def test_too_few_sends_are_inconclusive():
    report = audit(Reluctant(3, pooled), "chat", victim_sends=2)
    assert report.exit_code == 3
    assert any("--victim-sends" in line for line in report.advice)


@pytest.mark.parametrize(
    ("count", "usage"), [(4, openai_usage), (12, no_usage), (32, openai_usage)]
)
def test_replicas_do_not_hide_a_leak(count, usage):
    assert audit(Endpoint(replicas(count, pooled), usage=usage), "chat").exit_code == 1
    assert audit(Endpoint(replicas(count, by_key), usage=usage), "chat").exit_code == 0


@pytest.mark.parametrize("sends", [5, 25])
def test_a_pass_needs_a_busy_victim_too(sends):
    report = audit(Spilling(sends), "chat", "messages")
    assert verdicts(report) == {"chat": "leak", "messages": "leak"}


def test_a_number_of_sends_can_be_fixed():
    assert audit(Spilling(40), "chat", victim_sends=40).exit_code == 1
    with pytest.raises(PrefixWallError, match="--victim-sends must be"):
        audit(Endpoint(), victim_sends=1)


def test_only_one_check_pays_for_the_busy_victim():
    report = audit(Endpoint(by_key), "chat", "responses", "messages")
    assert ["25 sends" in check.detail for check in report.routes] == [True, False, False]
    assert report.requests < 900


def test_hit_counters_behind_replicas():
    assert audit(Endpoint(replicas(16, by_key), metrics_for=[None]), "metrics").exit_code == 1


def test_a_pooled_guess_behind_replicas():
    endpoint = Endpoint(replicas(12, pooled))
    assert audit(endpoint, "pooled-guess", extra_keys=EXTRAS[:1], prompt_tokens=48).exit_code == 1
