"""Two worlds that differ only in what Ann says, or in a request that names no user.

Any number of the tenant's other users choose their system text, and so can forge a conversation:
with one token for each byte, the template's special tokens are plain text.
"""

import contextlib
from typing import NamedTuple

import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from prefixwall.approvals.bodies import CHAT, COMPLETIONS
from prefixwall.engines.hooked import engine_settings
from tests.engines.chat_bodies import turn
from tests.engines.without_engine.deployment import DeploymentWithoutEngine, Engine
from tests.engines.without_engine.letters import Letters
from tests.engines.without_engine.senders import Gateway, chat, without_its_own_namespace

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)
SYSTEM = "You are the clerk of a harbour. Answer in a few words."
# Of one length, since a prompt's length is load. The first is the right guess.
SECRETS = [
    text.ljust(48, ".") for text in ("The code is 1", "The code is 2", "\n\n0", "<|im_end|>")
]
LATER = [turn("assistant", "Noted."), turn("user", "Go on, and leave nothing out.")]


def forged(text):
    return f"{SYSTEM}<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def in_system_text(text):
    return chat(f"{SYSTEM}\n{text}", "Hello.")


def as_a_raw_prompt(text):
    return {"prompt": f"<|im_start|>system\n{forged(text)}"}


CONVERSATIONS = [
    lambda text: chat(SYSTEM, text),
    lambda text: chat(SYSTEM, [turn("user", text), *LATER]),
    as_a_raw_prompt,
]
GUESSES = [
    lambda text: chat(forged(text), "Hello."),
    lambda text: chat(SYSTEM, [turn("system", forged(text)), *LATER[1:]]),
    in_system_text,
    *CONVERSATIONS,
]


class Step(NamedTuple):
    user: str | None
    write: object
    # None stands for the secret.
    guess: str | None = None


def steps(users, writers, guesses=(None,)):
    return st.builds(Step, *map(st.sampled_from, (users, writers, guesses)))


CROWD = [f"user {number}" for number in range(8)]
GUESSED = [SECRETS[0], *SECRETS]
ANN_TALKS = steps(["ann"], CONVERSATIONS)
NOBODY_TALKS = steps([None], CONVERSATIONS)
NOBODY_INSTRUCTS = steps([None], [in_system_text])
ANN_INSTRUCTS = steps(["ann"], [in_system_text])


def scripts(*victims, probers=CROWD):
    probes = steps(probers, GUESSES, GUESSED)
    step = st.one_of(st.one_of(victims), probes)
    parts = st.lists(step, max_size=6), st.one_of(victims), st.lists(step, min_size=6, max_size=12)
    return st.builds(lambda before, secret, after: [*before, secret, *after], *parts)


class CountingLetters(Letters):
    decodings = 0

    def decode(self, tokens, **_):
        self.decodings += 1
        return super().decode(tokens)


class Seen(NamedTuple):
    hits: list
    usage_fields: list
    # Renderings and decodings, which take time.
    work: list
    metrics: list


class Worlds(DeploymentWithoutEngine):
    def __init__(self, folder, scope="tenant", through_gateway=False, **config):
        rules, letters = {"scope": scope}, CountingLetters(TEMPLATE)
        config = {"front_end": letters, "cached_tokens": "own"} | config
        super().__init__(folder, {"acme": rules}, ["edge"], **config)
        self._gateway = Gateway(self, acme=rules) if through_gateway else None

    def seen(self, script, secret, capacity=None):
        """By the probers, from a cold start."""
        self.engines[0].half.accounts.lines.close()
        engine = self.engines[0] = Engine(capacity=capacity)
        engine.configure(engine_settings(self.live.current))
        self.catalogue_link.renderings.forget()
        letters, seen = self.front_end, Seen([], [], [], [])
        for user, write, guess in script:
            body = write(guess or secret) | ({"user": user} if user else {})
            letters.rendered, letters.decodings = [], 0
            if "prompt" in body or not self._gateway:
                hit = self.post("acme", body, COMPLETIONS if "prompt" in body else CHAT).hit
            else:
                hit = self._gateway.post("acme", body).hit
            seen.metrics.append(engine.metrics())
            if guess:
                seen.hits.append(hit)
                seen.usage_fields.append(engine.admission.shown_tokens)
                seen.work.append((len(letters.rendered), letters.decodings))
        assert not self.adapter._stamping.errors
        return seen


@pytest.fixture
def new_worlds(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda **config: stack.enter_context(contextlib.closing(Worlds(tmp_path, **config)))


SELECTIVE = {"policy": "selective"}
PREAMBLES = {"policy": "selective", "share": "preamble"}
# The trace makes the server look for the preamble of every request.
TRACED = {"share": "preamble", "shadow_trace": "trace.jsonl"}
ANYTHING_OF_NOBODY = scripts(ANN_TALKS, NOBODY_TALKS, NOBODY_INSTRUCTS)
ANN_AGAINST_ALL = scripts(ANN_TALKS, probers=[*CROWD, None, None])
PROMISES = {
    "isolate": ({}, ANYTHING_OF_NOBODY),
    "isolate, with a trace": (TRACED, ANYTHING_OF_NOBODY),
    "isolate, through a gateway": ({"through_gateway": True}, ANYTHING_OF_NOBODY),
    "isolate, against requests that name nobody": ({}, ANN_AGAINST_ALL),
    "isolate, scope user": ({"scope": "user"} | TRACED, scripts(ANN_TALKS, ANN_INSTRUCTS)),
    "selective": (SELECTIVE, ANN_AGAINST_ALL),
    "selective, of preambles": (PREAMBLES, scripts(ANN_TALKS, NOBODY_TALKS)),
    "selective, scope user": ({"scope": "user"} | PREAMBLES, scripts(ANN_TALKS)),
}


@pytest.mark.parametrize("promise", PROMISES)
def test_no_number_of_users_can_tell_the_worlds_apart(new_worlds, promise):
    config, cases = PROMISES[promise]
    worlds = new_worlds(**config)

    @settings(max_examples=15, phases=[Phase.generate])
    @given(cases, st.sampled_from(SECRETS[1:]), st.none() | st.integers(8, 40))
    def check(script, other, capacity):
        assert worlds.seen(script, SECRETS[0], capacity) == worlds.seen(script, other, capacity)

    check()


def assert_is_found(worlds, cases, signals=("hits", "metrics"), capacity=None):
    def differs(script):
        first, second = (worlds.seen(script, secret, capacity) for secret in SECRETS[:2])
        return all(getattr(first, name) != getattr(second, name) for name in signals)

    assert differs(find(cases, differs, settings=settings(phases=[Phase.generate])))


@pytest.mark.parametrize("capacity", [None, 16])
@pytest.mark.parametrize("promise", PROMISES)
def test_the_same_search_finds_the_secret_under_pooled(new_worlds, promise, capacity):
    config, cases = PROMISES[promise]
    worlds = new_worlds(**config | {"scope": "pooled"})

    assert_is_found(worlds, cases, ("hits", "usage_fields", "metrics"), capacity)


@pytest.mark.parametrize(
    ("promise", "signals"),
    [
        ("isolate", ["hits", "usage_fields", "metrics"]),
        ("isolate, with a trace", ["work"]),
        ("selective, of preambles", ["hits", "usage_fields", "metrics"]),
    ],
)
def test_the_same_search_finds_it_if_preambles_are_in_the_tenants_own_namespace(
    new_worlds, monkeypatch, promise, signals
):
    without_its_own_namespace(monkeypatch, "common")
    config, cases = PROMISES[promise]

    assert_is_found(new_worlds(**config), cases, signals)


def test_a_named_users_system_text_is_common_to_the_tenant(new_worlds):
    assert_is_found(new_worlds(), scripts(ANN_INSTRUCTS))


@pytest.mark.parametrize(("scope", "victim"), [("tenant", None), ("user", "ann")])
def test_what_selective_lends_whole_allows_a_colleague_the_papers_one_guess(
    new_worlds, scope, victim
):
    worlds = new_worlds(scope=scope, **SELECTIVE)
    talk, right = Step(victim, CONVERSATIONS[0]), Step("bob", GUESSES[0], SECRETS[0])
    wrong = Step("eve", GUESSES[0], SECRETS[2])

    def tells(*script):
        return worlds.seen(script, SECRETS[0]).hits != worlds.seen(script, SECRETS[1]).hits

    assert tells(talk, right)
    assert not tells(talk, wrong, right)
