"""The shipped LiteLLM and nginx recipes pass the end user on. A recorder stands for the server."""

from starlette.responses import JSONResponse

from prefixwall.http.credentials import USER_HEADER
from scenarios.test_front_ends import CHAT, GATEWAY_KEY, SERVED, running_litellm, running_nginx
from testbed.gateways import HTTP, mocking

FORGED = {USER_HEADER: "forged"}


async def answer(request, body):
    """What it says does not count, as long as LiteLLM does not try again."""
    return JSONResponse({"error": {"message": "Recorded."}}, 400)


def naming(name):
    return {"user": name}, {"safety_identifier": name}, {"metadata": {"user_id": name}}


def test_litellm_names_the_user_that_it_drops_from_the_body(tmp_path):
    with mocking(answer) as mock, running_litellm(tmp_path, mock.url, GATEWAY_KEY, "shipped") as p:

        def label(path, fields):
            mock.requests.clear()
            body = {"model": "shared-model", "extra_headers": FORGED} | SERVED[path] | fields
            HTTP.post(p.url + path, headers={"authorization": "Bearer sk-acme"} | FORGED, json=body)
            return mock.last.headers.get(USER_HEADER)

        labels = [
            {label(path, fields) for path in SERVED for fields in naming(name)}
            for name in ("ann", "bob", None)
        ]
        # Without the header, the server would take this for a request that names no user.
        label("/v1/chat/completions", {"user": "ann"})
        assert "user" not in mock.last.sent

    (ann,), (bob,), (nobody,) = labels
    assert nobody is None
    assert len({ann, bob, nobody, "forged"}) == 4


def test_nginx_keeps_the_user_in_the_body_and_drops_a_clients_header(tmp_path):
    headers = {"authorization": "Bearer KEY-OF-ACME"} | FORGED
    with mocking(answer) as mock, running_nginx(tmp_path, mock.url, GATEWAY_KEY) as url:
        for fields in naming("ann"):
            HTTP.post(f"{url}/v1/chat/completions", headers=headers, json=CHAT | fields)
            assert mock.last.sent == CHAT | fields
            assert USER_HEADER not in mock.last.headers
