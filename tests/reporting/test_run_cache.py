"""The model that works on runs, beside the plain one that works on blocks."""

import hashlib

from hypothesis import given
from hypothesis import strategies as st

from prefixwall.core.runs import FINGERPRINT_BYTES
from prefixwall.reporting.cache_model import CacheModel
from prefixwall.reporting.run_cache import RunCache

prompts = st.tuples(st.sampled_from([b"A", b"B"]), st.text("xy", max_size=9))


def keys_of(text):
    starts = (text[: stop + 1].encode() for stop in range(len(text)))
    return [hashlib.sha256(start).digest()[:FINGERPRINT_BYTES] for start in starts]


def serve(cache, text, tag=b"A", generated=0):
    hit, run = cache.use(tag, b"".join(keys_of(text)))
    cache.evict()
    if generated:
        cache.extend(run, generated)
    return hit


@given(st.integers(1, 20), st.lists(prompts, min_size=10, max_size=40))
def test_it_hits_as_the_plain_model_does(capacity, traffic):
    runs, plain = RunCache(capacity), CacheModel(capacity)
    for tag, text in traffic:
        stored = [tag + key for key in keys_of(text)]
        assert serve(runs, text, tag) == plain.serve_stored(b"", stored, None).blocks


@given(st.integers(1, 20), st.lists(st.tuples(prompts, st.integers(0, 5)), max_size=40))
def test_it_holds_no_more_than_its_capacity_however_late_answers_come(capacity, traffic):
    cache, running = RunCache(capacity), []
    for (tag, text), generated in traffic:
        running.append(cache.use(tag, b"".join(keys_of(text)))[1])
        cache.evict()
        if generated:
            cache.extend(running[-generated % len(running)], generated)

        sizes = [len(run.fingerprints) // FINGERPRINT_BYTES + run.unknown for run in cache._runs]
        assert all(sizes)
        assert sum(sizes) == cache._blocks <= capacity
        assert set(cache._by_first_block.values()) == {r for r in cache._runs if r.fingerprints}
    cache.clear()
    assert not cache._runs
    assert not cache._by_first_block


def test_an_answer_takes_room():
    cache = RunCache(8)
    serve(cache, "abcd")
    serve(cache, "xy", generated=3)
    assert serve(cache, "abcd") == 3


def test_an_answer_that_the_next_turn_repeats_takes_room_once():
    cache = RunCache(9)
    serve(cache, "abc")
    serve(cache, "xy", generated=3)
    serve(cache, "xy123z")
    assert serve(cache, "abc") == 3
