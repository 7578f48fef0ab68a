"""Opens an audit report in Chromium, checks it, and saves screenshots beside it.

    ./run python -m scenarios.audit_page REPORT.html

If the file does not exist, it is first made from a simulated server that answers with markup.
Needs chromium and chromedriver on PATH.
"""

import base64
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx

from prefixwall.audit.reports.page import render_page
from prefixwall.lab.local_server import free_port
from testbed.counting_endpoint import Counting
from testbed.simulated_endpoint import EXTRAS, audit, error

MARKUP = "</dd><script>alert(1)</script><img src=x onerror=alert(2)>"
FLAGS = ["--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
INSPECT = """return {
  verdict: document.querySelector('#verdict').innerText,
  charts: document.images.length,
  problems: {
    scripts: document.querySelectorAll('script, [onerror]').length,
    downloads: performance.getEntriesByType('resource').length,
    brokenCharts: [...document.images].filter(image => !image.naturalWidth).length,
    overflow: document.documentElement.scrollWidth > innerWidth,
  },
}"""


def hostile_report() -> str:
    endpoint = Counting(
        3,
        namespace=lambda key, path, body: "unsalted" if path == "/invocations" else key,
        fault=lambda request: error(500, MARKUP) if request.url.path == "/metrics" else None,
        models=[MARKUP],
        noise_ms=40,
    )
    return render_page(audit(endpoint, extra_keys=EXTRAS[:2]))


def inspect(driver: httpx.Client, report: Path) -> None:
    def call(path: str, **body: object) -> dict:
        return driver.post(path, json=body).raise_for_status().json()["value"]

    flags = [*FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])]
    options = {"goog:chromeOptions": {"args": flags, "binary": shutil.which("chromium")}}
    session = "/session/" + call("/session", capabilities={"alwaysMatch": options})["sessionId"]
    try:
        call(f"{session}/url", url=report.as_uri())
        for width in (1100, 500):
            call(f"{session}/window/rect", width=width, height=3600)
            found = call(f"{session}/execute/sync", script=INSPECT, args=[])
            picture = driver.get(f"{session}/screenshot").json()["value"]
            report.with_suffix(f".{width}.png").write_bytes(base64.b64decode(picture))
            print(f"{width} px: {found}")
            if any(found["problems"].values()):
                sys.exit("The page has problems.")
    finally:
        driver.delete(session)


def main(report: Path) -> None:
    if not report.exists():
        report.write_text(hostile_report(), encoding="utf-8")
    port = free_port()
    retrying = httpx.HTTPTransport(retries=6)
    with subprocess.Popen(["chromedriver", f"--port={port}", "--silent"]) as process:
        try:
            url = f"http://127.0.0.1:{port}"
            with httpx.Client(base_url=url, timeout=60, transport=retrying) as driver:
                inspect(driver, report)
        finally:
            process.terminate()


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
