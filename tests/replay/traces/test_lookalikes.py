"""Logs that could pass for something else. Each is read right, or refused, or remarked on."""

import csv
import io
import json
import math
import zipfile

import pytest

from prefixwall.errors import PrefixWallError
from prefixwall.replay.requests import Sender
from prefixwall.replay.traces.containers import HEAD_BYTES

USER = {"role": "user", "content": "Which train goes to Ghent?"}
CHAT = [{"role": "system", "content": "You know the timetable."}, USER]
RESPONSE = {"instructions": CHAT[0]["content"], "input": USER["content"]}
IDS = {"user": "a", "prompt": [1, 2, 3, 4]}
LARGE = [IDS | {"note": "x" * (HEAD_BYTES // 2)}] * 3
MARCH = 1_772_323_200


def table(record):
    text = io.StringIO()
    cells = (json.dumps(v) if isinstance(v, dict | list) else v for v in record.values())
    csv.writer(text).writerows([record, cells])
    return text.getvalue()


@pytest.mark.parametrize(
    "record",
    [
        {"input": {"args": [1], "kwargs": {"messages": CHAT}}},
        {"input": RESPONSE},
        {"message": "request done", "input": CHAT},
        {"message": "request done", "payload": {"messages": CHAT}},
        {"prompt": "timetable-v2", "input": {"messages": CHAT}},
        {"messages": "{}", "proxy_server_request.messages": CHAT},
        {"input": "", "input.messages": CHAT},
        {"request.input": CHAT},
    ],
)
def test_a_chat_is_found_in_json_and_in_a_table(read, record):
    record = {"user": "a", **record}
    expected = read([{"user": "a", "messages": CHAT}]).prompts

    assert read([record]).prompts == read(table(record)).prompts == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"model": "text-embedding-3", "input": ["one two three four", "five six seven eight"]},
        {"prompt": [[1, 2, 3, 4], [5, 6, 7, 8]]},
        IDS,
    ],
)
def test_a_cell_may_hold_a_batch_or_token_ids(read, fields):
    record = {"user": "a", **fields}

    assert read(table(record)) == read([record])


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": "[{'content': 'a', 'role': 'system'}\n {'content': array(['b'])}]"},
        {"messages": '[{"cache": true, "content": "cut sh'},
        {"input": '[{"content": "cut sh'},
        {"input": json.dumps({"model": "m", "messages": CHAT})[:-9]},
    ],
)
def test_a_broken_chat_does_not_pass_for_text(read, fields):
    with pytest.raises(PrefixWallError, match="broken or cut short"):
        read(table({"user": "a", **fields}))


def test_a_users_own_json_stays_text(read):
    question = read([{"user": "a", "input": '{"role": "user"} What is this?'}])
    data = read([{"user": "a", "body": {"input": '{"prompt": "a cat"}'}}])

    assert (question.fields["prompt"], data.fields["prompt"]) == ({"input": 1}, {"body.input": 1})


@pytest.mark.parametrize("null", ["NULL", "nan", "<NA>", "\\N", math.nan])
def test_a_null_is_no_tenant_salt_model_or_system_text(read, null):
    record = {"user": "a", "messages": [USER]}
    nulls = dict.fromkeys(("team_id", "cache_salt", "model", "system", "hash_ids"), null)

    assert read([record | nulls]) == read([record])


def test_a_litellm_client_cannot_name_its_own_tenant(read):
    body = IDS | {"metadata": {"tenant_id": "theirs", "team": "theirs"}}

    result = read(
        [{"team_id": team, "user": "u", "proxy_server_request": body} for team in ("t", "")]
    )

    assert result.tenants == ["t", "u"]


def test_a_named_credential_is_shown_as_a_digest(read):
    record = IDS | {"headers": {"Authorization": "Bearer secret"}}

    (tenant,) = read([record], tenant_field="headers.authorization").tenants

    assert tenant.startswith("key:")


@pytest.mark.parametrize("latency", [{"time": 0.5}, {"time_ms": "532"}, {"time_ns": 2 * 10**9}])
def test_a_latency_gives_way_to_a_date(read, latency):
    result = read([IDS | latency | {"created_at": MARCH}])

    assert result.seconds == [MARCH]
    assert f"Passed over for the time: {next(iter(latency))}." in result.notes


@pytest.mark.parametrize("number", [20260301120000, 6 * 10**11])
def test_years_of_milliseconds_are_not_guessed(read, number):
    with pytest.raises(PrefixWallError, match=r"over a year.*--time-unit"):
        read([IDS | {"timestamp": number}])


def test_a_row_is_not_taken_for_the_header(read):
    with pytest.raises(PrefixWallError, match="no CSV header"):
        read("firm,who,kind,words\nacme,user,text,hello\nother,user,text,goodbye\n")


@pytest.mark.parametrize(
    ("after", "message"),
    [
        ({"system_prompt": "late"}, '"system_prompt" only after'),
        ({"tenant": "late"}, '"tenant" only after'),
        ({"more": [IDS]}, "a second list"),
    ],
)
def test_a_streamed_wrapper_loses_nothing_after_its_list(read, after, message):
    with pytest.raises(PrefixWallError, match=message):
        read(json.dumps({"data": LARGE, **after}))
    assert len(read(json.dumps({"data": LARGE, **dict.fromkeys(after)}))) == len(LARGE)


def test_models_count_in_large_wrappers_and_with_block_hashes(read):
    assert read(json.dumps({"model": "m", "data": LARGE})).prompts[0].model == "m"
    assert read([{"user": "a", "model": "m", "hash_ids": [1]}]).prompts[0].model == "m"


def test_a_length_beyond_all_reason_is_no_length(read):
    record = {"user": "a", "hash_ids": [1]}

    assert read([record | {"input_length": 10**400}]) == read([record])


def test_system_text_that_is_not_read_is_named(read):
    notes = read([{"user": "a", "contents": [USER], "metadata": {"system_prompt": "x"}}]).notes

    assert "Passed over for the prompt: metadata.system_prompt" in notes


def test_a_span_in_lower_case_is_skipped(read):
    span = {"user": "b", "trace_id": "t", "type": "span", "input": CHAT}

    assert [request.sender for request in read([IDS, span])] == [Sender("a")]


def test_a_folder_loses_no_log_to_its_name_or_to_a_link(read, tmp_path):
    (logs := tmp_path / "logs").mkdir()
    (old := tmp_path / "old").mkdir()
    for file in (logs / "license-server.jsonl", old / "readme-app.jsonl"):
        file.write_text(json.dumps(IDS))
    for name in ("README.md", "LICENSE", "LICENSE-MIT"):
        (logs / name).write_text("No log")
    (logs / "older").symlink_to(old)
    (logs / "again").symlink_to(logs)

    result = read(logs)

    assert (len(result), "from 2 files" in result.notes) == (2, True)


def test_names_from_a_file_cannot_move_the_cursor(read):
    with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
        file.writestr("\x1b[2J", "no log")

    with pytest.raises(PrefixWallError) as error:
        read(archive.getvalue())

    assert "\x1b" not in str(error.value) + read(json.dumps({"\x1b[2J": LARGE})).notes
