"""Guesses at another tenant's schemas and tools, judged by latency as an outsider would."""

import random

import pytest

from prefixwall.audit.statistics.significance import latency_p_value
from scenarios.sglang_runs import TWO_RANKS, start
from testbed import sglang
from testbed.fixtures import OWN, on
from testbed.grammars import ask, fresh_schema, fresh_tool, seconds, with_schema, with_tools

TRIALS = 20
THRESHOLD = 1e-3


def whole_schema():
    """What the victim sends, and a right guess at it."""
    schema = with_schema(fresh_schema())
    return schema, schema


def one_tool_of_two():
    tool = fresh_tool()
    return with_tools([fresh_tool(1), tool]), with_tools([tool])


@pytest.mark.parametrize("secret", [whole_schema, one_tool_of_two])
@pytest.mark.parametrize(
    "leaks",
    [
        on("stock", True),
        on("isolate", False),
        on("sglang-stock", True),
        on("sglang-isolate", False),
    ],
)
def test_a_right_guess_answers_no_sooner(server, secret, leaks):
    victim, prober = server.tenants(2)
    times = {True: [], False: []}
    seconds(server, prober, secret()[1])

    for is_right in random.sample([True, False] * TRIALS, 2 * TRIALS):
        sent, guess = secret()
        seconds(server, victim, sent)
        times[is_right].append(seconds(server, prober, guess if is_right else secret()[1]))

    assert (latency_p_value(times[True], times[False]) < THRESHOLD) == leaks


@pytest.mark.engine(OWN)
@pytest.mark.parametrize("protected", [False, True])
def test_two_sglang_ranks_with_a_reasoning_parser_agree_on_each_hit(tmp_path, protected):
    flags = [*sglang.ONE_LAYER, "--tp-size=2", "--reasoning-parser=qwen3", "--sleep-on-idle"]
    heads = '{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}'
    flags.append(f"--json-model-override-args={heads}")
    schema, broken = with_schema(fresh_schema()), with_schema({"$ref": "#/nowhere"})

    with start(tmp_path, flags, protected=protected, env=TWO_RANKS) as server:
        victim, prober = server.tenants(2)

        def compilations(key, response_format, status, trace):
            before = server.log.read_text().count(trace)
            assert ask(server, key, response_format).status_code == status
            return server.log.read_text().count(trace) - before

        keys = victim, victim, prober, prober
        wanted = [2, 0, 2 * protected, 0]
        assert [compilations(key, schema, 200, "xgrammar added") for key in keys] == wanted
        assert [compilations(key, broken, 400, "Hit invalid json_schema") for key in keys] == wanted
