"""The model that works on runs, beside the plain one that works on blocks."""

import hashlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixwall.core.runs import FINGERPRINT_BYTES
from prefixwall.lab.cache_model import CacheModel
from prefixwall.reporting.run_cache import RunCache

prompts = st.tuples(st.sampled_from([b"A", b"B"]), st.text("xy", max_size=9))


def keys_of(text):
    starts = (text[: stop + 1].encode() for stop in range(len(text)))
    return [hashlib.sha256(start).digest()[:FINGERPRINT_BYTES] for start in starts]


def serve(cache, text, tag=b"A", now=0, hold=0):
    hit = cache.use(tag, b"".join(keys_of(text)), (tag, False, False))
    cache.finish(now, hold)
    return hit


@given(st.integers(1, 20), st.lists(prompts, min_size=10, max_size=40))
def test_it_hits_as_the_plain_model_does(capacity, traffic):
    runs, plain = RunCache(capacity), CacheModel(capacity)
    for tag, text in traffic:
        stored = [tag + key for key in keys_of(text)]
        assert serve(runs, text, tag) == plain.serve_stored(b"", stored, None).blocks
        assert sum(len(run.fingerprints) for run in runs._idle) == len(plain) * FINGERPRINT_BYTES
        assert set(runs._by_first_block.values()) == set(runs._idle)


@pytest.mark.parametrize(("later", "kept"), [(9, 3), (10, 0)])
def test_a_flood_takes_only_what_has_been_idle_for_the_hold(later, kept):
    cache = RunCache(12)
    serve(cache, "abc", hold=10)
    for letter in "uvwxyz":
        serve(cache, letter * 4, b"B", later, hold=10)

    assert serve(cache, "abc", now=later, hold=10) == kept
