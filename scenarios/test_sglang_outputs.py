"""The plugin never changes what SGLang says: not in chunks, after a retraction, or on two ranks."""

import re

import pytest

from prefixwall import SMALL_MODEL
from scenarios.sglang_runs import TWO_RANKS, generate, publish, start, usage_lines
from testbed.fixtures import OWN
from testbed.servers import fresh_tokens

pytestmark = pytest.mark.engine(OWN)

# No multiple of a block, so that chunks end inside blocks.
CHUNK = 40
UNDER_STRESS = {
    "flags": [f"--chunked-prefill-size={CHUNK}"],
    "env": {"SGLANG_TEST_RETRACT": "1", "SGLANG_TEST_RETRACT_INTERVAL": "5"},
}
OPENING_TOKENS = 48
OPENINGS = ("You are a patient guide. Answer in plain words. ", "Be brief, and name your source. ")
TOPICS = ("rivers", "chess")


@pytest.fixture(scope="module")
def prompts():
    """Two with the opening that will be published, and two with the one that `selective` lends."""
    from transformers import AutoTokenizer

    encode = AutoTokenizer.from_pretrained(SMALL_MODEL).encode
    question = "\n{0}? A friend asked me about {0} today. Here is what everyone should know of it:"
    return [
        encode(opening * 8)[:OPENING_TOKENS] + encode(question.format(topic))
        for opening in OPENINGS
        for topic in TOPICS
    ]


def uncached_outputs(server, prompts):
    salts = [f"salt {number}" for number in range(len(prompts))]
    outputs = generate(server, None, prompts, cache_salt=salts)
    assert len({tuple(each.logprobs) for each in outputs}) == len(prompts)
    return outputs


def outputs_with_each_kind_of_hit(server, prompts):
    """The last tenant has sent nothing when the openings are already shared."""
    server.admin.configure(policy="selective", share="prompt")
    publish(server, prompts[0][:OPENING_TOKENS])
    first, *others, last = server.tenants(4)
    rounds = [generate(server, key, prompts) for key in (first, first, *others, last)]

    repeats, newcomers = usage_lines(server, first, 8)[4:], usage_lines(server, last, 4)
    assert all(line["own_tokens"] for line in repeats)
    assert sum(line["published_tokens"] == OPENING_TOKENS for line in newcomers) == 2
    assert sum(line["shared_tokens"] >= OPENING_TOKENS for line in newcomers) == 2
    assert server.admin.metric("prefixwall_errors_total") == 0
    return rounds


def assert_all_equal(rounds, wanted):
    for outputs in rounds:
        for output, stock_output in zip(outputs, wanted, strict=True):
            assert output.equals(stock_output), (output, stock_output)


def chunked_batches(server):
    """Batches that were cut at the chunk's size, and left some of a prompt for the next."""
    pattern = rf"Prefill batch.*#new-token: {CHUNK},.*#pending-token: [1-9]"
    return len(re.findall(pattern, server.log.read_text()))


@pytest.fixture(scope="module")
def stock_outputs(prompts, tmp_path_factory):
    with start(tmp_path_factory.mktemp("stock"), protected=False, **UNDER_STRESS) as server:
        outputs = uncached_outputs(server, prompts)
        assert any(each.retractions for each in outputs)
        return outputs


@pytest.mark.parametrize("overlaps", [False, True], ids=["in-turn", "overlapped"])
def test_outputs_equal_stocks_in_chunks_and_after_retraction(
    prompts, stock_outputs, tmp_path, overlaps
):
    without = ["--disable-overlap-schedule"] if overlaps else []
    with start(tmp_path, protected=True, without=without, **UNDER_STRESS) as server:
        flags = server.request("GET", "/server_info", server.admin.operator_key).json()
        chunked_before = chunked_batches(server)
        rounds = outputs_with_each_kind_of_hit(server, prompts)

        assert flags["disable_overlap_schedule"] is not overlaps
        assert chunked_batches(server) > chunked_before
    assert all(any(each.retractions for each in outputs) for outputs in rounds)
    assert_all_equal(rounds, stock_outputs)


def test_two_tensor_parallel_ranks_agree_on_hits_and_say_what_stock_does(tmp_path_factory):
    # Here, so that collecting the scenarios does not import torch.
    from testbed import tiny_models

    folder = tmp_path_factory.mktemp
    model = tiny_models.write_model(folder("model"), tiny_models.full_attention())
    flags = ["--tp-size=2", "--enable-metrics", "--enable-metrics-for-all-schedulers"]
    openings = [fresh_tokens(0, OPENING_TOKENS) for _ in OPENINGS]
    prompts = [opening + fresh_tokens(0, 24) for opening in openings for _ in TOPICS]

    def cached_by_rank(server):
        name = "sglang:realtime_tokens_total"
        return [server.admin.metric(name, mode="prefill_cache", tp_rank=rank) for rank in "01"]

    with start(folder("stock"), flags, protected=False, model=model, env=TWO_RANKS) as server:
        wanted = uncached_outputs(server, prompts)
        assert generate(server, "another tenant", prompts[:1], cache_salt="salt 0")[0].hit == 71

    with start(folder("ours"), flags, protected=True, model=model, env=TWO_RANKS) as server:
        rounds = outputs_with_each_kind_of_hit(server, prompts)
        server.admin.configure(policy="isolate")
        (owner, prober), secret = server.tenants(2), openings[0] + fresh_tokens(0, 24)
        before = cached_by_rank(server)
        hits = [generate(server, key, [secret])[0].hit for key in (owner, owner, prober)]

        assert hits == [OPENING_TOKENS, 71, OPENING_TOKENS]
        assert before[0] == before[1]
        assert cached_by_rank(server) == [before[0] + sum(hits)] * 2
    assert_all_equal(rounds, wanted)
