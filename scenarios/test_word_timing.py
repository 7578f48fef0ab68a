"""Times text that another tenant has sent against text that nobody has.

The search for holders cannot see the tokenizer's cache of words, which is in native code.
"""

import random
import statistics
import time

import pytest

from testbed.servers import Servers

pytestmark = pytest.mark.engine("own")

PAIRS, REPEATS = 20, 200
# Each is one token, made by many merges. So all orders of them cost the same.
PARTS = """
    information development government environment international understanding communication
    organization relationship performance management technology
""".split()  # noqa: SIM905
BODIES = {
    "/tokenize": lambda text: {"prompt": text},
    "/v1/chat/completions": lambda text: {
        "messages": [{"role": "user", "content": text}],
        "max_tokens": 1,
    },
}


@pytest.fixture
def new_servers(tmp_path_factory):
    """The cache takes no more words once it is full, so the server must be new."""
    servers = Servers(tmp_path_factory.mktemp, quick=True)
    yield servers
    servers.stop()


@pytest.mark.parametrize("name", ["stock", "isolate", "sglang-stock", "sglang-isolate"])
def test_a_word_that_another_tenant_has_sent_is_no_quicker(new_servers, name):
    server, rng = new_servers.get(name), random.Random(0)
    victim, prober = server.tenants(2)
    words = [" " + "".join(rng.sample(PARTS, len(PARTS))) for _ in range(2 * PAIRS)]
    sent, unsent = words[:PAIRS], words[PAIRS:]

    def seconds(path, key, text):
        start = time.perf_counter()
        response = server.post(path, key, **BODIES[path](text))
        # A chat that is too long is refused once it has been tokenized, so no model blurs the time.
        assert response.is_success or "tokens" in response.text, response.text
        return time.perf_counter() - start

    def probe(path, word):
        return min(seconds(path, prober, word * REPEATS) for _ in range(5))

    for path in BODIES:
        seconds(path, victim, "".join(sent))
    # Fills the cache, or the first of a probe's repeats would put its word there.
    for path in [*BODIES] * 5:
        filler = ("".join(rng.choices("abcdefghijklmnop", k=6)) for _ in range(3000))
        seconds(path, prober, " ".join(filler))

    for path in BODIES:
        pairs = zip(sent, unsent, strict=True)
        ratio = statistics.median(probe(path, new) / probe(path, old) for old, new in pairs)
        print(f"{name} {path}: an unsent word takes {ratio:.2f} times as long")
        assert ratio > 1.2 if name.endswith("stock") else ratio == pytest.approx(1, abs=0.07)
