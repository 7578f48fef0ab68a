import html
import re
import stat
from datetime import UTC, datetime

import pytest
from rich.cells import cell_len

from prefixwall.approvals.entries import Decision, Divergence, Entry, Model, State
from prefixwall.errors import PrefixWallError
from prefixwall.suggestions.display import terminal
from prefixwall.suggestions.display.differences import compare
from prefixwall.suggestions.display.escaping import visible, visible_name
from prefixwall.suggestions.display.report import render_report, tree, write_report
from prefixwall.suggestions.display.scanner import scan
from testbed.hostile_text import HIDING, HOSTILE, MARKUP

MODEL = Model("m", "", "t")
HOSTILE_ENTRY = Entry(
    "ab12",
    State.SUGGESTED,
    Model(HOSTILE, HOSTILE, "t"),
    48,
    saved_tokens=1,
    text=(HOSTILE, "字" * 99, HOSTILE),
    is_token_entry=True,
    name=HOSTILE,
    only=(HOSTILE,),
)


def entry(id="ab12", tokens=16, **fields):
    return Entry(id, State.SUGGESTED, MODEL, tokens, **fields)


def shown(entry, decisions=(), width=100):
    return list(terminal.details(entry, scan(entry.text), decisions, width))


def test_hiding_characters_are_spelled_out_and_real_scripts_are_kept():
    assert visible(HIDING) == ascii(HIDING)[1:-1]
    assert visible("naïve 日本語 שלום हिन्दी [b]") == "naïve 日本語 שלום हिन्दी [b]"
    assert visible("e" + "\u0301" * 5) == "e" + "\u0301" * 3 + r"\u0301" * 2
    assert visible_name(" a b  \u05d0 ") == r"\x20a b \x20\u05d0\x20"


@pytest.mark.parametrize("width", [80, 133])
def test_hostile_text_and_names_neither_hide_nor_start_a_line(width):
    decisions = [Decision("ab12", "approve", HOSTILE, datetime.now(UTC))]

    lines = [*shown(HOSTILE_ENTRY, decisions, width), *terminal.table([HOSTILE_ENTRY], width)]
    lines += terminal.signed(compare(HOSTILE + "\nold", "new\n" + HOSTILE), width)

    assert not set("".join(lines)) & set(HIDING + "\n")
    assert not any(line.lstrip().startswith("Forged") for line in lines)
    assert all(cell_len(line) < width for line in lines if not line.startswith("Caution"))
    assert "[conceal]x[/]" in "".join(line[11:] for line in lines)


def test_rows_hold_the_whole_text_and_the_cut_that_leaves_each_out():
    blocks = ("one\ntw", "o\n\nthree" + "\n" * 500, "four\n", "five")

    rows = [re.fullmatch(r" *(\d+) \| (.*)", line) for line in shown(entry(text=blocks))]
    rows = [(int(row[1]), row[2]) for row in rows if row]

    assert rows[:4] == [(0, "one"), (0, "two"), (16, ""), (16, "three")]
    assert rows[-2:] == [(32, "four"), (48, "five")]
    assert len(rows) < 25


def test_details_name_divergences_findings_and_a_cut():
    text = ("Be brief. ", "Be kind. ", "Ask ada@corp.io")

    page = "\n".join(shown(entry(tokens=48, text=text, divergences=(Divergence(16, 4),))))

    assert "after token 16: 4 tenants" in page
    assert "token 32: looks like an e-mail address: ada@corp.io" in page
    assert "--tokens 32 leaves out every finding" in page


@pytest.mark.parametrize(("trusted", "is_cautioned"), [(0, True), (2, True), (3, False)])
def test_few_trusted_senders_get_a_caution(trusted, is_cautioned):
    page = "\n".join(shown(entry(tenants=900, trusted_tenants=trusted, text=("Hello",))))

    assert ("plant guesses" in page) is is_cautioned


def test_an_entry_without_text_is_not_called_clean():
    page = "\n".join(shown(entry()))

    assert "neither read nor scanned" in page
    assert "no credential" not in page


def test_the_tree_leads_with_the_branch_that_saves_most_and_shows_what_each_entry_adds():
    entries = [
        entry("other", saved_tokens=50, text=("x",)),
        entry("small", 32, parent="root", saved_tokens=1, text=("a", "b")),
        entry("large", 48, parent="root", saved_tokens=99, text=("a", "c", "d")),
        entry("root", text=("a",)),
        entry("orphan", 32, parent="unlisted", saved_tokens=2, text=("y", "z")),
    ]

    assert [(row.entry.id, row.depth, row.text) for row in tree(entries)] == [
        ("root", 0, "a"),
        ("large", 1, "cd"),
        ("small", 1, "b"),
        ("other", 0, "x"),
        ("orphan", 0, "yz"),
    ]


def test_a_chain_of_2000_entries_is_all_on_the_page():
    chain = [entry(f"e{n}", 16 * (n + 1), parent=f"e{n - 1}") for n in range(2000)]

    assert re.findall(r'class="row" id="(\w+)"', render_report(chain)) == [e.id for e in chain]


def test_hostile_text_stays_text_on_the_page():
    page = render_report([HOSTILE_ENTRY])

    assert not set(page) & set(HIDING)
    assert not re.search("<script|<img", page)
    assert MARKUP in html.unescape(page)


def test_a_hostile_difference_stays_text_and_is_never_cut_short():
    common = "".join(f"Rule {number}.\n" for number in range(2000))
    old = Entry("old", State.APPROVED, MODEL, 16, text=(common,))

    page = render_report([old, entry(text=(common, HOSTILE * 10, "\nThe end"))], State.SUGGESTED)

    assert not set(page) & set(HIDING)
    assert not re.search("<script|<img", page)
    assert html.unescape(page).count(MARKUP) == 10
    assert "+ The end" in page
    assert "Rule 7." not in page


def test_the_list_of_savings_has_a_name_or_else_text():
    named = entry("a", saved_tokens=2, name="Help desk", text=("Be kind",))

    page = render_report([named, entry("b", saved_tokens=1, text=("Be brief",))])

    savings = page[page.index("Largest savings") : page.index("All entries")]
    assert [words in savings for words in ("Help desk", "Be brief")] == [True, True]


def test_the_report_is_private_also_where_it_replaces_an_older_one(tmp_path):
    file = tmp_path / "report.html"
    write_report([], file)
    file.chmod(0o644)

    write_report([entry()], file)

    assert "ab12" in file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("name", ["prefixwall.secret", ".", "missing/report.html"])
def test_the_report_overwrites_nothing_else(tmp_path, name):
    (tmp_path / "prefixwall.secret").write_text("secret")

    with pytest.raises(PrefixWallError, match=r"not a page|No such file"):
        write_report([], tmp_path / name)

    assert [file.read_text() for file in tmp_path.iterdir()] == ["secret"]
