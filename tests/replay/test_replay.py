import gzip
import json

import pytest

from tests.commands import prefixwall

WORDS = "one two three four five six seven eight nine ten"
PROMPTS = [(tenant, f"{WORDS}, said {tenant}") for tenant in ("ann", "bob", "cy", "di", "ann")]
CSV = "user_id,sentence\n" + "".join(f'{tenant},"{prompt}"\n' for tenant, prompt in PROMPTS)


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


HASHES = lines({"timestamp": 0, "tenant": t, "hash_ids": [1, 2, t]} for t in "abcda")


@pytest.fixture
def replay(tmp_path):
    def run(content, *options):
        trace = tmp_path / "trace"
        trace.write_bytes(content if isinstance(content, bytes) else content.encode())
        return prefixwall("replay", trace, "--block-size", 4, *options)

    return run


@pytest.fixture
def hits(replay):
    def run(content, *options):
        result = replay(content, "--json", *options)
        assert result.code == 0, result.err
        return {name: row["hit_blocks"] for name, row in json.loads(result.out)["policies"].items()}

    return run


def test_figures_of_a_trace_worked_out_by_hand(replay, tmp_path):
    per_request = tmp_path / "hits.jsonl"
    options = ["--policy", "selective", "--policy", "isolate", "--kv-bytes-per-token", 10]

    result = replay(HASHES, "--json", *options, "--per-request", per_request)

    row = json.loads(result.out)["policies"]["selective"]
    assert (row["hit_rate"], row["share_of_open"]) == (9 / 15, 1)
    assert (row["hit_blocks_within_tenants"], row["hit_blocks_between_tenants"]) == (3, 6)
    assert (row["kv_blocks"], row["kv_bytes"]) == (6, 240)
    assert json.loads(result.out)["policies"]["isolate"]["share_of_open"] == 3 / 9
    written = [json.loads(line) for line in per_request.read_text().splitlines()]
    assert written[4] == {"policy": "selective", "tenant": "c", "hit_blocks": 2}
    assert [line["hit_blocks"] for line in written] == [0, 0, 2, 0, 2, 0, 2, 0, 3, 3]


def test_a_small_cache_evicts(hits):
    assert hits(HASHES, "--cache-blocks", 3) == {"open": 8, "isolate": 0, "selective": 8}


@pytest.mark.parametrize(
    "moments",
    [
        [0, 1000, 90_000_000],
        [1_700_000_000, 1_700_000_001, 1_700_090_000],
        ["2026-03-01T00:00:00Z", "2026-03-01 00:00:01", "2026-03-02T02:00:00+01:00"],
    ],
)
def test_lending_ends_with_the_window_however_time_is_written(hits, moments):
    records = [{"tenant": str(m), "timestamp": m, "hash_ids": [1]} for m in moments]

    assert hits(lines(records))["selective"] == 1
    assert hits(lines(record | {"timestamp": moments[0]} for record in records))["selective"] == 2


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        gzip.compress(CSV.encode()),
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "Export of March\n\nUser ID;Sentence;\n" + "".join(f" {t} ;{p};\n;;\n" for t, p in PROMPTS),
        CSV.replace(",s", ", s").replace(',"', ', "'),
        "prompt\ttenant\n" + "".join(f"{p}\t{t}\n" for t, p in PROMPTS),
        lines({"user": t, "prompt": p} for t, p in PROMPTS),
        lines({"Tenant": t, "body": {"prompt": [p]}} for t, p in PROMPTS).replace("\n", "\r\n\r\n"),
        json.dumps([{"metadata": {"user_id": t}, "prompt": p} for t, p in PROMPTS], indent=2),
    ],
    ids=["csv", "gzip", "windows", "spreadsheet", "padded", "tabs", "log", "wrapped log", "array"],
)
def test_every_form_of_the_same_traffic_gives_the_same_result(hits, content):
    # Each prompt has three whole blocks, and only its last token differs.
    assert hits(content) == {"open": 12, "isolate": 3, "selective": 12}


def test_each_human_turn_of_a_sharegpt_conversation_is_a_chat_request(replay):
    turns = [("human", "user", WORDS), ("gpt", "assistant", "Yes."), ("human", "user", "Again")]
    conversation = [{"from": sender, "value": text} for sender, _, text in turns]
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}]} for _, role, text in turns
    ]

    sharegpt = replay(
        json.dumps([{"id": n, "conversations": conversation} for n in "ab"]), "--json"
    )
    log = replay(
        lines({"user": n, "messages": messages[:k]} for n in "ab" for k in (1, 3)), "--json"
    )

    assert json.loads(sharegpt.out) == json.loads(log.out)
    assert json.loads(log.out)["policies"]["isolate"]["hit_blocks"] > 0


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"tenant": "a", "hash_ids": "secret"}', 'line 1: "hash_ids" must be a list'),
        ('{"tenant": "a", "hash_ids": [1], "timestamp": "01/02/24"}', "line 1: the timestamp"),
        ('{"tenant": "a", "text": "secret"}', "line 1: no request found"),
        ('[{"conversations": [{"value": "secret"}]}]', "item 1: each turn needs"),
        ('[{"conversations": []}, {"secret', "item 2: not valid JSON"),
        ("user,prompt,time\nann,secret,46082.41667", "line 2: the timestamp looks like"),
        ("name,words\nann,secret\n", "needs a tenant column"),
        (CSV.encode("utf-16"), "not UTF-8"),
        (gzip.compress(HASHES.encode())[:-9], "cut short"),
        ("user,prompt\n", "holds no requests"),
    ],
    ids=range(10),
)
def test_a_broken_trace_is_named_without_quoting_it_and_loses_nothing(
    replay, tmp_path, content, message
):
    earlier = tmp_path / "hits.jsonl"
    earlier.write_text("kept")

    result = replay(content, "--per-request", earlier)

    assert (result.code, result.out) == (2, "")
    assert message in result.err
    assert "secret" not in result.err
    assert earlier.read_text() == "kept"


def test_a_config_sets_the_rules_and_a_flag_the_tenant_field(hits, tmp_path):
    (tmp_path / "rules.toml").write_text('share = "preamble"')
    trace = HASHES.replace('"tenant"', '"team"')

    assert (
        hits(trace, "--config", tmp_path / "rules.toml", "--tenant-field", "team")["selective"] == 3
    )


def test_a_prompt_is_public_from_its_publication_until_it_is_withdrawn(replay, tmp_path):
    sent = [
        ("a", "full", [1, 2, 3]),
        ("ops", "publish", [1, 2, 3]),
        ("ops", "publish", [1, 9]),
        ("b", "read", [1, 2, 3, 4]),
        ("c", "none", [1, 2, 3]),
        ("ops", "unpublish", [1, 2, 3]),
        ("d", "read", [1, 2, 3]),
    ]
    trace = lines({"tenant": t, "sharing": sharing, "hash_ids": ids} for t, sharing, ids in sent)

    replay(trace, "--policy", "isolate", "--per-request", tmp_path / "hits")

    written = map(json.loads, (tmp_path / "hits").read_text().splitlines())
    assert [line["hit_blocks"] for line in written if line["tenant"] != "ops"] == [0, 3, 0, 1]


def test_the_output_says_what_ledger_selective_needs(replay):
    crowd = lines({"tenant": f"t{n}", "hash_ids": [1]} for n in range(1100))

    assert "selective needs ledger_tenants = 1100" in replay(crowd).out
    assert "ledger" not in replay(crowd, "--policy", "isolate").out + replay(HASHES).out


def test_the_report_is_one_page_in_which_the_traces_name_stays_text(tmp_path):
    trace, report = tmp_path / "<img src=x>.jsonl", tmp_path / "report.html"
    trace.write_text(HASHES)

    result = prefixwall("replay", trace, "--report", report)

    page = report.read_text()
    assert "60.0%" in result.out
    assert "60.0%" in page
    assert (page.count("<svg"), "cache size, blocks" in page) == (3, True)
    assert not any(tag in page for tag in ("<img", "<script", "<link"))
