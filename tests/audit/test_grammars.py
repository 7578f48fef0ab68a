"""The checks of compiled grammars, on a simulated clock."""

import json

import pytest

from testbed.simulated_endpoint import Endpoint, audit, by_key, error, pooled, reuse, verdicts

CHECKS = ("grammar", "tool-grammar")


class Compiling(Endpoint):
    """Keeps whole grammars in one namespace and single schemas in another. None keeps nothing."""

    def __init__(self, whole, parts=None, compile_ms=100, **options):
        super().__init__(**options)
        self.whole, self.parts, self.compile_ms, self.compiled = whole, parts, compile_ms, set()

    def generate(self, key, path, body):
        output = body.get("response_format") or body.get("output_config")
        strict = [tool for tool in body.get("tools", ()) if '"strict"' in json.dumps(tool)]
        schemas = [output] if output else strict
        if schemas and not self.recalls(self.whole, key, schemas):
            new = [each for each in schemas if not self.recalls(self.parts, key, each)]
            self.now += self.compile_ms / 1000 * ("pattern" in json.dumps(new))
        return super().generate(key, path, body)

    def recalls(self, namespace, key, value):
        entry = json.dumps([namespace and namespace(key, None, None), value])
        known = entry in self.compiled
        self.compiled.add(entry)
        return known and namespace


@pytest.mark.parametrize(
    ("whole", "parts", "expected"),
    [
        (pooled, pooled, ("leak", "leak")),
        (by_key, pooled, ("leak", "leak")),
        (pooled, None, ("leak", "no_leak_found")),
        (by_key, by_key, ("no_leak_found", "no_leak_found")),
        (by_key, None, ("no_leak_found", "no_leak_found")),
    ],
)
def test_whole_grammars_and_single_tools(whole, parts, expected):
    report = audit(Compiling(whole, parts), *CHECKS)
    assert verdicts(report) == dict(zip(CHECKS, expected, strict=True))
    assert {reuse(check)["same_key"] for check in report.checks} == {"seen"}


def test_the_default_run_fails_on_grammars_alone():
    report = audit(Compiling(pooled, pooled))
    assert [name for name, verdict in verdicts(report).items() if verdict == "leak"] == [*CHECKS]
    assert report.exit_code == 1
    assert any("compiled grammars" in line for line in report.advice)


def test_a_server_with_only_the_messages_api():
    endpoint = Compiling(pooled, pooled, fault=lambda r: "chat" in r.url.path and error(404))
    checks = audit(endpoint, *CHECKS).checks
    assert [(check.path, check.verdict) for check in checks] == [("/v1/messages", "leak")] * 2


def refusing(status):
    return Endpoint(fault=lambda request: b"pattern" in request.content and error(status))


@pytest.mark.parametrize(
    ("endpoint", "reason"), [(Endpoint, "ms would have shown"), (lambda: refusing(400), "HTTP 400")]
)
def test_a_check_that_cannot_run_says_so_and_is_no_pass(endpoint, reason):
    alone = audit(endpoint(), *CHECKS)
    assert (verdicts(alone), alone.exit_code) == (dict.fromkeys(CHECKS, "not_offered"), 3)
    assert all(reason in check.detail for check in alone.checks)
    beside = audit(endpoint(), "chat", *CHECKS)
    assert beside.exit_code == 0
    assert "could not be tested: grammar, tool-grammar" in beside.summary


@pytest.mark.parametrize(
    "endpoint", [refusing(500), Compiling(pooled, pooled, compile_ms=50, noise_ms=2000)]
)
def test_a_failure_or_noise_is_not_taken_for_the_lack_of_a_cache(endpoint):
    assert verdicts(audit(endpoint, *CHECKS)) == dict.fromkeys(CHECKS, "inconclusive")


def test_hits_in_the_prefix_cache_do_not_vouch_for_the_control():
    class Rendering(Endpoint):
        def render(self, body):
            return list(json.dumps(body.get("tools"))) + super().render(body)

    report = audit(Rendering(ms_per_token=0), "tool-grammar")
    assert verdicts(report) == {"tool-grammar": "not_offered"}


def test_the_checks_take_their_share_of_alpha():
    alone, together = (audit(Compiling(by_key), "chat", *more).method for more in ((), CHECKS))
    assert together.p_threshold < alone.p_threshold
