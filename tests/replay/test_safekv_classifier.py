"""The classifier without its model. scenarios/test_safekv.py has the real one."""

import sys

import pytest

from prefixwall.errors import PrefixWallError
from prefixwall.lab.safekv.classifier import PATTERNS, Classifier

EXAMPLES = {
    "e-mail address": "pat.lee+shop@mail.example.org",
    "international phone number": "+44 7700 900461",
    "US phone number": "(415) 555-0132",
    "social security number": "078-05-1120",
    "payment card": "4111 1111 1111 1111",
    "IBAN": "DE89 3704 0044 0532 0130 00",
    "IP address": "192.0.2.17",
    "date of birth": "born on 4 May 1971",
    "document number": "passport number is 533812947",
    "API key": "sk-notreal0123456789abcdef",
    "private key": "-----BEGIN RSA PRIVATE KEY-----",
    "password": "password: hunter22",
}


@pytest.fixture(autouse=True)
def _without_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)


@pytest.mark.parametrize("name", PATTERNS)
def test_a_pattern_decides_without_the_model(name):
    classifier = Classifier("never loaded")

    assert PATTERNS[name].search(EXAMPLES[name])
    assert classifier.first_finding(f"Note: {EXAMPLES[name]}.") == len("Note: ")
    costs = classifier.costs()
    assert (costs["texts"], costs["flagged_by_patterns"], costs["model_seconds"]) == (1, 1, 0)


@pytest.mark.parametrize(
    "text", ["It costs $41,500.", "On 2024-05-17 at 10:30", "pi is 3.14159265358979323", "v1.2.3"]
)
def test_ordinary_numbers_match_no_pattern(text):
    assert Classifier().by_patterns(text) is None


@pytest.mark.parametrize(
    ("start", "stop", "found"), [(0, 3, None), (0, 5, 3), (9, 20, 3), (16, 20, None)]
)
def test_a_finding_counts_if_it_reaches_into_the_stretch(start, stop, found):
    assert Classifier().by_patterns("to a@example.com now", start, stop) == found


def test_without_torch_the_error_says_what_to_install():
    with pytest.raises(PrefixWallError, match="pip install torch transformers"):
        Classifier("never loaded").first_finding("No pattern matches this.")
