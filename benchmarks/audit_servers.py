"""Runs full-size audits against real servers on loopback, and checks each exit code.

    ./run python -m benchmarks.audit_servers FOLDER [SERVER]...

The results, pages and logs go to FOLDER. The llama.cpp run needs llama-server on PATH.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import tomlkit

from prefixwall import SMALL_MODEL
from prefixwall.lab.local_server import SMALL_MODEL_FLAGS, local_server, serve_command
from testbed.environments import ROOT
from testbed.loopback import delaying_relay

CLEAN, LEAK, INCONCLUSIVE = 0, 1, 3
PREFIXWALL = (sys.executable, "-m", "prefixwall")
ANY_KEYS = ("victim-secret", "prober-secret")


def audit(
    folder: Path, name: str, url: str, keys: Sequence[str], expected: int, *flags: str
) -> None:
    victim, prober, *extras = keys
    environment = os.environ | {
        "PREFIXWALL_VICTIM_KEY": victim,
        "PREFIXWALL_PROBER_KEY": prober,
        "PREFIXWALL_EXTRA_KEYS": " ".join(extras),
    }
    command = [*PREFIXWALL, "audit", url, "--json", "--report", folder / f"{name}.html", *flags]
    started = time.monotonic()
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if not run.stdout:
        sys.exit(f"{name}: the audit did not run")
    (folder / f"{name}.json").write_text(run.stdout)
    result = json.loads(run.stdout)
    samples = max(
        len(level["comparisons"][0]["hit_trials"])
        for check in result["routes"] + (result["collusion"] or {}).get("probes", [])
        for level in check["levels"]
    )
    print(
        f"{name}: exit {run.returncode} in {time.monotonic() - started:.0f} s, "
        f"{result['requests']} requests of {result['method']['prompt_tokens']} tokens, "
        f"up to {samples} samples. {result['summary']}",
        flush=True,
    )
    if run.returncode != expected:
        sys.exit(f"{name}: expected exit {expected}")


def stock(folder: Path) -> None:
    command = serve_command(SMALL_MODEL, SMALL_MODEL_FLAGS, None)
    store = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    with local_server(command, folder / "stock.log", store) as server:
        audit(folder, "stock", server.url, ANY_KEYS, LEAK)


def delayed(folder: Path) -> None:
    command = serve_command(SMALL_MODEL, SMALL_MODEL_FLAGS, None)
    with local_server(command, folder / "delayed.log") as server:
        for delay in (0, 120):
            with delaying_relay(server.url, delay / 1000) as url:
                flags = ("--only", "completions", "--prompt-tokens", "40", "--samples", "384")
                audit(folder, f"delayed-{delay}ms", url, ANY_KEYS, LEAK, *flags)


def uncached(folder: Path) -> None:
    command = serve_command(SMALL_MODEL, (*SMALL_MODEL_FLAGS, "--no-enable-prefix-caching"), None)
    with local_server(command, folder / "uncached.log") as server:
        audit(
            folder,
            "uncached",
            server.url,
            ANY_KEYS,
            INCONCLUSIVE,
            "--only",
            "completions",
            "--samples",
            "12",
        )


def walled(policy: str, expected: int, *flags: str, accounts: int = 2) -> Callable[[Path], None]:
    def run(folder: Path) -> None:
        name = policy if accounts == 2 else f"{policy}-collusion"
        with TemporaryDirectory() as private:
            config = Path(private, "prefixwall.toml")
            adding = [
                [*PREFIXWALL, "keys", "add", f"t{n}", "--config", config] for n in range(accounts)
            ]
            keys = [subprocess.check_output(command, text=True).strip() for command in adding]
            settings = tomlkit.parse(config.read_text())
            settings["policy"] = policy
            config.write_text(tomlkit.dumps(settings))
            command = serve_command(SMALL_MODEL, SMALL_MODEL_FLAGS, config)
            with local_server(command, folder / f"{name}.log") as server:
                audit(folder, name, server.url, keys, expected, *flags)

    return run


def llama(folder: Path) -> None:
    model, packages = folder / "small.gguf", folder / "packages"
    if not model.exists():
        install = ["uv", "pip", "install", "--no-deps", "--target", packages, "gguf==0.19.0"]
        subprocess.run(install, check=True)
        convert = [sys.executable, ROOT / "testbed" / "gguf_model.py", SMALL_MODEL, model]
        subprocess.run(convert, check=True, env=os.environ | {"PYTHONPATH": str(packages)})
    command = ["llama-server", "--model", str(model), "--api-key", ",".join(ANY_KEYS)]
    with local_server([*command, "--threads", "1"], folder / "llama.log") as server:
        audit(folder, "llama", server.url, ANY_KEYS, LEAK, "--only=chat", "--only=llama-completion")


SERVERS = {
    "stock": stock,
    "delayed": delayed,
    "llama": llama,
    "uncached": uncached,
    "isolate": walled("isolate", CLEAN),
    "selective": walled("selective", LEAK, "--only", "completions"),
    "isolate-collusion": walled("isolate", CLEAN, "--only", "pooled-guess", accounts=4),
}

if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(SERVERS):
        sys.exit(f"{__doc__}\nServers: {', '.join(SERVERS)}")
    # So that a terminated run still ends its server.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    output = Path(sys.argv[1]).resolve()
    output.mkdir(parents=True, exist_ok=True)
    for chosen in sys.argv[2:] or SERVERS:
        SERVERS[chosen](output)
