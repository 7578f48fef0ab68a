import itertools
import json

import pytest

from prefixwall.errors import PrefixWallError
from prefixwall.replay.traces import containers
from prefixwall.replay.traces.reader import Reading, read_trace
from tests.commands import prefixwall

RECORDS = [{"tenant": tenant, "timestamp": n, "hash_ids": [n]} for n, tenant in enumerate("abcd")]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
CSV = b"tenant,timestamp,hash_ids\na,0,[0]\nb,1,[1]\nc,2,[2]\nd,3,[3]\n"
NO_TENANT = b'{"hash_ids": ["secret"]}\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + NO_TENANT, "line 5: no tenant field"),
        (LINES + b'\n{"tenant": "secret', "line 6: not valid JSON"),
        (LINES + '{"tenant": "secreté'.encode()[:-1], "line 5: not UTF-8"),
        (LINES + b'["secret"]', "line 5: not a JSON object"),
        (LINES + b'{"secret":' * 100_000, "line 5: not valid JSON"),
        (LINES + b'{"tenant": "a", "hash_ids": [1], "time": "secret"}', "line 5: the timestamp"),
        (b'{"secret": \n' + LINES, "line 1: not valid JSON"),
        (b'of a secret"}\n' + LINES, "line 1: not valid JSON"),
        (b"[INFO] secret\n" + LINES, "line 1: not valid JSON"),
        (json.dumps([None, *RECORDS]), "item 1: not a JSON object"),
        (json.dumps({"data": [*RECORDS, {"prompt": "secret"}]}), "item 5 of its list: no tenant"),
        (CSV + b"e,4,[4],secret", "line 6: too many or too few cells"),
        (CSV + b"secret", "line 6: too many or too few cells"),
        (CSV + b",4,[4]", "line 6: no tenant field"),
        (CSV + b'e,4,"[secret', "line 6: broken CSV"),
        (CSV + b"secret\xe9,4,[4]", "line 6: not UTF-8"),
        (CSV.replace(b"\nb", b'\n"secret"e,4,[4]\nb'), "line 3: broken CSV"),
    ],
    ids=itertools.count(),
)
def test_one_odd_record_is_skipped_with_its_place_and_is_not_quoted(read, content, message):
    result = read(content)

    assert result == read(LINES)
    assert "Skipped 1 record that could not be read, first at " in result.notes
    assert message in result.notes
    assert "secret" not in result.notes


@pytest.mark.parametrize(("sound", "odd"), [(8, 5), (56, 6), (2000, 150)])
def test_a_few_or_a_tenth_are_skipped_even_at_the_start(read, sound, odd):
    assert len(read(NO_TENANT * odd + LINES * (sound // 4))) == sound


@pytest.mark.parametrize(("sound", "odd"), [(0, 1), (4, 4), (52, 6)])
def test_more_are_refused_with_the_first_place(read, sound, odd):
    message = f"line {sound + 1}: no tenant field.*Too many to skip: {odd} record"

    with pytest.raises(PrefixWallError, match=message):
        read(LINES * (sound // 4) + NO_TENANT * odd)


def test_a_long_trace_of_them_is_refused_before_its_end(tmp_path):
    (trace := tmp_path / "trace").write_bytes(NO_TENANT * 200_000)
    progress = []

    with pytest.raises(PrefixWallError, match="line 1: no tenant field"):
        list(read_trace(trace, Reading(""), lambda done, _: progress.append(done)))

    assert progress[-1] < trace.stat().st_size / 2


def test_a_stray_quote_does_not_pass_for_one_record(read):
    with pytest.raises(PrefixWallError, match=r"broken CSV.*21 records"):
        read(CSV + b'e,4,"[4]\n' + b"f,5,[5]\n" * 20)


def test_a_line_past_the_limit_ends_the_run(read, monkeypatch):
    monkeypatch.setattr(containers, "MAX_LINE_CHARACTERS", 100)

    with pytest.raises(PrefixWallError, match="line 5: longer than"):
        read(LINES + b"x" * 101)


def test_the_command_says_what_it_skipped_also_as_json(tmp_path):
    (trace := tmp_path / "trace").write_bytes(LINES + NO_TENANT + LINES + NO_TENANT)

    result = prefixwall("replay", trace, "--json")

    (odd,) = json.loads(result.out)["unreadable"]
    assert (odd["records"], odd["first"]) == (2, f"{trace}, line 5")
    assert f"2 records that could not be read, first at {trace}, line 5" in result.err
    assert odd["reason"] in result.err
