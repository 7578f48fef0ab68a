"""An approval under dated.jinja, which prints the date and two switches before the system text."""

import time

import pytest

from testbed.servers import BLOCK, fresh_text
from tests.engines.chat_bodies import PATHS, cached
from tests.engines.waiting import eventually

pytestmark = pytest.mark.engine("dated")

# The first is the template's own.
DAY_SECONDS, FOLLOWS_WITHIN_SECONDS = 15, 5
# With the template's text, two blocks and a part.
WORDS = 60
FORMS = [
    *((route, {}) for route in PATHS),
    ("chat", {"reasoning_effort": "low"}),
    ("chat", {"chat_template_kwargs": {"enable_thinking": False}}),
    ("responses", {"reasoning": {"effort": "low"}}),
    ("responses", {"chat_template_kwargs": {"enable_thinking": False}}),
    ("messages", {"output_config": {"effort": "low"}}),
]


def on_one_day(action):
    """Its result, from a run that begins when the day is old enough and ends before midnight."""
    while True:
        time.sleep(max(0, FOLLOWS_WITHIN_SECONDS - time.time() % DAY_SECONDS))
        day, result = time.time() // DAY_SECONDS, action()
        if time.time() // DAY_SECONDS == day:
            return result


def test_an_approval_follows_midnight_and_holds_under_the_switches_on_every_api(server):
    keys, system, question = server.tenants(3), fresh_text(WORDS), fresh_text(WORDS)

    def hits(route="chat", purge=True, **fields):
        def send():
            if purge:
                server.admin.purge()
            return [cached(server, key, route, system, question, **fields) // BLOCK for key in keys]

        return on_one_day(send)

    assert hits() == [0, 0, 0]
    with server.admin.catalogue() as catalogue:
        (entry,) = eventually(catalogue.entries)
        catalogue.approve(entry.id, "test")
    server.admin.wait_for_catalogue()
    assert hits() == [0, 2, 2]

    time.sleep(DAY_SECONDS - time.time() % DAY_SECONDS)
    # The first sender misses, though yesterday's copy is still cached.
    assert hits(purge=False) == [0, 2, 2]

    for route, fields in FORMS:
        assert hits(route, **fields) == [0, 2, 2], (route, fields)
    assert hits(chat_template_kwargs={"date_string": "a tenant's own"}) == [0, 0, 0]
    assert server.admin.status()["stopped_entries"] == {}
