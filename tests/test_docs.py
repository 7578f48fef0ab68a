"""The manual's links, and the files and sizes that the security page names."""

import re

import pytest

from prefixwall.config.schema import Config, Issuer, Tenant, TrustedGateway
from prefixwall.config.upstream import Upstream
from prefixwall.reporting.metrics import COUNTERS, GAUGES
from testbed.environments import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
SECURITY = (ROOT / "docs" / "security.md").read_text()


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


def test_the_security_pages_evidence_exists():
    files = {
        file.name for folder in ("tests", "scenarios") for file in (ROOT / folder).rglob("*.py")
    }

    assert set(re.findall(r"`(test_\w+\.py)`", SECURITY)) <= files


def test_the_reading_list_has_the_sizes_that_it_states():
    reading_list = SECURITY.partition("## How to check it")[2]
    rows = re.findall(r"\| (`.*`) \| ([\d,]+) \|", reading_list)

    assert len(rows) >= 4
    for names, stated in rows:
        files = [ROOT / "src" / "prefixwall" / name.strip("`") for name in names.split(", ")]
        lines = sum(file.read_text().count("\n") for file in files)
        assert lines == pytest.approx(int(stated.replace(",", "")), rel=0.1), names


def test_the_manual_has_every_config_key_and_metric():
    manual = "".join(page.read_text() for page in PAGES if page.name != "CHANGELOG.md")
    tables = Config, Tenant, Issuer, TrustedGateway, Upstream
    names = {name for table in tables for name in table.model_fields}
    names |= {f"{name}_total" for name in COUNTERS} | set(GAUGES)
    listed_together = ("ledger_", "activator_")

    missing = {name for name in names if not re.search(rf"\b{name}\b", manual)}
    assert not {name for name in missing if not name.startswith(listed_together)}
