import json
import stat

import pytest

from prefixwall.config.publications import read_publication
from prefixwall.replay.advice import RoutingResult, advise
from prefixwall.replay.options import Routing
from tests.commands import prefixwall

MINUTE = 60_000
SYSTEM = "You answer questions on trains, briefly and in plain words. \x1b[2J" * 3


def request(tenant, minute, ids, preamble=2):
    return {
        "tenant": tenant,
        "timestamp": minute * MINUTE,
        "hash_ids": ids,
        "preamble_blocks": preamble,
    }


# Ten tenants, a minute apart, behind one preamble of two blocks.
COMMON = [request(f"t{n}", n, [1, 2, 100 + n]) for n in range(10)]


def hits(result):
    return {name: row["hit_blocks"] for name, row in result["policies"].items()}


def chats():
    return [
        {
            "tenant": f"t{n}",
            "timestamp": n * MINUTE,
            "model": "trains",
            "messages": [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": f"{n} is my private number, so please keep it safe."},
            ],
        }
        for n in range(10)
    ]


def test_the_gain_is_counted_against_a_salt_and_not_as_hits_between_tenants(planned):
    row = planned([*COMMON, *COMMON])["policies"]["open"]

    # A salt hits all 30 blocks the second time. Only the first round's hits are a gain.
    assert row["hit_blocks_between_tenants"] > 30
    assert (row["saved_tokens"], row["saved_share"]) == (18 * 4, 18 / 30)
    assert row["gain"] == 18 / 60


@pytest.mark.parametrize(("every", "requests_that_hit"), [("1m", 6), ("5m", 4), ("1h", 0)])
def test_a_suggestion_is_shared_from_the_next_review(planned, every, requests_that_hit):
    result = planned(COMMON, "--approve-every", every)

    assert hits(result)["isolate"] == result["plan"]["hit_blocks"] == 2 * requests_that_hit
    assert result["salt"]["hit_blocks"] == hits(planned(COMMON))["isolate"] == 0


def test_conversations_are_neither_suggested_nor_shared_past_the_preamble(planned):
    same = [request(f"t{n}", n, [1, 2, 3, 4]) for n in range(10)]

    assert hits(planned(same))["selective"] == 9 * 4
    assert hits(planned(same, "--share", "preamble"))["selective"] == 9 * 2
    assert [each["tokens"] for each in planned(same)["plan"]["prefixes"]] == [2 * 4]


def test_without_preambles_the_catalogue_has_nothing_and_the_plan_publishes(planned):
    raw = [record | {"preamble_blocks": None} for record in COMMON]

    result = planned(raw, "--approve-every", "1m")

    assert hits(result)["isolate"] == 0
    (prefix,) = result["plan"]["prefixes"]
    assert (prefix["by_hand"], prefix["saved_tokens"]) == (True, result["plan"]["saved_tokens"])
    assert prefix["saved_tokens"] == 6 * 2 * 4


def test_one_tenant_alone_makes_no_suggestion_and_sharing_is_not_worth_it(planned):
    result = planned([record | {"tenant": "a"} for record in COMMON])

    assert result["plan"]["prefixes"] == []
    assert not result["recommendation"]["worth_sharing"]
    assert "not worth it" in result["recommendation"]["policy_reason"]
    assert "only one tenant" in result["recommendation"]["policy_reason"]


def test_order_in_the_file_changes_nothing(planned):
    turns = [request(f"t{n % 4}", n // 2, [1, 2, n % 4, *range(n)]) for n in range(20)]
    flags = ("--replicas", 3, "--cache-blocks", 30, "--approve-every", "2m")

    assert planned(turns[::-1], *flags) == planned(turns, *flags)
    assert planned(turns[10:] + turns[:10], *flags) == planned(turns, *flags)


@pytest.mark.parametrize(
    ("routing", "cold_starts", "skews"),
    [("tenant", [1], [4]), ("conversation", [4], [1, 1.5]), ("round-robin", [4], [1])],
)
def test_one_large_tenant_on_a_fleet(planned, routing, cold_starts, skews):
    records = [request("a", n, [1, 2, 100 + n]) for n in range(200)]

    row = planned(records, "--replicas", 4, "--routing", routing)["policies"]["isolate"]

    assert [200 - row["hit_blocks"] // 2] == cold_starts
    assert min(skews) <= row["skew"] <= max(skews)
    assert "skew" not in planned(records)["policies"]["isolate"]


def test_a_conversation_keeps_its_replica_where_round_robin_loses_it(planned):
    turns = [request("a", n, [1, 2, *range(100, 101 + n)]) for n in range(4)]

    assert hits(planned(turns, "--replicas", 4))["open"] == 3 + 4 + 5
    assert hits(planned(turns, "--replicas", 4, "--routing", "round-robin"))["open"] == 0


def test_a_cache_aware_router_follows_the_text_until_a_replica_is_overloaded(planned):
    records = [request(f"t{n}", n, [n % 4, 9]) for n in range(400)]
    one_text = [record | {"hash_ids": [0, 9]} for record in records]
    flags = ("--replicas", 4, "--routing", "cache-aware", "--cache-blocks", 2)

    assert hits(planned(records, *flags))["open"] == 2 * (400 - 4)
    assert planned(one_text, *flags)["policies"]["open"]["skew"] <= 1.27


def test_each_replica_has_its_own_cache_and_ledger(planned):
    result = planned(COMMON, "--replicas", 2, "--routing", "round-robin")

    assert hits(result)["selective"] == 2 * (5 - 1) * 2


def test_the_written_prefixes_can_be_published_and_hold_no_conversation(planned, tmp_path):
    folder = tmp_path / "prefixes"

    (listed,) = planned(chats(), "--prefixes", folder)["plan"]["prefixes"]

    publication = read_publication(folder / "001.json")
    assert publication.body == {"model": "trains", "messages": chats()[0]["messages"][:1]}
    text = (folder / "001.txt").read_text()
    assert "questions on trains" in text
    assert "private" not in text
    assert "\x1b" not in text
    assert stat.S_IMODE((folder / "001.json").stat().st_mode) == 0o600
    (tmp_path / "c.toml").write_text('publish = ["prefixes/001.json"]')
    published = planned(chats(), "--config", tmp_path / "c.toml")
    assert published["policies"]["isolate"]["saved_tokens"] == 10 * listed["tokens"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--policy", "quorum"], "is not one of"),
        (["--routing", "tenant"], "needs --replicas"),
        (["--approve-every", "soon"], "not a duration"),
        (["--approve-every", "0m"], "more than 0"),
        (["--approve-every", "1h"], "no time passes"),
        (["--prefixes", "new"], "has block hashes"),
        (["--prefixes", "."], "not an empty folder"),
        (["--baseline", "safekv"], "has block hashes"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused(tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trace").write_text(json.dumps({"tenant": "a", "hash_ids": [1]}))

    result = prefixwall("replay", "trace", *options)

    assert (result.code, result.out) == (2, "")
    assert message in result.err


@pytest.mark.parametrize(
    ("plan", "worth"), [(0.2, True), (0.05, True), (0.04, False), (-0.06, False)]
)
@pytest.mark.parametrize(
    ("rate", "skew", "routing"),
    [(0.6, 1.2, "tenant"), (0.6, 2.4, "conversation"), (0.505, 1, "conversation")],
)
def test_the_recommendation(plan, worth, rate, skew, routing):
    trials = [
        RoutingResult(Routing.CONVERSATION, False, 0.5, 1.1),
        RoutingResult(Routing.TENANT, False, rate, skew),
    ]

    advice = advise(plan, 0.7, trials)

    assert (advice.worth_sharing, advice.policy, advice.routing) == (worth, "isolate", routing)
    assert ("comes with the leak" in advice.policy_reason) is not worth


def test_sessions_are_prompts_that_continue_one_another(planned):
    prompts = [[0, 1, 2], [0, 5, 6], [0, 1, 3, 4], [0, 5, 7, 8], [0, 1, 3, 9, 10], [0, 11]]
    records = [{"timestamp": n, "hash_ids": ids} for n, ids in enumerate(prompts)]

    for order in (records, records[::-1]):
        result = planned(order, "--infer-sessions")
        assert (result["tenants"], hits(result)["isolate"]) == (3, 2 + 2 + 3)


def test_linked_turns_make_sessions_even_if_the_links_loop(planned):
    links = [(1, -1), (2, 1), (3, 2), (4, -1), (5, 99), (6, 99), (7, 8), (8, 7)]
    records = [
        {"chat_id": turn, "parent_chat_id": parent, "timestamp": turn, "hash_ids": [turn]}
        for turn, parent in links
    ]

    assert planned(records)["tenants"] == 4


def test_the_block_size_follows_from_the_lengths(tmp_path):
    records = [
        {"tenant": "a", "input_length": 512 * n - 200, "hash_ids": [*range(n)]} for n in (2, 9)
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, records)))

    assert json.loads(prefixwall("replay", tmp_path / "trace", "--json").out)["block_size"] == 512


def test_the_rows_asked_for_do_not_change_the_advice(planned):
    advice = planned(COMMON, "--approve-every", "1d", "--policy", "isolate")["recommendation"]

    assert advice == planned(COMMON, "--approve-every", "1d")["recommendation"]
    assert (advice["policy"], advice["worth_sharing"]) == ("isolate", False)
    assert "ends before the first review" in advice["policy_reason"]


def test_a_log_with_a_salt_per_tenant_shows_the_gain_over_that_salt(planned):
    salted = [chat | {"cache_salt": chat["tenant"]} for chat in chats()]

    assert planned(salted)["plan"]["hit_blocks"] == planned(chats())["plan"]["hit_blocks"] > 0


def test_other_salts_share_nothing_and_the_advice_says_so(planned):
    first, *others = chats()

    result = planned([first, *(chat | {"cache_salt": chat["tenant"]} for chat in others)])

    assert result["plan"]["hit_blocks"] == 0
    assert "90% of the requests may share nothing" in result["recommendation"]["policy_reason"]


def test_a_written_prefix_ends_where_the_tenants_texts_part(planned, tmp_path):
    tools = [{"type": "function", "function": {"name": "find", "description": "Finds trains."}}]
    records = [chat | {"tools": tools} for chat in chats()]
    for number, chat in enumerate(records):
        chat["messages"][0]["content"] += f"Customer: {number} is private."

    planned(records, "--prefixes", tmp_path / "out")

    body = read_publication(tmp_path / "out" / "001.json").body
    assert body["messages"] == [{"role": "system", "content": f"{SYSTEM}Customer: "}]
    assert body["tools"] == tools
    assert "Finds trains." in (tmp_path / "out" / "001.txt").read_text()


DAY, YEAR_2026 = 24 * 60, 56 * 365 * 24 * 60


@pytest.mark.parametrize("options", [[], ["--approve-every", "10m"], ["--cache-blocks", 50]])
@pytest.mark.parametrize(
    "shifts",
    [
        {0: -DAY},
        {0: -YEAR_2026 + 7},
        {-1: DAY},
        {-1: YEAR_2026},
        {0: -9 * DAY - 1430, -1: 99 * DAY},
    ],
)
def test_stray_times_change_nothing(planned, shifts, options):
    minutes = list(range(YEAR_2026, YEAR_2026 + 30))

    def result():
        records = [request(f"t{n}", minute, [1, 2, 100 + n]) for n, minute in enumerate(minutes)]
        found = planned(records, "--time-unit", "ms", *options)
        return found["recommendation"], found["plan"]["hit_blocks"], hits(found)["selective"]

    advice, plan, selective = result()
    for place, shift in shifts.items():
        minutes[place] += shift

    # The operator's timer starts a request later, and a stray is outside selective's window.
    late = 2 * (0 in shifts and "--approve-every" in options)
    assert result()[:2] == (advice, plan - late)
    assert selective - 2 * len(shifts) <= result()[2] <= selective
    assert advice["worth_sharing"]


def test_a_silent_weekend_moves_no_review(planned):
    def plan(pause):
        records = [request(f"t{n}", 10 * n + pause * (n > 4), [1, 2, 100 + n]) for n in range(200)]
        return planned(records)["plan"]

    assert plan(2 * DAY + 17) == plan(0)
    assert plan(0)["review_requests"] == 6


def test_the_headline_is_for_the_routing_that_is_advised(planned, tmp_path):
    # Each tenant has a long prompt of its own behind the common one.
    records = [
        request(f"t{n % 60}", n, [1, 2, *[100 + n % 60] * 6, 1000 + n], preamble=8)
        for n in range(600)
    ]

    followed = planned(records, "--replicas", 2, "--routing", "tenant")
    fixed = planned(records, "--replicas", 2, "--routing", "conversation")
    said = prefixwall(
        *("replay", tmp_path / "records.jsonl", "--replicas", 2, "--routing", "conversation")
    ).out

    assert planned(records, "--replicas", 2) == followed
    assert followed["routing"] == fixed["recommendation"]["routing"] == "tenant"
    assert f"({fixed['plan']['saved_share']:.1%})" in said
    assert f"would then save {followed['plan']['saved_share']:.1%}" in said
    assert "The saving above is for --routing conversation" in said


def test_the_advice_holds_for_its_own_routing_whichever_was_asked_for(planned):
    records = [
        {"tenant": f"t{n % 6}", "hash_ids": [*range(49), 100 + n], "preamble_blocks": 49}
        for n in range(120)
    ]

    advised = planned(records, "--replicas", 4)
    asked = planned(records, "--replicas", 4, "--routing", "conversation")

    assert advised["plan"]["saved_share"] < 0.05 < asked["plan"]["saved_share"]
    assert (asked["recommendation"]["routing"], advised["routing"]) == ("tenant", "tenant")
    assert not asked["recommendation"]["worth_sharing"]
