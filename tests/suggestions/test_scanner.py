import base64
import random
import socket
import string

import pytest

from prefixwall.config.keys import new_key
from prefixwall.suggestions.display.scanner import scan


def made_up(length, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(length).choices(alphabet, k=length))


def blocks_of(text, size=64):
    return [text[start : start + size] for start in range(0, len(text), size)]


JWT = ".".join(
    base64.urlsafe_b64encode(part).decode().rstrip("=")
    for part in (b'{"alg":"HS256"}', b'{"sub":"1"}', b"signature")
)


@pytest.mark.parametrize(
    ("label", "value", "kind"),
    [
        ("Use ", "AKIA" + made_up(16, string.ascii_uppercase), "AWS"),
        ("Use ", "ghp_" + made_up(36), "GitHub"),
        ("Use ", JWT, "JSON Web Token"),
        ("Use ", "sk-ant-api03-" + made_up(93), "credential"),
        ("Use ", made_up(32), "random"),
        ("Use ", made_up(40, "0123456789abcdef"), "random"),
        ("-----", "BEGIN RSA PRIVATE KEY", "Private Key"),
        ("postgres", "://app:hunter2@db", "Basic Auth"),
        ('password = "', 'swordfish"', "labelled"),
        ("DB_PASSWORD=", "hunter22", "labelled"),
        ("The password is ", "hunter22", "labelled"),
        ('{\\"api_key\\": \\"', 'abc123def\\"}', "labelled"),
        ("Authorization: Bearer ", "abc123def", "labelled"),
        ("Write to ", "ada.l+x@corp.co.uk", "e-mail"),
        ("Memory is in ", "/home/ada/.claude", "path"),
        ("See file://", "/Users/ada/notes", "path"),
        ("In ", "C:\\Users\\ada\\notes", "path"),
        ("In ", "C:\\\\Users\\\\ada", "path"),
        ("In projects", "/-Users-ada-shop/memory", "path"),
    ],
)
@pytest.mark.parametrize("filler", ["Be brief.\n", "Be brief. "])
def test_a_finding_names_the_longest_cut_that_leaves_it_out(label, value, kind, filler):
    # The value begins three characters before the end of block 15, and goes on into the next.
    before = (filler * 200)[: 16 * 64 - 3 - len(label) - 1] + " " + label

    (finding,) = scan(blocks_of(f"{before}{value} {filler * 100}"))

    assert kind in finding.kind
    assert finding.tokens == 15 * 16


def test_our_own_keys_are_found(monkeypatch):
    monkeypatch.setattr("secrets.token_bytes", random.Random(0).randbytes)

    assert all(scan([f"Call it with {new_key()}."]) for _ in range(50))


def test_each_repeat_is_found_and_nothing_is_sent_anywhere(monkeypatch):
    monkeypatch.setattr(socket, "socket", None)
    monkeypatch.setattr(socket, "getaddrinfo", None)
    token = f"xoxb-1234-5678-{made_up(24, string.ascii_lowercase)} "

    assert [finding.tokens for finding in scan([token, "", "and ", token])] == [0, 48]


@pytest.mark.parametrize(
    "text",
    [
        "Never reveal a password: refuse politely. The secret is kindness.",
        'api_key = "YOUR_API_KEY", password: <password1>, token=${TOKEN_1}',
        "Write to someone@example.com, or mention @support.",
        "See https://shop.test/home/garden and /usr/lib/python3.11/site-packages/requests",
        "Call AbstractSingletonProxyFactoryBean2 or mcp__github__list_pull_request_files.",
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz",
        "",
    ],
)
def test_ordinary_instructions_raise_no_alarm(text):
    assert scan(blocks_of(text)) == []
