"""A tokenizer's cache of words shows in its output once the model is changed behind its back."""

import copy

import pytest
from tokenizers import Tokenizer, models

from prefixwall.engines.word_cache import switch_off_word_cache


@pytest.fixture
def restored(monkeypatch):
    for name in dir(Tokenizer):
        if "encode" in name:
            monkeypatch.setattr(Tokenizer, name, vars(Tokenizer)[name])
    switch_off_word_cache.cache_clear()


def remembers(tokenizer, encode):
    before = encode(tokenizer, "ab")
    tokenizer.model.end_of_word_suffix = "$"
    return encode(tokenizer, "ab") == before


@pytest.mark.parametrize("is_off", [False, True], ids=["stock", "off"])
@pytest.mark.parametrize("is_copied", [False, True], ids=["original", "copy"])
@pytest.mark.parametrize(
    "encode",
    [
        lambda tokenizer, text: tokenizer.encode(text).ids,
        lambda tokenizer, text: tokenizer.encode_batch([text])[0].ids,
        lambda tokenizer, text: tokenizer.encode_batch_fast([text])[0].ids,
    ],
    ids=["one", "batch", "fast"],
)
def test_a_word_is_not_remembered(restored, encode, is_copied, is_off):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "b$": 2}, []))
    encode(tokenizer, "ab")
    if is_off:
        switch_off_word_cache()
    if is_copied:
        encode(tokenizer, "ab")
        tokenizer = copy.deepcopy(tokenizer)

    assert remembers(tokenizer, encode) is not is_off


def test_a_model_without_a_cache_still_encodes(restored):
    switch_off_word_cache()

    assert Tokenizer(models.WordLevel({"a": 0, "?": 1}, "?")).encode("a").ids == [0]
