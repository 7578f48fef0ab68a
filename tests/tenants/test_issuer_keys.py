"""Following an issuer's keys through rotations, reloads and faults, against a mock provider."""

import asyncio
import datetime
import ipaddress
import ssl
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from prefixwall.config.keys import digest
from prefixwall.tenants.authenticators import key_sets, key_sources
from testbed.gateways import wait_for
from testbed.issuers import Signer, mock_provider, write_keys
from tests.tenants.token_worlds import ISSUER, World

DISCOVERY = "/.well-known/openid-configuration"
LISTED = {"tenants": {"listed": {"keys": [digest("key")]}}}


@pytest.fixture
def provider():
    with mock_provider() as provider:
        yield provider


@pytest.fixture
def world(tmp_path, provider):
    return World(tmp_path, LISTED, issuer=provider.url)


@pytest.fixture
def hurried(monkeypatch):
    for name in ("REFRESH_SECONDS", "FILE_REFRESH_SECONDS", "RETRY_SECONDS"):
        monkeypatch.setattr(key_sets, name, 0.02)


def polled(world):
    """With its first read done, as in a server that has started."""
    key_set = world.directory.key_sets.by_issuer[world.table["issuer"]]
    world.poll_until(lambda: not key_set.is_in_doubt)


def test_a_new_key_works_on_its_first_use(world, provider):
    assert provider.requests == []
    polled(world)
    before = world.holder(provider.token())
    provider.signers.insert(0, Signer("two"))

    assert world.holder(provider.token()) == before
    assert provider.key_fetches == 2


@pytest.mark.parametrize("successors", [[], [Signer("two")], [Signer("one")]])
def test_a_withdrawn_key_ends_its_remembered_tokens(world, provider, hurried, successors):
    world.holder(old := provider.token())
    provider.signers = successors

    key_set = world.directory.key_sets.by_issuer[provider.url]
    known = key_set.keys
    world.poll_until(lambda: key_set.keys != known)
    assert world.status(old) == (401 if successors else 503)


def test_a_changed_file_is_followed_and_a_broken_one_reported(tmp_path, hurried):
    file, old, new = tmp_path / "keys.json", Signer("old"), Signer("new")
    world = World(tmp_path, jwks_file="keys.json")
    old_token, new_token = (signer.sign(ISSUER, org="acme") for signer in (old, new))
    assert world.status(old_token) == 503
    assert "jwks_file: No such file" in world.live.problems[0]

    write_keys(file, old.jwk())
    world.poll_until(lambda: world.status(old_token) == 200)
    file.write_text('{"keys": [')
    world.poll_until(lambda: world.live.problems)
    assert world.status(old_token) == 200

    write_keys(file, new.jwk())
    world.poll_until(lambda: not world.live.problems)
    assert [world.status(old_token), world.status(new_token)] == [401, 200]


def test_a_reload_keeps_the_keys_unless_their_source_changes(world, provider):
    world.holder(token := provider.token())
    provider.answers["/keys"] = httpx.Response(500)
    world.edit({"issuers": {"renamed": world.table | {"sharing": "none"}}})
    assert (world.status(token), provider.key_fetches) == (200, 1)

    world.edit(jwks_url=f"{provider.url}/elsewhere")
    assert world.status(token) == 503


def test_a_flood_of_unknown_keys_causes_one_fetch(world, provider, monkeypatch):
    monkeypatch.setattr(key_sets, "RETRY_SECONDS", 3600)
    polled(world)
    forged = [provider.token(header={"kid": str(number)}) for number in range(100)]

    async def flood():
        return await asyncio.gather(*map(world.ask, forged))

    for _ in range(2):
        assert {refusal.status for refusal in asyncio.run(flood())} == {401}
        world.live.poll()
    assert provider.key_fetches == 2


def test_a_key_that_comes_between_two_turns_is_fetched_at_the_next(world, provider, monkeypatch):
    monkeypatch.setattr(key_sets, "RETRY_SECONDS", 0.3)
    polled(world)
    assert world.status(provider.token(header={"kid": "junk"})) == 401
    provider.signers.insert(0, Signer("two"))
    world.status(provider.token())

    world.poll_until(lambda: provider.key_fetches == 3)
    assert world.status(provider.token()) == 200


def test_a_hanging_provider_holds_up_only_unknown_keys(world, provider, monkeypatch):
    polled(world)
    monkeypatch.setattr(key_sets, "WAIT_SECONDS", 0.3)
    monkeypatch.setattr(key_sources, "FETCH_SECONDS", 0.5)
    provider.gate.clear()

    async def meanwhile():
        unknown = asyncio.create_task(world.ask(provider.token(header={"kid": "new"})))
        await asyncio.sleep(0)
        names = [(await world.ask(each)).name for each in ("key", provider.token())]
        assert not unknown.done()
        return names, (await unknown).status

    assert asyncio.run(meanwhile()) == (["listed", f"{provider.url}#acme"], 503)
    wait_for(lambda: world.live.problems)
    assert "took over" in world.live.problems[0]


def test_a_read_that_never_ends_is_reported(world, provider, monkeypatch):
    monkeypatch.setattr(key_sets, "STUCK_SECONDS", 0.05)
    provider.gate.clear()
    world.poll_until(lambda: world.live.problems)

    assert "does not end" in world.live.problems[0]
    assert world.status(provider.token()) == 503


def test_a_failing_provider_is_not_flooded(world, provider, monkeypatch):
    monkeypatch.setattr(key_sets, "RETRY_SECONDS", 3600)
    provider.answers[DISCOVERY] = httpx.Response(500)
    for _ in range(20):
        assert [world.status(provider.token()), world.status("key")] == [503, 200]
        world.live.poll()
    assert len(provider.requests) == 1


def test_old_keys_outlast_an_outage_only_so_long(world, provider, hurried, monkeypatch, caplog):
    world.holder(token := provider.token())
    provider.answers["/keys"] = httpx.Response(500)
    world.poll_until(lambda: provider.key_fetches > 3)
    assert world.status(token) == 200
    assert caplog.text.count("status 500") == 1

    monkeypatch.setattr(key_sets, "TRUST_SECONDS", 0.3)
    provider.answers.clear()
    world.poll_until(lambda: not world.live.problems)
    provider.answers["/keys"] = httpx.Response(500)
    world.poll_until(lambda: world.status(token) == 503)
    world.poll_until(lambda: "Its tokens are refused" in str(world.live.problems))

    provider.answers.clear()
    world.poll_until(lambda: world.status(token) == 200)


@pytest.mark.parametrize(
    ("path", "answer", "problem"),
    [
        (DISCOVERY, lambda url: {"issuer": f"{url}/", "jwks_uri": f"{url}/keys"}, "another issuer"),
        (DISCOVERY, lambda url: {"issuer": url, "jwks_uri": "file:///keys"}, "only from an https"),
        (DISCOVERY, lambda url: {"issuer": url}, "jwks_uri"),
        ("/keys", lambda url: {"keys": [], "filler": "a" * 2**20}, "larger than"),
        ("/keys", lambda url: ["keys"], "not a JSON object"),
        ("/keys", lambda url: httpx.Response(200, text='{\n"keys": [,]}'), "line 2, column 10"),
        ("/keys", lambda url: {"keys": {}}, "no list"),
        ("/keys", lambda url: httpx.Response(302, headers={"location": f"{url}/k"}), "status 302"),
    ],
)
def test_a_wrong_answer_gives_no_keys(world, provider, path, answer, problem, caplog):
    given = answer(provider.url)
    is_whole = isinstance(given, httpx.Response)
    provider.answers[path] = given if is_whole else httpx.Response(200, json=given)

    assert world.status(provider.token()) == 503
    assert problem in world.live.problems[0]
    assert problem in caplog.text
    assert provider.requests[-1].url.path == path


def write_certificate(folder):
    key, name = Signer().key, x509.Name.from_rfc4514_string("CN=cluster")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    (folder / "ca.crt").write_bytes(certificate.public_bytes(pem))
    (folder / "tls.key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "ca.crt", folder / "tls.key")
    return context


def test_a_cluster_needs_its_own_authority_and_a_bearer_that_changes(tmp_path, hurried):
    signer, bearers = Signer("cluster", "RS256"), []

    class ApiServer(BaseHTTPRequestHandler):
        def do_GET(self):
            bearers.append(self.headers["authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(httpx.Response(200, json={"keys": [signer.jwk()]}).content)

        def log_message(self, *_):
            pass

    issuer, now = "https://kubernetes.default.svc.cluster.local", int(time.time())
    pod = {"kubernetes.io": {"namespace": "search", "serviceaccount": {"name": "indexer"}}}
    token = signer.sign(issuer, aud=["llm"], iat=now, nbf=now, **pod)
    (tmp_path / "bearer").write_text("first\n")
    with HTTPServer(("127.0.0.1", 0), ApiServer) as server:
        server.socket = write_certificate(tmp_path).wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            world = World(
                tmp_path,
                issuer=issuer,
                tenant_claim=["kubernetes.io", "namespace"],
                jwks_url=f"https://127.0.0.1:{server.server_port}/openid/v1/jwks",
                bearer_file="bearer",
            )
            assert (world.status(token), bearers) == (503, [])
            assert "certificate is not trusted" in world.live.problems[0]

            world.edit(ca_file="ca.crt")
            assert world.holder(token).name == f"{issuer}#search"
            (tmp_path / "bearer").write_text("second")
            world.poll_until(lambda: "Bearer second" in bearers)
            assert bearers[0] == "Bearer first"
        finally:
            server.shutdown()
