"""Switches off the cache of words in Hugging Face's BPE and Unigram tokenizers.

It keeps the first words that it meets and never evicts. A prober can fill it, send one word
thousands of times, and tell from the time taken whether anyone had sent that word before.
"""

import functools
from collections.abc import Callable
from typing import Any


@functools.cache
def switch_off_word_cache() -> None:
    """Engines copy tokenizers as they serve, and a copy has a new cache. So each use checks."""
    from tokenizers import Tokenizer

    for name in dir(Tokenizer):
        if "encode" in name and callable(stock := getattr(Tokenizer, name)):
            setattr(Tokenizer, name, _without_cache(stock))


def _without_cache(stock: Callable[..., Any]) -> Callable[..., Any]:
    from tokenizers.models import BPE, Unigram

    @functools.wraps(stock)
    def encode(tokenizer: Any, /, *args: Any, **kwargs: Any) -> Any:
        # A copy does not inherit this mark.
        if not hasattr(tokenizer, "prefixwall"):
            if isinstance(model := tokenizer.model, BPE | Unigram):
                model._resize_cache(0)
                model._clear_cache()
            tokenizer.prefixwall = True
        return stock(tokenizer, *args, **kwargs)

    return encode
