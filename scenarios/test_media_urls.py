"""What a tenant can have a real engine fetch. Every host here is on loopback."""

import base64
import json
import os
import subprocess

import pytest

from prefixwall.lab.managed_server import ManagedServer
from testbed import sglang
from testbed.fixtures import OWN, on
from testbed.media_hosts import INTERNAL, PUBLIC, media_host, picture
from testbed.servers import VISION_FLAGS, VISION_MODEL, Spec


def fetches(server, url):
    """For each route that takes an image's URL, whether it succeeds."""
    (key,) = server.tenants(1)

    def user(**part):
        return [{"role": "user", "content": [part]}]

    chat = user(type="image_url", image_url={"url": url})
    bodies = {
        "/v1/chat/completions": {"messages": chat, "max_tokens": 1},
        "/tokenize": {"messages": chat},
        "/v1/responses": {
            "input": user(type="input_image", image_url=url, detail="auto"),
            "max_output_tokens": 1,
        },
        "/v1/messages": {
            "messages": user(type="image", source={"type": "url", "url": url}),
            "max_tokens": 1,
        },
    }
    # vLLM 0.32 refuses a file with 500, and then drops the connection.
    headers = {"connection": "close"}
    return [server.post(path, key, headers, **body).is_success for path, body in bodies.items()]


@pytest.mark.parametrize("reached", [on("stock-vision", True), on("vision", False)])
def test_an_internal_host_on_vllm(server, reached):
    with media_host(INTERNAL) as internal:
        assert fetches(server, internal.url) == [reached] * 4
    assert internal.connections == 4 * reached


@pytest.mark.engine(OWN)
def test_salt_only_mode_fetches_from_a_listed_host_and_no_further(servers, tmp_path):
    flags = (*VISION_FLAGS, "--salt-only", f"--allowed-media-domains={PUBLIC}")
    (file := tmp_path / "image.png").write_bytes(picture())
    with (
        servers.start(Spec(True, flags, model=VISION_MODEL), ManagedServer(tmp_path, 4)) as server,
        media_host(PUBLIC) as listed,
        media_host(INTERNAL) as internal,
    ):
        assert all(fetches(server, listed.url))
        assert not any(fetches(server, f"{listed.url}?{internal.url}"))
        assert not any(fetches(server, file.as_uri()))
    assert internal.connections == 0


# Goes from a command line to SGLang's loaders as its server does, which needs no vision model.
LOAD_IN_SGLANG = """
import ipaddress, json, sys
from prefixwall.engines import public_hosts
from prefixwall.engines.sglang import stock

flags, public, sources = json.loads(sys.argv[1])
args = stock.parse(["MODEL", *flags])

from sglang.srt.arg_groups.serving_hook import handle_media_url_security
from sglang.srt.multimodal import media_io
from sglang.srt.multimodal.inkling2 import image_processing as inkling2

handle_media_url_security(args)
public_hosts.is_public = public.__eq__
media_io._MEDIA_NETWORKS["exceptions"] += (ipaddress.ip_network(public),)

def loads(load, source):
    try:
        return bool(load(source))
    except ValueError:
        return False

loaders = media_io.get_image_bytes, lambda source: inkling2._load_image_bytes(source)
print(json.dumps([[loads(load, source) for source in sources] for load in loaders]))
"""


@pytest.mark.engine(OWN)
@pytest.mark.parametrize("is_stock", [True, False])
@pytest.mark.parametrize("has_list", [False, True])
def test_sglangs_loaders(tmp_path, is_stock, has_list):
    (tmp_path / "listed").mkdir()
    files = [tmp_path / "listed" / "image.png", tmp_path / "image.png"]
    for file in files:
        file.write_bytes(picture())
    flags = ["--allowed-local-media-paths", str(files[0].parent)] * has_list
    config = "" if is_stock else str(ManagedServer(tmp_path, 1).config)
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}

    with media_host(PUBLIC) as public, media_host(INTERNAL) as internal:
        urls = [public.url, public.url, internal.url, f"{public.url}?{internal.url}"]
        playlist = f"data:video/mp4;base64,{base64.b64encode(b'ffconcat version 1.0').decode()}"
        task = json.dumps([flags, PUBLIC, [str(files[0]), files[1].as_uri(), *urls, playlist]])
        out = subprocess.check_output(
            [sglang.environment().program("python"), "-c", LOAD_IN_SGLANG, task],
            env=env | sglang.ENV | {"PREFIXWALL_CONFIG": config},
        )

    usual, inkling2 = json.loads(out.splitlines()[-1])
    of_files = [is_stock or has_list, is_stock and not has_list]
    assert usual == [*of_files, True, True, False, False, is_stock]
    assert inkling2 == ([True] * 7 if is_stock else usual)
    assert ("Cookie" in public.requests[1]) is is_stock
