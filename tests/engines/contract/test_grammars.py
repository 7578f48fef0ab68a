"""Compiled grammars stay in their scope. scenarios/test_grammar_timing.py shows it by latency."""

import json
import re

import pytest

from testbed.fixtures import core, on
from testbed.grammars import ask, fresh_schema, fresh_tool, with_schema, with_tools

pytestmark = core
stock_and_isolate = pytest.mark.parametrize("leaks", [on("stock", True), on("isolate", False)])


@pytest.fixture
def compiled(server, servers):
    """The bytes that a request adds to xgrammar's caches, as compile_log.py prints them."""
    if not servers.quick and server.engine == "vllm":
        pytest.skip("This server does not load tests/no_kernels.")

    def total():
        return sum(map(int, re.findall(r"xgrammar added (\d+) bytes", server.log.read_text())))

    def compiled(key, response_format, **fields):
        before = total()
        response = ask(server, key, response_format, **fields)
        assert response.is_success, response.text
        return total() - before

    return compiled


@stock_and_isolate
def test_a_schema_is_compiled_once_for_each_tenant(server, compiled, leaks):
    victim, prober = server.tenants(2)
    schema = with_schema(fresh_schema())

    first, *later = (compiled(key, schema) for key in (victim, victim, prober, prober, victim))

    assert first > 0
    assert later == [0, 0 if leaks else first, 0, 0]


@stock_and_isolate
def test_one_tool_of_a_set_is_cheaper_only_for_the_sets_tenant(server, compiled, leaks):
    victim, prober = server.tenants(2)
    own, guessed, unseen = tools = [fresh_tool() for _ in range(3)]
    for key in (victim, prober):
        compiled(key, with_tools([fresh_tool()]))
    compiled(victim, with_tools(tools[:2]))

    cheap = 0.8 * compiled(prober, with_tools([unseen]))

    assert compiled(victim, with_tools([own])) < cheap
    assert (compiled(prober, with_tools([guessed])) < cheap) == leaks


@pytest.mark.engine("isolate")
@pytest.mark.parametrize(("scope", "leaks"), [("tenant", False), ("pooled", True)])
def test_one_tool_of_a_set_is_cheaper_only_for_the_sets_user(server, compiled, scope, leaks):
    (key,), (own, guessed, unseen) = server.tenants(1), (fresh_tool() for _ in range(3))
    server.admin.set_tenants([key], scope=scope)
    for user in ("ann", "bob"):
        compiled(key, with_tools([fresh_tool()]), user=user)
    compiled(key, with_tools([own, guessed]), user="ann")

    cheap = 0.8 * compiled(key, with_tools([unseen]), user="bob")

    assert compiled(key, with_tools([own]), user="ann") < cheap
    assert (compiled(key, with_tools([guessed]), user="bob") < cheap) == leaks


@pytest.mark.engine("isolate")
def test_grammars_follow_the_cache_scope_as_it_changes(server, compiled):
    (key,), schema = server.tenants(1), with_schema(fresh_schema())

    def compiles(*users):
        return [compiled(key, schema, user=user) > 0 for user in users]

    assert compiles("ann", "bob", None, "ann", None) == [True, True, True, False, False]
    server.admin.set_tenants([key], scope="pooled")
    assert compiles("ann", "bob", None) == [True, False, False]
    schema = with_schema(fresh_schema())
    server.admin.set_tenants([key], scope="user")
    assert compiles("ann", "bob", "ann") == [True, True, False]
    server.admin.set_tenants([key], scope="request")
    assert compiles("ann", "ann") == [True, True]


@pytest.mark.engine("isolate")
def test_each_answer_obeys_its_own_schema(server):
    for key in server.tenants(2):
        for word in ("red", "blue", "red"):
            response = server.post(
                "/v1/chat/completions",
                key,
                messages=[{"role": "user", "content": "Hi"}],
                response_format=with_schema({"const": word}),
                max_tokens=20,
            )
            assert json.loads(response.json()["choices"][0]["message"]["content"]) == word


@pytest.mark.engine("isolate")
def test_a_broken_schema_is_refused_each_time(server):
    broken = with_schema({"$ref": "#/nowhere"})

    assert {ask(server, key, broken).status_code for key in 2 * server.tenants(2)} == {400}
