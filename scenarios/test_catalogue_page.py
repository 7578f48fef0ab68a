"""A large and hostile `prefixes list --report` in Chromium. Screenshots go to the test's folder."""

import base64
import os
import random
import shutil
import subprocess

import httpx
import pytest

from prefixwall.approvals.entries import Entry, Model, State
from prefixwall.lab.local_server import free_port
from prefixwall.suggestions.display.report import write_report
from scenarios.audit_page import FLAGS
from testbed.hostile_text import HOSTILE, MARKUP

pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") and shutil.which("chromedriver")),
    reason="needs chromium and chromedriver on PATH",
)

INSPECT = """
document.querySelectorAll('details').forEach(details => details.open = true);
const found = {
  entries: document.querySelectorAll('.row[id]').length,
  markupIsText: [...document.querySelectorAll('pre')].some(p => p.innerText.includes(arguments[0])),
  hasDifferences: document.querySelector('[data-sign="+"]') !== null,
  planted: document.querySelectorAll('script, img, [onerror]').length,
  downloads: performance.getEntriesByType('resource').length,
  overflows: document.documentElement.scrollWidth > document.documentElement.clientWidth,
  squeezed: [...document.querySelectorAll('pre')].filter(pre => pre.offsetWidth < 150).length,
  deadLinks: [...document.links].filter(a => !document.getElementById(a.hash.slice(1))).length,
};
document.querySelectorAll('details').forEach((details, index) => details.open = index == 0);
return found;
"""


def hostile_entries():
    """2,000 entries: a bushy tree with hostile text and names, and a chain 1,000 deep."""
    chance = random.Random(0)
    entries = []
    for number in range(2000):
        in_chain = number >= 1000
        parent = None
        if number % 1000:
            parent = entries[-1] if in_chain else entries[(number - 1) // 3]
        added = HOSTILE + "W" * 300 + "e" + "\u0301" * 80 if number % 4 == 0 else f"Rule {number}."
        text = (*(parent.text if parent else ()), added)
        entries.append(
            Entry(
                id=chance.randbytes(6).hex(),
                state=chance.choice(list(State)),
                model=Model("chain" if in_chain else HOSTILE, "", "tokenizer"),
                tokens=16 * len(text),
                parent=parent and parent.id,
                tenants=chance.randrange(3, 500),
                trusted_tenants=chance.randrange(4),
                saved_tokens=10**9 // (number + 1),
                text=text,
                name=HOSTILE if number % 7 == 1 else "",
                only=(HOSTILE,) if number % 11 == 1 else (),
                is_token_entry=number % 13 == 1,
                stopped="its template refuses it" if number % 17 == 1 else "",
            )
        )
    return entries


@pytest.fixture
def browser():
    """Calls a command of one WebDriver session."""
    port = free_port()
    flags = [*FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    options = {"goog:chromeOptions": {"args": flags, "binary": shutil.which("chromium")}}
    retrying = httpx.HTTPTransport(retries=6)
    with (
        subprocess.Popen(["chromedriver", f"--port={port}", "--silent"]) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, transport=retrying) as web,
    ):

        def call(method, path, **body):
            return web.request(method, path, json=body or None).raise_for_status().json()["value"]

        try:
            session = call("POST", "/session", capabilities={"alwaysMatch": options})["sessionId"]
            yield lambda method, path, **body: call(method, f"/session/{session}/{path}", **body)
            call("DELETE", f"/session/{session}")
        finally:
            process.terminate()


def test_2000_hostile_entries_stay_readable_text(browser, tmp_path):
    report = tmp_path / "catalogue.html"
    write_report(hostile_entries(), report)
    browser("POST", "url", url=report.as_uri())

    for width in (1200, 500):
        browser("POST", "window/rect", width=width, height=1800)
        found = browser("POST", "execute/sync", script=INSPECT, args=[MARKUP])
        picture = base64.b64decode(browser("GET", "screenshot"))
        report.with_suffix(f".{width}.png").write_bytes(picture)

        assert found == {
            "entries": 2000,
            "markupIsText": True,
            "hasDifferences": True,
            "planted": 0,
            "downloads": 0,
            "overflows": False,
            "squeezed": 0,
            "deadLinks": 0,
        }
