"""The manual's links, and the files and sizes that the threat model names."""

import re

import pytest

from testbed.environments import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
THREAT_MODEL = (ROOT / "docs" / "threat-model.md").read_text()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text()):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)

    assert not broken


def test_the_threat_models_evidence_exists():
    files = {
        file.name for folder in ("tests", "scenarios") for file in (ROOT / folder).rglob("*.py")
    }

    assert set(re.findall(r"`(test_\w+\.py)`", THREAT_MODEL)) <= files


def test_the_reading_list_has_the_sizes_that_it_states():
    reading_list = THREAT_MODEL.partition("## What to read")[2]
    rows = re.findall(r"\| (`.*`) \| ([\d,]+) \|", reading_list)

    assert len(rows) >= 4
    for names, stated in rows:
        files = [ROOT / "src" / "prefixwall" / name.strip("`") for name in names.split(", ")]
        lines = sum(file.read_text().count("\n") for file in files)
        assert lines == pytest.approx(int(stated.replace(",", "")), rel=0.1), names
