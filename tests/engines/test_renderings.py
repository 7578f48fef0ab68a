"""The cache of dummy renderings, with a template whose tokens are bytes."""

import asyncio

import pytest

from prefixwall.approvals.bodies import CHAT, read
from prefixwall.engines.renderings import LIFETIME_SECONDS, Renderings
from tests.engines.chat_bodies import body


class Template:
    def __init__(self, text="system: {}"):
        self.text, self.renderings = text, 0

    async def __call__(self, route, body):
        self.renderings += 1
        await asyncio.sleep(0)
        return list(self.text.format(body["messages"][-1]["content"]).encode())


def length(cache, scope=b"acme", system="1", prompt=b"system: hello"):
    return cache.preamble_length(read(CHAT, body("chat", system, "hello")), scope, list(prompt))


@pytest.mark.parametrize(
    ("text", "prompt", "expected"),
    [
        ("system: {}", b"system: hello", 6),
        ("system: {}", b"system: a", 6),
        ("system: {}", b"syntax", 2),
        ("system: {}", b"sys", 3),
        (":{}", b":hello", 0),
        ("{} system", b"a system", 0),
        ("system: no turn", b"system: no turn", 0),
        ("", b"system: hello", 0),
    ],
)
def test_the_preamble_is_the_common_start_less_the_boundary(text, prompt, expected):
    assert asyncio.run(length(Renderings(Template(text)), prompt=prompt)) == expected


def test_a_preamble_serves_its_own_scope_and_opening_until_it_expires():
    now = [0]
    cache = Renderings(template := Template(), clock=lambda: now[0])

    def renderings(**request):
        before = template.renderings
        assert asyncio.run(length(cache, **request)) == 6
        return template.renderings - before

    assert [renderings(), renderings()] == [2, 0]
    assert [renderings(scope=b"other"), renderings(system="2")] == [2, 2]
    now[0] = LIFETIME_SECONDS + 1
    assert renderings() == 2


@pytest.mark.parametrize(("max_bytes", "renderings"), [(100, 6), (6000, 6), (12000, 4)])
def test_the_cache_is_bounded_in_bytes(max_bytes, renderings):
    cache = Renderings(template := Template("x" * 1000 + "{}"), max_bytes=max_bytes)

    for system in "121":
        assert asyncio.run(length(cache, system=system, prompt=b"x" * 1001)) == 998

    assert template.renderings == renderings


def test_requests_that_arrive_together_share_the_work_even_if_the_first_hangs_up():
    cache = Renderings(template := Template())

    async def together():
        first, *others = [asyncio.create_task(length(cache)) for _ in range(3)]
        await asyncio.sleep(0)
        first.cancel()
        return await asyncio.gather(*others)

    assert asyncio.run(together()) == [6, 6]
    assert template.renderings == 2


def test_a_failed_rendering_gives_0_is_tried_again_and_logs_no_text(monkeypatch):
    lines = []
    monkeypatch.setattr("prefixwall.logs.logger.error", lambda *line: lines.append(line))

    async def failing(route, body):
        raise RuntimeError("the secret text")

    cache = Renderings(failing)
    assert asyncio.run(length(cache)) == 0
    cache.render = Template()
    assert asyncio.run(length(cache)) == 6
    assert "RuntimeError" in str(lines)
    assert "secret" not in str(lines)


def test_a_rendering_that_is_under_way_is_forgotten_with_the_rest():
    cache = Renderings(template := Template())

    async def across_a_change():
        early = asyncio.create_task(length(cache))
        while template.renderings < 2:
            await asyncio.sleep(0)
        cache.forget()
        await early
        template.text = "changed: {}"
        return await length(cache, prompt=b"changed: hello")

    assert asyncio.run(across_a_change()) == 7
