"""Policies, scopes and published prefixes."""

import json
import re

import pytest

from prefixwall.config.editing import add_key
from prefixwall.config.keys import Role
from testbed.fixtures import core, on
from testbed.servers import BLOCK, fresh_text, fresh_tokens
from tests.commands import prefixwall
from tests.engines.chat_bodies import chat_hit
from tests.engines.publishing import publish

isolate, selective = pytest.mark.engine("isolate"), pytest.mark.engine("selective")


@pytest.fixture(params=["database", "no database"])
def with_and_without_database(request, server):
    if request.param == "no database":
        server.admin.configure(database=None)


@core
@pytest.mark.parametrize(
    "hits",
    [
        on("stock", [0, 1, 2, 2]),
        on("open", [0, 1, 2, 2]),
        on("selective", [0, 1, 1, 1]),
        on("isolate", [0, 0, 0, 0]),
    ],
)
def test_a_wrong_guess_then_the_right_one_by_two_more_tenants(server, hits):
    template = fresh_tokens(1, extra=0)
    secret, wrong = template + fresh_tokens(1), template + fresh_tokens(1)

    seen = map(server.hit, server.tenants(4), [secret, wrong, secret, secret])

    assert list(seen) == hits


@pytest.mark.parametrize("hit", [on("stock", 2), on("open", 2), on("isolate", 0)])
def test_a_second_turn_reuses_generated_blocks_which_are_private(server, hit):
    tenant, prober = server.tenants(2)
    prompt = fresh_tokens(0, extra=BLOCK + 24)
    answer = server.post(
        "/v1/completions",
        tenant,
        prompt=prompt,
        max_tokens=10,
        ignore_eos=True,
        return_token_ids=True,
    )
    second_turn = prompt + answer.json()["choices"][0]["token_ids"]

    assert server.hit(tenant, second_turn) == 2
    assert server.hit(prober, second_turn) == hit


def _seen_by_four_accounts(server, guess_is_right):
    (victim, *accounts), guess = server.tenants(5), fresh_tokens(3)
    server.hit(victim, guess if guess_is_right else fresh_tokens(3))
    return [server.hit(key, guess) for key in accounts]


@core
@pytest.mark.parametrize(
    ("right", "wrong"),
    [on("stock", [3, 3, 3, 3], [0, 3, 3, 3]), on("isolate", [0, 0, 0, 0], [0, 0, 0, 0])],
)
def test_colluding_accounts_try_to_confirm_a_document(server, right, wrong):
    assert [_seen_by_four_accounts(server, is_right) for is_right in (True, False)] == [
        right,
        wrong,
    ]


@core
@isolate
def test_a_config_that_names_no_policy_isolates(server):
    server.admin.configure(policy=None, share=None, database=None, defaults=None)

    assert _seen_by_four_accounts(server, guess_is_right=True) == [0, 0, 0, 0]
    rules = server.request("GET", "/prefixwall/sharing", *server.tenants(1)).json()
    assert rules["policy"] == "isolate"


@selective
def test_readers_use_shared_blocks_and_own_none(server):
    (owner, loner), readers = server.tenants(2), server.tenants(3)
    server.admin.set_tenants(readers, sharing="read")
    server.admin.set_tenants([loner], sharing="none")
    prompt = fresh_tokens(1)

    assert [server.hit(key, prompt) for key in (*readers[:2], owner, readers[2])] == [0, 0, 0, 1]
    assert [server.hit(loner, prompt) for _ in range(2)] == [0, 1]


@isolate
def test_a_published_prompt_reaches_all_but_tenants_that_share_nothing(server):
    (full, reader, loner), prompt = server.tenants(3), fresh_tokens(1)
    server.admin.set_tenants([reader], sharing="read")
    server.admin.set_tenants([loner], sharing="none")

    publish(server, prompt=prompt)

    assert [server.hit(key, prompt) for key in (full, reader, loner, loner)] == [1, 1, 0, 1]


@isolate
def test_a_group_has_one_cache(server):
    group, (outsider,) = server.tenants(3), server.tenants(1)
    server.admin.set_tenants(group, group="partners")
    prompt = fresh_tokens(1)

    assert [server.hit(key, prompt) for key in [*group, outsider]] == [0, 1, 1, 0]


@core
@isolate
def test_user_and_request_scopes(server):
    by_user, by_request, other = server.tenants(3)
    server.admin.set_tenants([by_user, other], scope="user")
    server.admin.set_tenants([by_request], scope="request")
    prompt = fresh_tokens(1)

    users = ["ann", "bob", "cy", "ann", None, None]
    assert [server.hit(by_user, prompt, user=user) for user in users] == [0, 0, 0, 1, 0, 0]
    assert server.hit(by_user, prompt, safety_identifier="bob") == 1
    assert server.hit(other, prompt, user="ann") == 0
    assert [server.hit(by_request, prompt) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("hit", [on("stock", 1), on("isolate", 0), on("selective", 0)])
def test_a_clients_salt_only_subdivides_its_tenant(server, hit):
    tenant, prober = server.tenants(2)
    prompt = fresh_tokens(1)

    assert [server.hit(tenant, prompt, cache_salt=salt) for salt in "aba"] == [0, 0, 1]
    assert server.hit(prober, prompt, cache_salt="a") == hit


@isolate
def test_only_a_gateway_may_name_the_tenant(server):
    gateway = add_key(server.admin.config, "edge", Role.GATEWAY)
    server.admin.wait_for_config()
    listed, prober = server.tenants(2)
    prompt, as_listed = fresh_tokens(1), {"x-prefixwall-tenant": server.admin.name_of(listed)}
    server.hit(listed, prompt)

    assert server.hit(gateway, prompt, as_listed) == 1
    assert server.hit(prober, prompt, as_listed) == 0
    prompt = fresh_tokens(1)
    names = ("unlisted-1", "unlisted-1", "unlisted-2")
    assert [server.hit(gateway, prompt, {"x-prefixwall-tenant": n}) for n in names] == [0, 1, 0]


def _publication(folder):
    system, file = fresh_text(70), folder / "prompt.json"
    file.write_text(json.dumps({"messages": [{"role": "system", "content": system}]}))
    return system, file


@isolate
@pytest.mark.usefixtures("with_and_without_database")
def test_publish_and_unpublish_commands(server, tmp_path):
    publisher = server.publisher_key
    (system, file), tenants = _publication(tmp_path), server.tenants(3)

    refused = prefixwall("publish", file, "--url", server.url, "--key", tenants[0])
    assert (refused.code, "--role publisher" in refused.err) == (2, True)
    assert chat_hit(server, tenants[0], system) == 0

    assert prefixwall("publish", file, "--url", server.url, "--key", publisher).code == 0
    assert chat_hit(server, tenants[1], system) == 2

    assert prefixwall("unpublish", file, "--url", server.url, "--key", publisher).code == 0
    assert chat_hit(server, tenants[2], system) == 0


@isolate
@pytest.mark.usefixtures("with_and_without_database")
def test_the_commands_report_what_the_engine_did(server, tmp_path):
    publisher, prompt = server.publisher_key, fresh_tokens(3)
    for blocks in range(4):
        body = {"prompt": prompt[: blocks * BLOCK + 1]}
        (tmp_path / f"{blocks}.json").write_text(json.dumps(body))
    server.admin.configure(publish=[str(tmp_path / "3.json")])

    def run(command, blocks):
        file = tmp_path / f"{blocks}.json"
        result = prefixwall(command, file, "--url", server.url, "--key", publisher)
        return f"{result.code} {result.out}{result.err}"

    assert re.match("2 .*shorter than one block", run("publish", 0))
    assert re.match("2 .*is not published", run("unpublish", 1))
    assert re.match(f"0 .*published {2 * BLOCK} tokens", run("publish", 2))
    assert re.match("2 .*stays public", run("unpublish", 2))
    run("publish", 1)
    assert re.match(f"0 .*first {BLOCK} stay public.*config still lists it", run("unpublish", 3))
    assert re.match(f"0 .*withdrew {BLOCK} tokens.$", run("unpublish", 1))
    server.admin.configure(max_body="1MB")
    assert server.hit(*server.tenants(1), prompt) == 0


@core
@isolate
def test_a_publishers_key_publishes_only_when_asked_to(server):
    prompt = fresh_tokens(1)

    server.hit(server.publisher_key, prompt)
    assert [server.hit(key, prompt) for key in server.tenants(2)] == [0, 0]

    server.hit(server.publisher_key, prompt, {"x-prefixwall-action": "publish"})
    assert server.hit(*server.tenants(1), prompt) == 1


@pytest.mark.engine("stock")
@pytest.mark.parametrize("command", ["publish", "unpublish"])
def test_a_server_without_prefixwall_confirms_nothing(server, tmp_path, command):
    result = prefixwall(command, _publication(tmp_path)[1], "--url", server.url, "--key", "any")

    assert (result.code, "did not confirm" in result.err) == (2, True)


@isolate
def test_a_publication_that_fails_is_visible_and_holds_up_no_withdrawal(server, tmp_path):
    (system, good), bad = _publication(tmp_path), tmp_path / "bad.json"
    bad.write_text(json.dumps({"model": "unknown", "prompt": "Hello"}))

    server.admin.configure(publish=[str(bad), str(good)])
    assert chat_hit(server, *server.tenants(1), system) == 2
    assert server.admin.metric("prefixwall_config_broken") == 1
    assert "bad.json" in server.admin.status()["problems"][0]

    server.admin.configure(publish=None)
    assert chat_hit(server, *server.tenants(1), system) == 0
    assert server.admin.metric("prefixwall_config_broken") == 0


@selective
def test_a_missing_publication_holds_up_neither_a_revocation_nor_isolation(server, tmp_path):
    (system, file), keys, prompt = _publication(tmp_path), server.tenants(4), fresh_tokens(1)
    server.admin.configure(publish=[str(file)])
    assert [server.hit(key, prompt) for key in keys[:2]] == [0, 1]
    file.unlink()

    prefixwall("keys", "revoke", server.admin.name_of(keys[3]), "--config", server.admin.config)
    server.admin.configure(policy="isolate")

    assert server.post("/v1/completions", keys[3], prompt=prompt).status_code == 401
    assert (server.hit(keys[2], prompt), chat_hit(server, keys[2], system)) == (0, 0)
    assert server.admin.metric("prefixwall_config_broken") == 1


@isolate
@pytest.mark.usefixtures("with_and_without_database")
def test_the_config_publishes_and_withdraws(server, tmp_path):
    (system, file), (first, second) = _publication(tmp_path), server.tenants(2)

    server.admin.configure(publish=[str(file)])
    assert chat_hit(server, first, system) == 2

    server.admin.configure(publish=[])
    assert chat_hit(server, second, system) == 0
