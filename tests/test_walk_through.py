"""The manual's pages of steps print what they show. testbed/manual.py says how to add a step."""

import pytest

from testbed.environments import ROOT
from testbed.manual import Reader, first_missing_line, steps_of


def steps(page):
    return steps_of((ROOT / "docs" / page).read_text())


@pytest.mark.engine("own")
@pytest.mark.parametrize("page", ["walk-through.md", "rollout.md"])
def test_a_page_prints_what_it_shows(tmp_path, page):
    with Reader(tmp_path) as reader:
        for step in steps(page):
            reader.follow(step)

    assert (tmp_path / "audit.html").stat().st_size > 0


@pytest.mark.parametrize(("page", "starts"), [("walk-through.md", 1), ("rollout.md", 2)])
def test_no_block_of_a_page_is_passed_over(page, starts):
    assert sum(step.is_server for step in steps(page)) == starts


@pytest.mark.parametrize(
    ("shown", "missing"),
    [
        ("hit: 0\n...\nhit: 96", None),
        ("hit: ...\n\nLEAK...", None),
        ("hit: 9", "hit: 9"),
        ("hit: 96\nhit: 0", "hit: 0"),
        ("hit: 0\nhit: 0", "hit: 0"),
        ("FOUND...", "FOUND..."),
    ],
)
def test_shown_output_must_appear_whole_and_in_order(shown, missing):
    assert first_missing_line(shown, "hit:   0\nhit: 96\nLEAK FOUND: chat\n") == missing
