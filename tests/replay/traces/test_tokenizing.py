import asyncio
import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from prefixwall import SMALL_MODEL
from prefixwall.approvals.bodies import CHAT, read
from prefixwall.engines.renderings import Renderings
from prefixwall.replay.traces.reader import Reading
from prefixwall.replay.traces.rendering import load_tokenizer
from prefixwall.replay.traces.tokenizing import Encoder, pack_tokens

MARKS = ["<a>", "<left>", "<right>", "<in>", "x<in>", "<word>", "<|im_start|>", "<|im_end|>"]


def sentencepiece_like(single_word):
    """It marks only the start of the whole text, and has every awkward kind of added token."""
    letters = sorted(set("".join(MARKS)) | set("▁\n1"))
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    options = {"<left>": {"lstrip": True}, "<right>": {"rstrip": True}}
    options["<word>"] = {"single_word": single_word}
    backend.add_tokens([AddedToken(m, normalized=False, **options.get(m, {})) for m in MARKS])
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=" ".join(MARKS))


@pytest.mark.parametrize("kind", ["real", "awkward", "whole words"])
@pytest.mark.parametrize("cache_bytes", [1000, 2**20])
def test_pieces_give_the_tokens_of_the_whole(kind, cache_bytes):
    tokenizer = (
        load_tokenizer(SMALL_MODEL) if kind == "real" else sentencepiece_like(kind != "awkward")
    )
    rng, encoder = random.Random(0), Encoder(tokenizer, cache_bytes)
    parts = [*MARKS, " ", "  ", "\n", "x", "in", "1", "<", ">"]

    for _ in range(5):
        texts = ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(100)]
        whole = [pack_tokens(tokenizer.encode(text, add_special_tokens=False)) for text in texts]

        assert encoder.rendered(texts) == whole


def test_a_repeated_system_prompt_is_tokenised_once(monkeypatch):
    encoder, seen = Encoder(load_tokenizer(SMALL_MODEL)), []
    encode = encoder._encode
    monkeypatch.setattr(encoder, "_encode", lambda new, s: seen.extend(new) or encode(new, s))

    for question in "abc":
        encoder.rendered([f"<|im_start|>system\nTrains<|im_end|>\n<|im_start|>user\n{question}"])

    assert "".join(seen).count("Trains") == 1


@pytest.mark.parametrize("opening", [[], [{"role": "system", "content": "Trains. " * 9}]])
@pytest.mark.parametrize("question", ["When?", "\n\nWhen?"])
def test_the_preamble_is_the_servers(opening, question):
    tokenizer = load_tokenizer(SMALL_MODEL)

    async def render(route, body):
        return tokenizer.apply_chat_template(
            body["messages"], add_generation_prompt=True, return_dict=False
        )

    body = {"messages": [*opening, {"role": "user", "content": question}]}
    tokens = asyncio.run(render(CHAT, body))
    served = asyncio.run(Renderings(render).preamble_length(read(CHAT, body), b"", tokens))

    (prompt,) = Reading(SMALL_MODEL, block_size=1).prompts(body)

    assert (prompt.content, prompt.preamble_blocks) == (pack_tokens(tokens), served)
    assert 10 < served < len(tokens)
