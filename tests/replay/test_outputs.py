"""What `replay` writes, and what it must leave alone."""

import json
from pathlib import Path

import pytest

from tests.commands import prefixwall


def write_trace(path, *prompts):
    records = ({"tenant": f"t{n}", "prompt": ids} for n in range(20) for ids in prompts)
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        "logs --per-request logs/day",
        "logs --report logs/new",
        "logs --prefixes logs/new",
        "day.partial --per-request day",
        "logs --per-request out --report out",
        *(
            f"logs --config prefixwall.toml --report prefixwall.{kind}"
            for kind in ("toml", "secret", "db")
        ),
    ],
)
def test_no_output_replaces_an_input(arguments):
    Path("logs").mkdir()
    write_trace("logs/day", [1] * 40)
    write_trace("day.partial", [1] * 40)
    prefixwall("init", "--config", "prefixwall.toml")
    before = contents()

    result = prefixwall("replay", *arguments.split())

    assert (result.code, contents()) == (2, before)
    assert "Name another file" in result.err or "Write it elsewhere" in result.err


def test_a_prefix_that_cannot_be_shown_leaves_no_folder():
    write_trace("trace", [1] * 80, [4 * 10**9] * 40)

    result = prefixwall("replay", "trace", "--prefixes", "out")

    assert (result.code, Path("out").exists()) == (2, False)
    assert "Name their model with --model" in result.err


def test_prefixes_of_raw_prompts_come_with_a_warning():
    write_trace("trace", [1] * 80)

    assert "may reach into conversations" in prefixwall("replay", "trace", "--prefixes", "out").err


def test_a_report_on_a_file_whose_name_is_no_text():
    write_trace("\udcff", [1] * 40)

    assert prefixwall("replay", "\udcff", "--report", "page").code == 0


@pytest.mark.parametrize(
    ("options", "rows"), [([], 0), (["--approve-every", "1m"], 0), (["--cache-blocks", 9], 1)]
)
def test_isolate_has_a_row_only_if_its_setup_is_no_other_rows(options, rows):
    records = (
        {"tenant": f"t{n}", "timestamp": 60_000 * n, "hash_ids": [1, n], "preamble_blocks": 1}
        for n in range(20)
    )
    Path("trace").write_text("\n".join(map(json.dumps, records)))

    result = prefixwall("replay", "trace", "--report", "page", *options)

    assert Path("page").read_text().count("<td>isolate</td>") == rows
    assert ("isolate has no row of its own" in result.out) == (not rows)


def test_the_page_shows_code_as_code_and_a_name_as_it_is():
    records = (
        {"tenant": "`<b>`", "user": f"u{turn}", "hash_ids": [*range(3 * turn)]}
        for turn in range(1, 20)
    )
    Path("trace").write_text("\n".join(map(json.dumps, records)))
    write_trace("common", [1] * 80)

    prefixwall("replay", "trace", "--report", "named")
    prefixwall("replay", "common", "--report", "page")

    assert "such as `&lt;b&gt;`," in Path("named").read_text()
    page = Path("page").read_text()
    assert "<code>prefixwall init</code>" in page
    assert "<code>--prefixes</code>" in page
    assert "`" not in page
