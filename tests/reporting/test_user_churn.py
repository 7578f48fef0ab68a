"""The alert for a client that names a new user in each request, on a clock that the tests move."""

import json
import random
import sys
from itertools import count

import pytest

from prefixwall.http.conversations import continues_conversation
from prefixwall.reporting import user_churn
from prefixwall.reporting.user_churn import CREDIT, QUIET_SECONDS, RUN, RUN_SECONDS, ChurnWatch

NAMES = (f"user-{number}" for number in count())


@pytest.fixture
def alerts(monkeypatch):
    lines = []
    monkeypatch.setattr(user_churn.logger, "warning", lambda line: lines.append(json.loads(line)))
    return lines


def alert_times(alerts, requests, replicas=1):
    """`requests` are (time, user, continues), which go to the replicas in turn."""
    now, times = 0, []
    watches = [ChurnWatch(lambda: now) for _ in range(replicas)]
    for number, (now, user, continues) in enumerate(sorted(requests)):
        watches[number % replicas].note("acme", user, continues)
        times += [now] * len(alerts)
        alerts.clear()
    assert sum(watch.collect()[0].samples[0].value for watch in watches) == len(times)
    return times


def chats(per_second, seconds, turns=(2, 8), seed=0):
    """Each user has one conversation, with half a minute between turns on average."""
    rng, requests = random.Random(seed), []
    for _ in range(int(per_second * seconds)):
        user, now = next(NAMES), rng.uniform(0, seconds)
        for turn in range(rng.randint(*turns)):
            requests.append((now, user, turn > 0))
            now += 5 + rng.expovariate(1 / 25)
    return requests


def renamed(requests):
    return [(now, next(NAMES), continues) for now, _, continues in requests]


@pytest.mark.parametrize(("gap", "first"), [(0.125, RUN_SECONDS), (1, RUN_SECONDS), (5, 235)])
def test_it_takes_a_minute_and_a_run_and_then_ten_minutes(alerts, gap, first):
    requests = [(step * gap, next(NAMES), True) for step in range(int(1500 / gap))]
    assert alert_times(alerts, requests) == [first + step * QUIET_SECONDS for step in range(3)]


@pytest.mark.parametrize("replicas", [1, 3, 8])
@pytest.mark.parametrize("per_second", [0.2, 5])
def test_lasting_names_raise_none_even_behind_round_robin(alerts, replicas, per_second):
    requests = chats(per_second, 3600)
    assert not alert_times(alerts, requests, replicas)
    assert len(alert_times(alerts, renamed(requests), replicas)) >= replicas


@pytest.mark.parametrize("per_second", [0.2, 1, 20])
@pytest.mark.parametrize("replicas", [1, 3])
def test_a_restart_in_the_middle_of_conversations_raises_none(alerts, per_second, replicas):
    later = [each for each in chats(per_second, 900, turns=(5, 20)) if each[0] > 600]
    assert not alert_times(alerts, later, replicas)
    assert alert_times(alerts, renamed(later), replicas)


def test_users_who_each_ask_one_question_raise_none(alerts):
    assert not alert_times(alerts, chats(2, 3600, turns=(1, 1)))


def test_a_client_that_goes_wrong_later_is_noticed(alerts):
    honest = [(0, "ann", False), (1, "ann", True)]
    wrong = [(2 + step, next(NAMES), True) for step in range(500)]
    assert alert_times(alerts, honest + wrong) == [2 + CREDIT + RUN_SECONDS]


def test_tenants_are_judged_apart_and_no_user_is_logged(alerts):
    now = 0
    watch = ChurnWatch(lambda: now)
    for now in range(100):
        watch.note("honest", f"name-{now}", False)
        watch.note("honest", f"name-{now}", True)
        watch.note("careless", f"name-{now}", True)
    (alert,) = alerts
    assert alert.keys() == {"event", "tenant", "requests", "advice"}
    assert (alert["event"], alert["tenant"]) == ("user_churn_suspected", "careless")
    assert alert["requests"] >= RUN
    assert "name-" not in str(alert)


def test_its_memory_does_not_grow_with_users_or_tenants():
    watch, blocks = ChurnWatch(), []
    for _ in range(3):
        for _ in range(user_churn.MOST_USERS):
            watch.note(next(NAMES), next(NAMES), True)
        blocks.append(sys.getallocatedblocks())
    assert blocks[-1] - blocks[0] < user_churn.MOST_TENANTS / 2


def roles(*names):
    return [{"role": name, "content": "Hi"} for name in names]


@pytest.mark.parametrize(
    ("body", "continues"),
    [
        ({"messages": roles("system", "user", "assistant", "user")}, True),
        ({"messages": roles("user", "assistant", "tool")}, True),
        ({"input": [*roles("user"), {"type": "function_call"}, {"output": "1"}]}, True),
        ({"input": "Go on", "previous_response_id": "resp_1"}, True),
        ({"messages": roles("system", "user")}, False),
        ({"messages": roles("system", "assistant", "user")}, False),
        ({"messages": roles("user", "assistant")}, False),
        ({"prompt": "Hi"}, False),
        ({"messages": [*roles("user"), None, {"role": []}, 1]}, False),
    ],
)
def test_what_continues_a_conversation(body, continues):
    assert continues_conversation(body) is continues
