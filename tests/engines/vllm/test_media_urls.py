"""vLLM's own media connector, stock and restricted. scenarios/test_media_urls.py has servers."""

import asyncio
import io
import os
import socket
import ssl
import subprocess

import aiohttp
import pytest

from prefixwall.engines import public_hosts
from prefixwall.engines.vllm.media_urls import refuse_playlists, restrict_fetches
from testbed.media_hosts import INTERNAL, PUBLIC, media_host

NAME = "media.test"
twins = pytest.mark.parametrize("is_stock", [True, False], ids=["stock", "restricted"])


@pytest.fixture(autouse=True)
def answers(monkeypatch):
    """What each look-up of `NAME` gives, the last one from then on. No other name is looked up."""
    queue, look_up = [[PUBLIC]], socket.getaddrinfo

    def getaddrinfo(host, port, *_, **__):
        found = (queue.pop(0) if queue[1:] else queue[0]) if host == NAME else [host]
        numeric = {"type": socket.SOCK_STREAM, "flags": socket.AI_NUMERICHOST}
        return [info for each in found for info in look_up(each, port, **numeric)]

    # Importing vLLM here sets variables that later servers must not inherit.
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    monkeypatch.setattr("os.environ", env)
    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    monkeypatch.setattr("aiohttp.connector.DefaultResolver", aiohttp.ThreadedResolver)
    monkeypatch.setattr(public_hosts, "is_public", PUBLIC.__eq__)
    return queue


@pytest.fixture
def hosts():
    with media_host(PUBLIC) as public, media_host(INTERNAL, public.server_port) as internal:
        public.named = f"http://{NAME}:{public.server_port}/"
        yield public, internal


@pytest.fixture(params=["sync", "async"])
def fetch(request):
    """Says of each URL whether it gave an image."""
    from vllm.connections import HTTPConnection
    from vllm.exceptions import VLLMUnprocessableEntityError
    from vllm.multimodal.media.connector import MediaConnector

    async def fetch_all(urls, is_stock, listed):
        connection, results = HTTPConnection(), []
        if not is_stock:
            restrict_fetches(connection, listed)
        connector = MediaConnector(connection=connection, allowed_media_domains=listed)
        async with await connection.get_async_client():
            for url in urls:
                try:
                    if request.param == "sync":
                        connector.fetch_image(url)
                    else:
                        await connector.fetch_image_async(url)
                    results.append(True)
                except VLLMUnprocessableEntityError:
                    results.append(False)
        return results

    return lambda *urls, is_stock=False, listed=(): asyncio.run(fetch_all(urls, is_stock, listed))


@twins
def test_an_internal_host_by_address_by_name_or_by_redirect(fetch, hosts, answers, is_stock):
    public, internal = hosts
    answers[:] = [[INTERNAL]]
    urls = (internal.url, public.named, f"{public.url}?{internal.url}")

    assert fetch(public.url, *urls, is_stock=is_stock) == [True, *[is_stock] * 3]
    assert internal.connections == 3 * is_stock


def test_no_other_spelling_of_an_internal_address_is_fetched(fetch, hosts):
    public, internal = hosts
    spellings = ("[::ffff:127.0.0.2]", "2130706434", "127.2", f"{PUBLIC}@{INTERNAL}")

    assert not any(fetch(*(f"http://{each}:{public.server_port}/" for each in spellings)))
    assert internal.connections == 0


def test_a_name_whose_address_changes_or_is_partly_internal(fetch, hosts, answers):
    public, internal = hosts
    answers[:] = [[INTERNAL, PUBLIC], [PUBLIC], [INTERNAL]]

    assert fetch(*[public.named] * 3) == [True, True, False]
    assert internal.connections == 0
    assert {each["Host"] for each in public.requests} == {f"{NAME}:{public.server_port}"}


@twins
def test_a_proxy_is_used_only_for_listed_hosts(fetch, hosts, is_stock):
    public, proxy = hosts
    os.environ["http_proxy"] = proxy.url

    assert fetch(public.named, is_stock=is_stock) == [is_stock]
    assert fetch(public.named, is_stock=is_stock, listed=[NAME]) == [True]
    assert (proxy.connections, public.connections) == (1 + is_stock, 0)


@twins
def test_a_listed_host_may_be_internal_but_not_redirect_inwards(fetch, hosts, answers, is_stock):
    public, internal = hosts
    answers[:] = [[INTERNAL]]
    urls = (public.named, f"{public.named}?{public.url}", f"{public.named}?{internal.url}")

    assert fetch(*urls, is_stock=is_stock, listed=[NAME]) == [True, True, is_stock]


@twins
def test_a_cookie_from_one_fetch_in_the_next(fetch, hosts, is_stock):
    public, _ = hosts

    assert all(fetch(public.named, public.named, is_stock=is_stock))
    assert ("Cookie" in public.requests[1]) is is_stock


@pytest.mark.parametrize("fetch", ["sync"], indirect=True)
@pytest.mark.parametrize("certified", [NAME, "other.test"])
def test_a_certificate_is_checked_against_the_name(fetch, tmp_path, certified):
    pem = tmp_path / "host.pem"
    command = [
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "ed25519",
        "-nodes",
        "-subj",
        "/CN=host",
        "-addext",
    ]
    files = ["-keyout", tmp_path / "key.pem", "-out", pem]
    subprocess.run([*command, f"subjectAltName=DNS:{certified}", *files], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem, tmp_path / "key.pem")
    os.environ |= {"REQUESTS_CA_BUNDLE": str(pem), "VLLM_MEDIA_FETCH_MAX_RETRIES": "1"}

    with media_host(PUBLIC, tls=tls) as host:
        url = f"https://{NAME}:{host.server_port}/"
        if certified == NAME:
            assert fetch(url) == [True]
        else:
            with pytest.raises(OSError, match="Hostname mismatch"):
                fetch(url)


def test_a_playlist_opens_a_local_video_only_on_stock(monkeypatch, tmp_path):
    import cv2
    import numpy as np
    from vllm.multimodal.media import audio, video

    monkeypatch.chdir(tmp_path)
    writer = cv2.VideoWriter("local.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 5, (32, 32))
    for _ in range(10):
        writer.write(np.zeros((32, 32, 3), "uint8"))
    writer.release()
    playlist = b"ffconcat version 1.0\nfile local.mp4\nduration 2\n"
    videos, load_upload = video.VideoMediaIO(video.ImageMediaIO()), audio.load_audio
    assert len(videos.load_bytes(playlist).media[0]) == 10

    # Has the stock functions put back afterwards.
    monkeypatch.setattr(video.VideoMediaIO, "load_bytes", video.VideoMediaIO.load_bytes)
    for name in ("load_audio", "load_audio_torchcodec"):
        monkeypatch.setattr(audio, name, getattr(audio, name))
    refuse_playlists()

    assert len(videos.load_bytes((tmp_path / "local.mp4").read_bytes()).media[0]) == 10
    for load in (videos.load_bytes, audio.AudioMediaIO().load_bytes):
        with pytest.raises(ValueError, match="not a playlist"):
            load(playlist)
    with pytest.raises(ValueError, match="not a playlist"):
        load_upload(io.BytesIO(playlist))
    with pytest.raises(ValueError, match="not a playlist"):
        videos.load_bytes(b'<MPD profiles="urn:mpeg:DASH:PROFILE:isoff-live:2011">')
