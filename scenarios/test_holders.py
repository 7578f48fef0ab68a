"""The search of testbed/holders.py, on every supported release and on the stock engines."""

import os
import subprocess

import pytest

from prefixwall.engines.vllm.switches import NEWEST_SUPPORTED, OLDEST_SUPPORTED
from prefixwall.lab.managed_server import ManagedServer
from testbed import official_wheel, sglang
from testbed.holders import PLANTED, Content, chat_with, probed_server, search
from testbed.servers import SGLANG, VLLM

pytestmark = [pytest.mark.engine("own"), pytest.mark.timeout(1800)]

# The oldest is this environment's own.
WHEELS = [f"0.{minor}.0" for minor in range(OLDEST_SUPPORTED[1] + 1, NEWEST_SUPPORTED[1] + 1)]
VLLM_MEDIA = {"EncoderCacheManager.cached"}
SGLANG_MEDIA = {"MultimodalPreprocessCache._entries", "MultiModalStaticCache.mm_cache"}


@pytest.mark.parametrize("release", WHEELS)
def test_an_official_wheel_has_only_the_planted_caches(release, tmp_path, monkeypatch):
    monkeypatch.setattr(official_wheel, "VERSION", release)
    python = official_wheel.install_beside_vllm(tmp_path)[0].program("python")

    with probed_server(tmp_path, VLLM, protected=True, python=python) as server:
        assert search(server).unexplained() == PLANTED


def test_vllm_with_its_model_runner_has_only_the_planted_caches(tmp_path):
    with probed_server(tmp_path, VLLM, protected=True, kernels=True) as server:
        assert search(server).unexplained() == PLANTED


def test_sglang_has_only_the_planted_caches_and_a_tenant_reuses_its_own_media(tmp_path):
    with probed_server(tmp_path, SGLANG, protected=True) as server:
        assert search(server).unexplained() == PLANTED
        assert search(server, _image_after_new_text, server.tenants(1)[0]).keyed >= SGLANG_MEDIA


@pytest.mark.parametrize(("kind", "media"), [(VLLM, VLLM_MEDIA), (SGLANG, SGLANG_MEDIA)])
def test_only_pooled_users_reuse_each_others_media(tmp_path, kind, media):
    with probed_server(tmp_path, kind, protected=True) as server:
        usual, pooled = server.tenants(2)
        server.admin.set_tenants([pooled], scope="pooled")

        assert not search(server, _image_after_new_text, usual, colleagues=True).keyed
        assert search(server, _image_after_new_text, pooled, colleagues=True).keyed >= media


def test_stock_sglangs_caches_are_found(tmp_path):
    with probed_server(tmp_path, SGLANG, protected=False) as server:
        found = search(server)

    assert found.keyed >= SGLANG_MEDIA | {"XGrammarGrammarBackend.cache", "re._cache"}
    assert "OpenAIServingChat._chat_template_cache" in found.keyed & found.holding


def test_stock_vllms_caches_are_found(tmp_path):
    with probed_server(tmp_path, VLLM, protected=False) as server:
        assert search(server).keyed >= VLLM_MEDIA | {"BlockHashToBlockMap._cache"}
        assert search(server, _embeddings_after_a_new_image).keyed >= VLLM_MEDIA


def test_only_their_sender_reuses_embeddings_that_come_with_an_image(tmp_path):
    with probed_server(tmp_path, VLLM, protected=True) as server:
        own = search(server, _embeddings_after_a_new_image, server.tenants(1)[0])
        others = search(server, _embeddings_after_a_new_image)

    assert own.keyed >= VLLM_MEDIA
    assert not others.keyed


def _image_after_new_text(content, engine):
    """The new text keeps the prefix cache from answering first."""
    yield chat_with({"type": "text", "text": Content().marks[0]}, content.image_part())


def _embeddings_after_a_new_image(content, engine):
    yield chat_with(Content().image_part(), content.embeddings_part())


# Only a few large models render their chats in segments, so this calls the encoder itself.
_COUNT_SEGMENTS = """
import sys
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.entrypoints.openai import parallel_prompt_encode, serving_chat
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
segments = ["<|im_start|>", "user: my diagnosis", "<|im_end|>"]
tokens = serving_chat.encode_prompt_segments(tokenizer, segments)
assert tokens == tokenizer.encode("".join(segments))
print(sum(len(each.cache) for each in parallel_prompt_encode._segment_encoders.values()))
"""


@pytest.mark.parametrize(("protected", "kept"), [(False, 1), (True, 0)], ids=["stock", "protected"])
def test_sglang_keeps_no_segment_of_a_chat(protected, kept, tmp_path):
    config = {"PREFIXWALL_CONFIG": str(ManagedServer(tmp_path, 1).config)} if protected else {}
    command = [sglang.environment().program("python"), "-c", _COUNT_SEGMENTS, sglang.model_folder()]

    output = subprocess.check_output(command, env=os.environ | sglang.ENV | config, text=True)

    assert int(output.split()[-1]) == kept
