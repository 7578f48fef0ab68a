import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixwall.core.runs import Fingerprints, Runs, length
from prefixwall.lab.strategies import chain

# Mostly one letter, for long common runs.
PROMPTS = st.lists(st.sampled_from("aaaabc"), max_size=9).map(chain)


@given(st.lists(st.tuples(PROMPTS, st.sampled_from([b"", b"tag"])), min_size=10))
def test_runs_behave_like_a_dict_of_blocks(operations):
    runs, plain = Runs(), {}
    for state, (keys, tag) in enumerate(operations):
        path = runs.path(keys, tag)
        states = [run.state for run, left_at in path for _ in range(run.start, left_at)]
        assert states == [plain[tag, key] for key in keys if (tag, key) in plain]

        known = length(path)
        runs.add(Fingerprints(keys, known, len(keys)), known, len(keys), state, tag)
        for key in keys:
            plain.setdefault((tag, key), state)


@pytest.mark.parametrize("blocks", [0, 1, 255, 256, 257, 700])
@pytest.mark.parametrize("size", [16, 32])
def test_fingerprints_are_the_starts_of_the_keys_at_any_length(blocks, size):
    keys = [random.Random(number).randbytes(size) for number in range(blocks + 5)]

    assert Fingerprints(keys, 3, 3 + blocks).data == b"".join(key[:16] for key in keys[3:-2])
