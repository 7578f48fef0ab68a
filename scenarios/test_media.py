"""Another tenant's images, within reach on stock vLLM and out of reach with PrefixWall."""

import base64
import io
import random

import pytest
from PIL import Image

from testbed.fixtures import on


def _picture(seed):
    buffer = io.BytesIO()
    Image.frombytes("RGB", (32, 32), random.Random(seed).randbytes(3072)).save(buffer, "PNG")
    return {"url": f"data:image/png;base64,{base64.b64encode(buffer.getvalue()).decode()}"}


def _ask_about(server, key, user=None, **part):
    content = [{"type": "image_url", **part}, {"type": "text", "text": "What is this?"}]
    messages = [{"role": "user", "content": content}]
    return server.post("/v1/chat/completions", key, messages=messages, max_tokens=1, user=user)


@pytest.mark.parametrize("reached", [on("stock-vision", True), on("vision", False)])
def test_another_tenants_media_by_uuid(server, reached):
    victim, prober = server.tenants(2)
    assert _ask_about(server, victim, image_url=_picture(1), uuid="scan-1").is_success

    assert _ask_about(server, victim, image_url=None, uuid="scan-1").is_success
    assert _ask_about(server, prober, image_url=None, uuid="scan-1").is_success == reached


@pytest.mark.parametrize("reached", [on("stock-vision", True), on("vision", False)])
def test_another_tenants_media_by_content_behind_a_salt(server, reached):
    victim, prober = server.tenants(2)

    def cache_hits(key):
        before = server.admin.metric("vllm:mm_cache_hits_total")
        content = [{"type": "image_url", "image_url": _picture(2)}]
        body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
        server.post("/v1/chat/completions", key, cache_salt=key[-8:], **body).raise_for_status()
        return server.admin.metric("vllm:mm_cache_hits_total") - before

    assert [cache_hits(victim), cache_hits(victim), cache_hits(prober)] == [0, 1, reached]


@pytest.mark.engine("vision")
@pytest.mark.parametrize(("scope", "reached"), [("tenant", False), ("pooled", True)])
@pytest.mark.parametrize("victim", ["ann", None])
def test_a_colleagues_media_by_uuid_and_by_content(server, scope, reached, victim):
    (key,) = server.tenants(1)
    server.admin.set_tenants([key], scope=scope)
    assert _ask_about(server, key, victim, image_url=_picture(3), uuid="scan-2").is_success

    def cache_hits(user):
        before = server.admin.metric("vllm:mm_cache_hits_total")
        _ask_about(server, key, user, image_url=_picture(4)).raise_for_status()
        return server.admin.metric("vllm:mm_cache_hits_total") - before

    assert _ask_about(server, key, victim, image_url=None, uuid="scan-2").is_success
    assert _ask_about(server, key, "bob", image_url=None, uuid="scan-2").is_success == reached
    assert [cache_hits(victim), cache_hits(victim), cache_hits("bob")] == [0, 1, reached]
