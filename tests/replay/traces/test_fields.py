import json

import pytest

from prefixwall.core.rule import Action, Sharing
from prefixwall.errors import PrefixWallError
from prefixwall.replay.requests import Sender

PROMPT = {"prompt": [1, 2, 3, 4]}
# 2026-03-01 at 00:00 UTC.
MARCH = 1_772_323_200


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"user": "u", "session_id": "s", "team_id": "t"}, "team_id"),
        ({"userId": "u", "orgId": "t"}, "orgId"),
        ({"user": "u", "metadata": json.dumps({"tenant": "t"})}, "metadata.tenant"),
        ({"user": "u", "metadata.team_id": "t"}, "metadata.team_id"),
        ({"tenant": "t", "body": {"tenant": "u", **PROMPT}}, "tenant"),
        ({"tenant": None, "user": "u", "body": {"tenant": "t", **PROMPT}}, "body.tenant"),
        ({"user": {"id": "t"}, "project_id": "p"}, "user"),
        ({"user": "t", "input": {"team_id": "in the user's own data"}}, "user"),
        ({"call_type": "x", "team_id": "", "organization_id": "o", "user": "t"}, "user"),
        (
            {"call_type": "x", "end_user": "u", "metadata": {"user_api_key_team_id": "t"}},
            "metadata.user_api_key_team_id",
        ),
    ],
)
def test_the_widest_name_is_the_tenant(read, record, field):
    result = read([record | PROMPT])

    assert (result.tenants, result.fields["tenant"]) == (["t"], {field: 1})


def test_litellm_rows_without_a_team_fall_to_the_user_and_then_the_key(read):
    row = {
        "api_key": "sk-secret",
        "session_id": "s",
        "proxy_server_request": {"user": "e", **PROMPT},
    }

    result = read([row | {"team_id": t, "user": u} for t, u in [(7, 7), (None, 7), ("", "")]])

    assert result.tenants[:2] == ["7", "user:7"]
    assert result.tenants[2].startswith("key:")
    assert "secret" not in result.tenants[2] + result.notes
    assert "Tenant: team_id in 1 record, user in 1 record, api_key in 1 record." in result.notes
    assert "one customer may count as several" in result.notes
    assert "session_id (1 value)" in result.notes
    assert {request.sender.user for request in result} == {"e"}


def test_flags_name_fields_at_any_depth(read):
    record = {"tenant": "no", "time": 5, "prompt": "no", "ctx": json.dumps({"Unit": 3.0, "at": 9})}

    result = read(
        [record | {"call": {"ids": [1, 2, 3, 4]}}],
        tenant_field="ctx.unit",
        time_field="ctx.at",
        time_unit="s",
        prompt_field="call.ids",
    )

    assert result == read([{"tenant": "3", "timestamp": 9000, **PROMPT}])
    assert result.fields == {
        "tenant": {"ctx.Unit": 1},
        "time": {"ctx.at": 1},
        "prompt": {"call.ids": 1},
    }


@pytest.mark.parametrize("flag", ["tenant_field", "user_field", "time_field", "prompt_field"])
def test_a_misspelt_field_is_an_error(read, flag):
    with pytest.raises(PrefixWallError, match="typo"):
        read([{"tenant": "a", "time": 1, **PROMPT}], **{flag: "typo"})


def test_sessions_stand_for_tenants_only_when_asked(read):
    records = [{"hash_ids": [1]}, {"tenant": "a", "hash_ids": [1]}]

    with pytest.raises(PrefixWallError, match=r"line 1: no tenant field.*--infer-sessions"):
        read(records)
    assert read(records, infer_sessions=True).tenants == [None, None]


def test_bailian_links_turns_counts_seconds_and_drops_the_partial_block(read):
    turn = {"timestamp": 61.5, "input_length": 40, "hash_ids": [1, 2, 3]}

    first, second = read([turn | {"chat_id": n, "parent_chat_id": n - 1} for n in (0, 1)])

    assert (first.sender.tenant, first.seconds, first.parent_turn_id) == (None, 61.5, None)
    assert (second.turn_id, second.parent_turn_id) == ("1", first.turn_id)
    assert (len(first.prompt.content) // first.prompt.block_bytes, first.prompt.block_size) == (
        2,
        16,
    )


def test_a_servers_trace_keeps_what_the_server_decided(read):
    record = {"tenant": "a", "hash_ids": [1], "preamble_blocks": 0}

    plain, publish = read([record, record | {"namespace": "n", "sharing": "publish"}])

    assert (plain.sender, plain.prompt.block_size, plain.prompt.preamble_blocks) == (
        Sender("a"),
        None,
        0,
    )
    assert publish.sender == Sender("a", "", "", "n", Sharing.READ, Action.PUBLISH)


def test_the_end_user_and_the_salt_come_from_the_request(read):
    body = {"safety_identifier": "safe", "cache_salt": "pepper", **PROMPT}

    assert read([{"tenant": "a", "body": body}])[0].sender == Sender("a", "safe", "pepper")


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"tenant": "t", "user": "u"}, "user"),
        ({"tenant": "t", "metadata": {"user_id": "u"}}, "metadata.user_id"),
        ({"tenant": "t", "user": "u", "user_id": "no"}, "user"),
        ({"tenant": "u", "userId": "u"}, "userId"),
        ({"tenant": "t", "user_id": "u", "hash_ids": [1]}, "user_id"),
        ({"team": "t", "request_created_at": MARCH, "request_user_id": "u"}, "request_user_id"),
        ({"call_type": "x", "team_id": "t", "user": "owner", "end_user": "u"}, "end_user"),
        ({"call_type": "x", "user": "owner", "end_user": "u"}, "end_user"),
        ({"call_type": "x", "team_id": "t", "user": "owner"}, None),
        ({"user": "u"}, None),
        ({"request_user_id": "u", "body": {"user": "u", **PROMPT}}, None),
        ({"tenant": "t", "user": "NULL", "session_id": "s"}, None),
    ],
)
def test_the_user_is_read_beside_the_tenant(read, record, field):
    result = read([record | PROMPT])

    assert result.users == ["u" if field else ""]
    said = [note for note in result.notes.splitlines() if note.startswith("User:")]
    assert said == [f"User: {field} in 1 record."] * bool(field)


@pytest.mark.parametrize(
    ("flags", "tenant", "user"),
    [
        ({}, "t", "u"),
        ({"user_field": "seat"}, "t", "s"),
        ({"user_field": "none"}, "t", ""),
        ({"tenant_field": "User ID"}, "u", ""),
        ({"user_field": "tenant"}, "u", "t"),
        ({"tenant_field": "none"}, "all", "u"),
        ({"tenant_field": "none", "user_field": "tenant"}, "all", "t"),
    ],
)
def test_flags_choose_the_user_and_no_field_is_both(read, flags, tenant, user):
    result = read('tenant,user_id,seat,hash_ids\nt,u,s,"[1]"\n', **flags)

    assert (result.tenants, result.users) == ([tenant], [user])


def test_a_table_of_one_tenant_needs_no_column_for_it(read):
    assert read("seat,hash_ids\ns,[1]\n", tenant_field="none", user_field="seat").users == ["s"]


def test_a_damaged_common_stretch_is_refused(read):
    record = {"tenant": "a", "namespace": "n", "common": "c", "common_blocks": -1, "hash_ids": [1]}

    with pytest.raises(PrefixWallError, match='line 1: "common_blocks" must be'):
        read([record])


@pytest.mark.parametrize(
    ("fields", "how"),
    [
        ({"created": MARCH}, "created as epoch seconds"),
        ({"startTime": float(MARCH), "endTime": 1, "created_at": 1}, "startTime as epoch seconds"),
        ({"ts": MARCH * 10**3}, "ts as epoch milliseconds"),
        ({"@timestamp": MARCH * 10**6}, "@timestamp as epoch microseconds"),
        ({"timestamp": str(MARCH * 10**9)}, "timestamp as epoch nanoseconds"),
        ({"startTimeUnixNano": MARCH * 10**9}, "startTimeUnixNano as nanoseconds"),
        ({"timestamp_s": MARCH}, "timestamp_s as seconds"),
        ({"createdAt": "2026-03-01T01:00:00.000000000+01:00"}, "createdAt as a date"),
        ({"timestamp": None, "created_at": "2026-03-01 00:00:00 UTC"}, "created_at as a date"),
        ({"date": "2026/3/1", "time": "0:00:00"}, "time as a date"),
        ({"metadata": {"time": "Sun, 01 Mar 2026 00:00:00 GMT"}}, "metadata.time as a date"),
    ],
)
def test_every_spelling_of_a_time(read, fields, how):
    result = read([{"tenant": "a", **fields, **PROMPT}])

    assert result.seconds == [MARCH]
    assert f"Time: {how} in 1 record." in result.notes


def test_milliseconds_stay_milliseconds_in_a_trace_of_two_weeks(read):
    records = [{"tenant": "a", "timestamp": day * 86_400_000, **PROMPT} for day in (0, 10, 14)]

    assert read(records).seconds == [0, 10 * 86_400, 14 * 86_400]


@pytest.mark.parametrize("moments", [(0, MARCH), (MARCH, 0), (5, "2026-03-01")])
def test_dates_among_small_numbers_are_refused(read, moments):
    with pytest.raises(PrefixWallError, match=r"mix dates .*--time-unit"):
        read([{"tenant": "a", "timestamp": moment, **PROMPT} for moment in moments])


def test_without_a_time_the_notes_say_so_and_suggest_a_field(read):
    notes = read([{"tenant": "a", "finished_at": MARCH, **PROMPT}]).notes

    assert "Time: none" in notes
    assert "Passed over for the time: finished_at." in notes
