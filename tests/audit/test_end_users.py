"""Servers that treat end users, and requests that name none, in different ways."""

import json

import pytest

from testbed.simulated_endpoint import (
    BLOCK,
    EXTRAS,
    Endpoint,
    Templated,
    audit,
    block_keys,
    error,
    no_usage,
    reuse,
    verdicts,
)

END_USER = ("end-user",)


def user_of(body):
    return body.get("user") or body.get("metadata", {}).get("user_id")


def by_user(key, path, body):
    return key, user_of(body)


def only_named_are_apart(key, path, body):
    return by_user(key, path, body) if user_of(body) else "everyone"


class Stretches(Templated):
    """A named user's preamble goes in the key's common part. So does all that `is_common` picks."""

    def __init__(self, is_common=lambda user: False):
        super().__init__(by_user, noise_ms=0)
        self.is_common, self.stored_blocks = is_common, set()

    def look_up(self, namespace, words):
        (key, user), hits = namespace, 0
        for number, block in enumerate(block_keys(words)):
            is_common = (user and number < self.preamble) or self.is_common(user)
            name = (key if is_common else namespace, block)
            hits += hits == number and name in self.stored_blocks
            self.stored_blocks.add(name)
        return hits * BLOCK


def leaking(report):
    return {name for name, verdict in verdicts(report).items() if verdict == "leak"}


def test_common_system_text_is_told_and_fails_only_on_request():
    report = audit(Stretches(), fail_on=END_USER)

    assert report.exit_code == 0
    assert verdicts(report)["colleague-forged"] == "no_leak_found"
    sharing = [c.name for c in report.routes if reuse(c).get("other_end_user") == "seen"]
    assert sharing == ["chat-system"]
    assert "None showed its conversations" in report.summary
    assert "do share system text" in report.summary
    assert ["--fail-on system-text" in line for line in report.advice] == [True]
    assert leaking(audit(Stretches(), fail_on=("system-text",))) == {"chat-system"}
    assert audit(Templated(by_user), fail_on=(*END_USER, "system-text")).exit_code == 0


def test_a_pass_for_system_text_alone_claims_nothing_of_conversations():
    report = audit(Templated(), "chat-system", fail_on=END_USER)

    assert (report.exit_code, "conversations" in report.summary) == (0, False)


def test_one_cache_for_a_keys_users_fails():
    report = audit(Templated(), "chat", "chat-system", "colleague-forged", fail_on=END_USER)

    assert leaking(report) == {"chat", "colleague-forged"}
    assert any('unless scope = "pooled"' in line for line in report.advice)


def test_forged_system_text_that_reaches_a_request_with_no_user_fails():
    """Preambles are kept in the very cache that such requests use."""
    report = audit(Stretches(lambda user: not user), fail_on=END_USER)

    assert leaking(report) == {"colleague-forged"}
    assert report.side_doors[-1].detail.startswith("with no user named, other end user")


def test_forged_system_text_that_reaches_a_named_user_fails():
    class SearchesColleagues(Stretches):
        """Looks for a preamble in all that the key has sent."""

        def look_up(self, namespace, words):
            keys, key = block_keys(words), namespace[0]
            found = sum(key in self.senders[block] for block in keys[: self.preamble])
            for block in keys:
                self.senders[block].add(key)
            return max(found * BLOCK, super().look_up(namespace, words))

    report = audit(SearchesColleagues(), fail_on=END_USER)

    assert leaking(report) == {"colleague-forged"}
    assert report.side_doors[-1].detail.startswith("other end user")


def test_forging_is_tried_only_on_request_and_is_no_pass_without_the_template():
    assert "colleague-forged" not in verdicts(audit(Templated(by_user)))

    report = audit(Endpoint(by_user), fail_on=END_USER)

    assert verdicts(report)["colleague-forged"] == "not_offered"
    assert "colleague-forged" in report.summary.partition("could not be tested")[2]


@pytest.mark.parametrize("usage", [{}, {"usage": no_usage}], ids=["counts", "clock"])
def test_a_leak_of_only_the_requests_that_name_no_user_is_found_on_every_route(usage):
    checks = ("completions", "chat", "messages", "dropped-salt", "pooled-guess")

    report = audit(Endpoint(only_named_are_apart, **usage), *checks, extra_keys=EXTRAS[:1])

    assert leaking(report) == set(checks)
    assert all(check.detail.startswith("with no user named, ") for check in report.checks)


def demands_a_user(request):
    return request.method == "POST" and not user_of(json.loads(request.content)) and error(400)


@pytest.mark.parametrize(
    ("behaviour", "outcome"),
    [
        ({"namespace": by_user}, "no leak showed"),
        ({"namespace": lambda key, _, body: user_of(body) and key}, "no caching showed"),
        ({"fault": demands_a_user}, "the server refuses the request"),
    ],
)
def test_a_pass_says_what_became_of_requests_that_name_no_user(behaviour, outcome):
    report = audit(Endpoint(**behaviour), "chat")

    assert report.exit_code == 0
    assert f"with no user named, {outcome}" in report.routes[0].detail


def test_a_failure_with_no_user_named_withholds_the_pass():
    endpoint = Endpoint(fault=lambda request: demands_a_user(request) and error(500))

    assert audit(endpoint, "chat").exit_code == 3
