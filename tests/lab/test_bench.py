import asyncio
import json

import pytest

from prefixwall.lab.bench import shapes, workloads
from prefixwall.lab.bench.arrivals import poisson
from prefixwall.lab.bench.templates import Corpus, Template
from prefixwall.lab.client import TimedReply
from testbed.fixtures import on
from testbed.servers import fresh_text
from tests.commands import prefixwall

USERS, REQUESTS = 10, 20
CORPUS = Corpus(
    [Template([f"{number:04}" * 8, "."], ["PER"]) for number in range(60)],
    {"PER": ["Ada", "Bo", "Cy", "Dee", "Eve"]},
)


def hit_rates(calls, trace):
    records = ({"tenant": str(call.user), "prompt": list(call.prompt.encode())} for call in calls)
    trace.write_text("\n".join(map(json.dumps, records)))
    policies = json.loads(prefixwall("replay", trace, "--block-size", 8, "--json").out)["policies"]
    return {policy: row["hit_rate"] for policy, row in policies.items()}


def test_the_workloads_run_from_reuse_within_users_to_reuse_between_them(tmp_path):
    rates = []
    for name in shapes.BETWEEN_USERS:
        calls = shapes.paper_workload(name, CORPUS, USERS, REQUESTS, seed=0)
        assert len(calls) == (USERS + 1) * REQUESTS
        honest = (call for call in calls if call.user != shapes.PROBER)
        rates.append(hit_rates(honest, tmp_path / "trace"))

    isolated = [rate["isolate"] for rate in rates]
    assert isolated == sorted(isolated, reverse=True)
    assert isolated[0] == rates[0]["open"] > 0.8
    assert isolated[-1] == 0 < rates[-1]["selective"]


def test_the_prober_is_left_out_of_the_averages():
    calls = [shapes.Call(0, ""), shapes.Call(shapes.PROBER, "")]

    figures = workloads.measure(calls, [TimedReply(0.1, 32, 64), TimedReply(9, 0, 64)])

    assert (figures["hit_rate"], figures["ttft_p95"]) == (0.5, 0.1)


def test_arrivals_do_not_wait_for_answers():
    async def run():
        everyone = asyncio.Barrier(5)

        async def send(item):
            await everyone.wait()
            return item

        return await poisson(range(5), send, rate=1000, seed=0)

    assert asyncio.run(run()) == list(range(5))


def test_theta_refuses_an_unknown_workload(tmp_path):
    result = prefixwall("bench", "theta", "chats.json", "--workload", "6", "--out", tmp_path)

    assert (result.code, "--workload must be one of" in result.err) == (2, True)


def test_the_probe_table_without_an_engine(tmp_path):
    result = prefixwall("bench", "probes", "--simulate", "--secrets", 3, "--out", tmp_path)

    results = json.loads((tmp_path / "probes.json").read_text())
    table, bounded = results["told_apart"], results["told_apart_sharing_preambles"]
    assert result.code == 0
    assert table["dictionary"] == {"open": 3, "isolate": 0, "selective": 1}
    assert table["conversation: plant against a reader"]["selective"] == 3
    assert bounded["conversation: plant against a reader"] == {"selective": 0, "init": 0}
    assert bounded["preamble: plant against a reader"] == {"selective": 3, "init": 0}
    assert {name: row["init"] for name, row in bounded.items()} == dict.fromkeys(table, 0)
    assert (tmp_path / "probes.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("text", ["[]", "not JSON"])
def test_unusable_text_is_refused_before_a_server_starts(tmp_path, text):
    (tmp_path / "chats.json").write_text(text)

    result = prefixwall("bench", "workloads", tmp_path / "chats.json", "--out", tmp_path)

    assert (result.code, "ShareGPT" in result.err) == (2, True)


CSV = 'user_id,sentence\n10,"10: Say ""hi"", twice.\n\nThen stop. "\n2,Plain\n10,Again\n'
CSV_CALLS = [
    shapes.Call(0, '10: Say "hi", twice.\n\nThen stop. '),
    shapes.Call(1, "Plain"),
    shapes.Call(0, "Again"),
]


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "A title\n\n" + CSV.replace("user_id,sentence", "User ID,Sentence") + ",\n",
        CSV.replace("id,", "id;").replace("0,", "0;").replace("2,", "2;"),
    ],
)
def test_a_csv_workload_keeps_its_order_and_its_text(tmp_path, text):
    (file := tmp_path / "load.csv").write_bytes(text.encode())

    assert shapes.csv_workload(file) == CSV_CALLS
    assert shapes.csv_workload(file, requests=1) == CSV_CALLS[:2]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"tenant,prompt\n1,Hi\n", [], "needs the header user_id,sentence"),
        (b"user_id,sentence\n", [], "rows below it"),
        (b"user_id,sentence\n1,Hi\n2,Hi, there\n", [], "line 3: a row needs"),
        (b"user_id,sentence\n,Hi\n", [], "line 2: a row needs"),
        (b'user_id,sentence\n1,"Hi\n2,Ho\n', [], "double quotes"),
        (b"user_id,sentence\n1,caf\xe9\n", [], "not UTF-8"),
        (CSV.encode(), ["--users", 3], "Leave out --users"),
    ],
)
def test_an_unusable_csv_file_is_refused_before_a_server_starts(
    tmp_path, content, options, message
):
    (tmp_path / "load.csv").write_bytes(content)

    result = prefixwall("bench", "workloads", tmp_path, *options, "--out", tmp_path)

    assert (result.code, message in result.err) == (2, True), result


def from_four_users(prompt, system=""):
    return [shapes.Call(-user, prompt, system) for user in range(1, 5)]


def hits(server, arm, calls):
    replies = asyncio.run(workloads.play(server.admin, arm, calls, rate=0.001, seed=0))
    return sum(reply.cached_tokens > 0 for reply in replies)


@pytest.mark.parametrize(
    "arms", [on("stock", {"stock": 3, "salted": 0}), on("selective", {"selective": 3})]
)
def test_each_arm_gets_its_own_kind_of_reuse(server, arms):
    calls = from_four_users(fresh_text(40))

    assert {arm: hits(server, arm, calls) for arm in arms} == arms


@pytest.mark.engine("isolate")
def test_the_default_shares_a_reviewed_system_prompt_and_no_raw_prompt(server):
    system = fresh_text(80)
    raw, chats = from_four_users(fresh_text(80)), from_four_users("Why?", system)
    assert hits(server, "default", chats) == 0

    assert workloads.approve_suggestions(server.admin, raw + from_four_users("How?", system))
    server.admin.purge()

    assert (hits(server, "default", raw), hits(server, "default", chats)) == (0, 3)
