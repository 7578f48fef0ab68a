"""Finds what looks like a credential, an e-mail address or a personal path in an entry's text.

detect-secrets supplies the patterns for credentials. Only its matching is called, never its
verification, which would send each find to the service that it belongs to.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class
from detect_secrets.filters import heuristic
from detect_secrets.plugins import keyword
from detect_secrets.plugins.base import RegexBasedDetector
from detect_secrets.plugins.high_entropy_strings import (
    Base64HighEntropyString,
    HexHighEntropyString,
)
from detect_secrets.plugins.ip_public import IPPublicDetector

from prefixwall.approvals.entries import BLOCK_TOKENS

# Some patterns take quadratic time or worse, and a tenant chooses the text. So a long line is
# read in short windows, which overlap by more than a match needs.
_WINDOW = 800
_OVERLAP = 300

_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]+@((?:[\w-]+\.)+[^\W\d_]{2,})")
# Reserved for documentation by RFC 2606.
_EXAMPLE_DOMAIN = re.compile(r"(^|\.)(example\.(com|net|org)|example|invalid|test)$", re.IGNORECASE)
# JSON doubles a backslash. Claude Code names a project's folder after its path, with dashes.
_HOME = re.compile(
    r"(?:(?:(?<![\w.])|(?<=\\[nt])|(?<=/mnt/[a-z])|(?<=/var)|(?<=/usr))/(?:home|Users)/"
    r"|[A-Za-z]:(?:\\+|/)(?i:users)(?:\\+|/)|/-(?:home|Users)-)\w[\w.-]*"
)
# Prompts are prose, and detect-secrets knows only assignments.
_IN_PROSE = re.compile(
    r"(?:bearer|(?:password|passphrase|secret|token|api[ _-]?key)(?: is:?|\\?\"?:|=))"
    r"\s*\\?[\"'`]?([^\s\"'`\\]+)",
    re.IGNORECASE,
)
# Each with the group that holds the value. The library's other patterns are for program syntax,
# and one of them takes a minute on a prompt that repeats "pwd".
_QUOTED = {
    keyword.FOLLOWED_BY_COLON_QUOTES_REQUIRED_REGEX: 5,
    keyword.FOLLOWED_BY_EQUAL_SIGNS_QUOTES_REQUIRED_REGEX: 5,
}
_UNQUOTED = {
    keyword.FOLLOWED_BY_COLON_REGEX: 4,
    keyword.FOLLOWED_BY_EQUAL_SIGNS_REGEX: 5,
    _IN_PROSE: 1,
}
_PLACEHOLDER = re.compile(r"your|example|placeholder|xxx|\*\*\*|\.\.\.|[<\[({$]", re.IGNORECASE)
_SHORTEST_PASSWORD = 6
_HEX_RUN = re.compile(r"[0-9a-fA-F]{32,}")
_BASE64_RUN = re.compile(r"[\w+/-]{24,}", re.ASCII)
_HEX, _BASE64 = HexHighEntropyString(), Base64HighEntropyString(limit=4.2)


class Finding(NamedTuple):
    # The start of the block that it begins in, and so the longest cut that leaves all of it out.
    tokens: int
    kind: str
    text: str


class _Match(NamedTuple):
    start: int
    end: int
    kind: str


def scan(blocks: Sequence[str]) -> list[Finding]:
    """In order of position. Where matches overlap, the first one stands for them all."""
    text = "".join(blocks)
    block_ends = list(itertools.accumulate(map(len, blocks)))
    matches = [
        _Match(offset + start, offset + end, kind)
        for offset, window in _windows(text)
        for find in (_known_credentials, _personal_details, _passwords, _random_strings)
        for start, end, kind in find(window)
    ]
    findings, covered = [], 0
    for start, end, kind in sorted(matches, key=lambda match: match.start):
        if start >= covered:
            block = bisect.bisect_right(block_ends, start)
            findings.append(Finding(block * BLOCK_TOKENS, kind, text[start:end]))
        covered = max(covered, end)
    return findings


def _windows(text: str) -> Iterator[tuple[int, str]]:
    for line in re.finditer(r".+", text):
        for start in range(line.start(), line.end(), _WINDOW - _OVERLAP):
            yield start, text[start : min(start + _WINDOW, line.end())]


@functools.cache
def _detectors() -> list[RegexBasedDetector]:
    return [
        detector()
        for detector in get_mapping_from_secret_type_to_class().values()
        if issubclass(detector, RegexBasedDetector) and detector is not IPPublicDetector
    ]


def _known_credentials(text: str) -> Iterator[_Match]:
    for detector in _detectors():
        for pattern in detector.denylist:
            for match in pattern.finditer(text):
                # Some detectors check more than the pattern, such as a token's structure.
                if any(detector.analyze_string(match[0])):
                    yield _Match(
                        match.start(), match.end(), f"a credential ({detector.secret_type})"
                    )


def _personal_details(text: str) -> Iterator[_Match]:
    for match in _EMAIL.finditer(text):
        if not _EXAMPLE_DOMAIN.search(match[1]):
            yield _Match(*match.span(), "an e-mail address")
    for match in _HOME.finditer(text):
        yield _Match(*match.span(), "a personal path")


def _passwords(text: str) -> Iterator[_Match]:
    """A value that its label calls secret. Unquoted, a plain word is taken for prose."""
    for pattern, group in {**_QUOTED, **_UNQUOTED}.items():
        for match in pattern.finditer(text):
            value, *rest = match[group].split() or [""]
            is_value = (pattern in _QUOTED and not rest) or any(map(str.isdigit, value))
            if is_value and len(value) >= _SHORTEST_PASSWORD and not _PLACEHOLDER.search(value):
                start = match.start(group)
                yield _Match(start, start + len(value), "a credential (labelled as one)")


def _random_strings(text: str) -> Iterator[_Match]:
    for pattern, detector in ((_HEX_RUN, _HEX), (_BASE64_RUN, _BASE64)):
        for match in pattern.finditer(text):
            run = match[0]
            if (
                detector.calculate_shannon_entropy(run) > detector.entropy_limit
                and not heuristic.is_sequential_string(run)
                and (detector is _HEX or _is_jumbled(run))
            ):
                yield _Match(*match.span(), "a credential (a random string)")


def _is_jumbled(run: str) -> bool:
    """Paths and long identifiers have high entropy too, but they consist of words."""
    in_words = sum(map(len, re.findall(r"[A-Z]?[a-z]{4,}|[A-Z]{4,}(?=_|$)", run)))
    return in_words < len(run) / 2
