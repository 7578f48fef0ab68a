"""The Activator on the real engine's TTFTs. Batching is what makes hits and misses alike here."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.servers import fresh_tokens

WINDOW = 2.5


@pytest.mark.engine("selective")
def test_it_holds_while_hits_show_and_releases_under_sustained_batching(server):
    rig = server.rig
    rig.configure(theta=0.4, activator_window=WINDOW, activator_samples=5)
    tenants, (manipulator, victim, *probers) = server.tenants(4), server.tenants(5)
    own = {key: fresh_tokens(1) for key in [*tenants, manipulator]}

    def send(key, *prompts):
        server.post("/v1/completions", key, prompt=prompts, max_tokens=1).raise_for_status()

    def suspended():
        return rig.metric("prefixwall_activator_suspended")

    def one_at_a_time():
        for key in tenants:
            send(key, fresh_tokens(1))
            send(key, own[key])

    def batched(keys):
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda key: send(key, fresh_tokens(1), own[key]), keys))

    def states_during(seconds, traffic):
        end, states = time.monotonic() + seconds, []
        while time.monotonic() < end:
            traffic()
            states.append(suspended())
        return states

    def reaches_the_secret(prober, prompt):
        """Usage fields hide it, so this asks the operator's metrics."""
        before = rig.metric("prefixwall_reused_tokens_total", source="shared")
        assert server.hit(prober, prompt) == 0
        return rig.metric("prefixwall_reused_tokens_total", source="shared") > before

    def with_a_mix_of_lengths():
        one_at_a_time()
        send(manipulator, fresh_tokens(1), own[manipulator], fresh_tokens(2))

    assert not any(states_during(3 * WINDOW, with_a_mix_of_lengths))
    assert not any(states_during(WINDOW / 3, lambda: batched(tenants)))
    assert not any(states_during(2 * WINDOW, one_at_a_time))

    deadline = time.monotonic() + 90
    while not suspended():
        assert time.monotonic() < deadline
        batched(tenants)
    assert rig.metric("prefixwall_activator_overlap") > 0.4

    flags, secret = rig.metric("prefixwall_flags_total"), fresh_tokens(1)
    send(victim, secret)
    assert reaches_the_secret(probers[0], secret)
    assert rig.metric("prefixwall_flags_total") == flags + 1

    while suspended():
        assert time.monotonic() < deadline
        one_at_a_time()
