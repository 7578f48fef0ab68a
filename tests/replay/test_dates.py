"""A chat template that prints the date."""

import json

import pytest

from prefixwall import SMALL_MODEL
from prefixwall.config.publications import read_publication
from tests.commands import prefixwall

TEMPLATE = (
    "{{ strftime_now('%-d %B %Y') }}\n"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant"
)
SYSTEM = "You answer questions on trains, briefly and in plain words. " * 8


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("dated")
    tokenizer = AutoTokenizer.from_pretrained(SMALL_MODEL)
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def chats(days, ending=""):
    return [
        {
            "tenant": f"t{n}",
            "timestamp": day and f"2026-03-{day:02}T08:{n:02}:00Z",
            "messages": [
                {"role": "system", "content": SYSTEM + ending.format(n) * 30},
                {"role": "user", "content": f"{n} is my number."},
            ],
        }
        for n, day in enumerate(days)
    ]


def test_one_request_a_day_shares_nothing(planned, model):
    found = planned(chats(range(10, 30)), "--model", model)

    assert found["plan"]["saved_tokens"] == found["policies"]["open"]["saved_tokens"] == 0
    assert not found["recommendation"]["worth_sharing"]


@pytest.mark.parametrize("ending", ["", "{} "])
def test_an_approval_outlasts_the_date_and_the_cache_does_not(planned, model, tmp_path, ending):
    # After the first day, too few tenants come for a suggestion.
    days, lines = [8] * 6 + [9, 9, 10, 10, 11, 11], tmp_path / "hits"
    options = ("--policy", "isolate", "--approve-every", "1m", "--per-request", lines)

    found = planned(chats(days, ending), "--model", model, *options)

    hits = [json.loads(line)["hit_blocks"] for line in lines.read_text().splitlines()]
    assert [each > 20 for each in hits] == [0, 0, 0, 0, 1, 1, 0, 1, 0, 1, 0, 1]
    assert len(found["plan"]["prefixes"]) == 1


def test_a_written_prefix_holds_on_another_day(planned, model, tmp_path):
    planned(chats([8] * 10), "--model", model, "--prefixes", tmp_path / "out")
    (tmp_path / "c.toml").write_text('publish = ["out/001.json"]')

    found = planned(chats([20, 20]), "--model", model, "--config", tmp_path / "c.toml")

    body = read_publication(tmp_path / "out" / "001.json").body
    assert body == {"messages": [{"role": "system", "content": SYSTEM}]}
    assert found["policies"]["isolate"]["hit_blocks"] > 20


@pytest.mark.parametrize(("day", "is_said"), [(None, True), (8, False)])
def test_a_log_without_dates_is_said_to_overstate(model, tmp_path, day, is_said):
    (tmp_path / "log").write_text("\n".join(map(json.dumps, chats([day] * 3))))

    result = prefixwall("replay", tmp_path / "log", "--model", model)

    assert ("the log gives none for 3 requests" in result.err) is is_said
