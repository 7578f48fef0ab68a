import json
import random

import pytest

from testbed.prose import prose
from tests.commands import prefixwall

COMMON, OTHER = (random.Random(seed).choices(range(100, 9000), k=1000) for seed in (1, 2))
HEAD = list(range(10, 31))


def requests(prompt_of, tenants=5, users=4):
    return [
        {"tenant": f"t{n % tenants}", "timestamp": n * 60_000, "prompt": prompt_of(n)}
        for n in range(tenants * users)
    ]


def name(number):
    return [10_000 + number] * (1 + number % 7)


def prefill(result):
    return result["salt"]["prefill_tokens"] - result["plan"]["saved_tokens"]


def test_the_place_is_exact_and_the_saving_is_what_moving_it_gives(planned):
    spoiled = planned(requests(lambda n: HEAD + name(n) + COMMON), "--approve-every", "1s")
    moved = planned(requests(lambda n: HEAD + COMMON + name(n)), "--approve-every", "1s")

    (found,) = spoiled["spoilers"]
    assert (found["place"], found["variants"], found["tenants"]) == (len(HEAD), 20, 5)
    assert 900 <= found["common_tokens"] <= 1000
    assert found["saved_tokens"] == pytest.approx(prefill(spoiled) - prefill(moved), rel=0.1)
    assert moved["spoilers"] == []


def test_a_date_that_all_tenants_send_costs_an_approval_each_day(planned):
    spoiled = planned(requests(lambda n: HEAD + name(n // 5) + COMMON), "--approve-every", "1s")
    moved = planned(requests(lambda n: HEAD + COMMON + name(n // 5)), "--approve-every", "1s")

    (found,) = spoiled["spoilers"]
    assert (found["place"], found["variants"]) == (len(HEAD), 4)
    assert found["saved_tokens"] == pytest.approx(prefill(spoiled) - prefill(moved), rel=0.1)


def test_each_difference_in_a_prompt_is_reported(planned):
    result = planned(requests(lambda n: name(n) + COMMON + name(n) + OTHER[:500]))

    first, second = result["spoilers"]
    assert (first["place"], second["place"]) == (0, pytest.approx(1000, abs=70))
    assert second["common_tokens"] == pytest.approx(450, abs=50)


def test_the_examples_are_counted_in_the_order_of_the_file(planned):
    plain = [{"tenant": "t0", "timestamp": 10**7, "prompt": OTHER}] * 3
    (found,) = planned(plain + requests(lambda n: name(n) + COMMON, 3, 2)[:4])["spoilers"]

    assert len(set(found["requests"])) == 2
    assert set(found["requests"]) <= {4, 5, 6, 7}


@pytest.mark.parametrize(
    "records",
    [
        pytest.param(requests(lambda n: name(n) + COMMON, tenants=2), id="too few tenants"),
        pytest.param(requests(lambda n: name(n) + COMMON[:100]), id="a short text"),
        pytest.param(requests(lambda n: COMMON[:300] * 3 + name(n)), id="a repeated passage"),
        pytest.param(
            requests(lambda n: [COMMON, OTHER][n % 2] + HEAD * 20), id="two apps with one ending"
        ),
        pytest.param(
            [r | {"model": r["tenant"]} for r in requests(lambda n: name(n) + COMMON)],
            id="a model each",
        ),
        pytest.param(
            [r | {"cache_salt": str(r["timestamp"])} for r in requests(lambda n: name(n) + COMMON)],
            id="requests that share nothing",
        ),
    ],
)
def test_nothing_is_reported_where_moving_would_not_help(planned, records):
    assert planned(records)["spoilers"] == []


def test_chats_show_it_in_the_terminal_and_the_page_without_their_text(tmp_path):
    trace, page = tmp_path / "chats.jsonl", tmp_path / "page.html"
    with trace.open("w") as file:
        for n in range(12):
            system = {"role": "system", "content": f"You help Zebedee{'x' * n}. {prose(1, 3000)}"}
            messages = [system, {"role": "user", "content": "Hello"}]
            print(json.dumps({"tenant": f"t{n % 4}", "messages": messages}), file=file)

    (found,) = json.loads(prefixwall("replay", trace, "--json").out)["spoilers"]
    printed = prefixwall("replay", trace, "--report", page).out

    assert 0 < found["place"] < 16
    for output in (printed, page.read_text()):
        assert "What spoils sharing" in output
        assert f"A difference after {found['place']} tokens" in output
        assert f"would save {found['saved_tokens']:,} more" in output
        assert "Zebedee" not in output
        assert prose(1, 3000)[500:530] not in output
