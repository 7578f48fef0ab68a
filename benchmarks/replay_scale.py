"""How long `prefixwall replay` takes on a large trace, and how much memory.

./run python -m benchmarks.replay_scale [--requests N] [--against COMMIT]

The trace has block hashes: 300 customers of very unequal size and free accounts, with agents and
bots. `--against` also times the replay of an earlier commit, which it takes from git. Times are
CPU seconds of the whole command, so other work on the machine changes them less.
"""

import argparse
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from prefixwall.core.rule import PolicyName
from testbed.environments import ROOT

REPORT_TARGET, MEMORY_TARGET_MB = 2, 500
CACHE = ("--cache-blocks", "50000")
# By name, so that another commit replays the same ones.
POLICIES = [f"--policy={policy}" for policy in PolicyName]
CUSTOMERS, AGENTS, FREE_SHARE, TRAFFIC_SECONDS = 300, 6, 0.1, 4 * 3600


def write_trace(path, requests):
    rng, ids = random.Random(1), itertools.count()

    def blocks(fewest, most):
        return list(itertools.islice(ids, rng.randint(fewest, most)))

    def popular(choices):
        return rng.choices(choices, [1 / rank for rank in range(1, len(choices) + 1)])[0]

    # A product is its preamble, and the range of a conversation's turns.
    agents = [(blocks(200, 400), (3, 15)) for _ in range(AGENTS)]
    customers = [
        (f"customer-{n}", (blocks(80, 250), (1, 4)) if n % 2 else popular(agents))
        for n in range(CUSTOMERS)
    ]
    # A conversation's ids are consecutive, so a turn is known by a range of them.
    turns = []
    while len(turns) < requests:
        is_free = rng.random() < FREE_SHARE
        tenant, (preamble, length) = (
            (f"free-{len(turns)}", popular(agents)) if is_free else popular(customers)
        )
        seconds, first = rng.uniform(0, TRAFFIC_SECONDS), next(ids)
        for _ in range(rng.randint(*length)):
            turns.append((seconds, tenant, preamble, first, blocks(5, 60)[-1]))
            seconds += rng.expovariate(1 / 30)
    with path.open("w") as file:
        for seconds, tenant, preamble, first, last in sorted(turns)[:requests]:
            record = {"timestamp": int(1000 * seconds), "tenant": tenant}
            record |= {
                "preamble_blocks": len(preamble),
                "hash_ids": [*preamble, *range(first, last)],
            }
            print(json.dumps(record, separators=(",", ":")), file=file)


def measure(label, trace, *flags, source=ROOT / "src"):
    """CPU seconds, peak megabytes, and each policy's hits."""
    command = [sys.executable, "-m", "prefixwall", "replay", trace, "--json", *POLICIES, *flags]
    with tempfile.TemporaryFile() as output:
        env = os.environ | {"PYTHONPATH": str(source)}
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.DEVNULL, env=env)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0, f"failed: {command}"
        output.seek(0)
        hits = {name: row["hit_blocks"] for name, row in json.load(output)["policies"].items()}
    seconds, megabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6
    print(f"{label:52}{seconds:7.1f} s{megabytes:7.0f} MB", flush=True)
    return seconds, megabytes, hits


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--requests", type=int, default=50_000)
    parser.add_argument("--against")
    args = parser.parse_args()
    met = {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        trace, size = folder / "trace.jsonl", f"{args.requests:,} requests"
        write_trace(trace, args.requests)
        run, memory, hits = measure(size, trace)
        report, _, _ = measure(f"{size}, --report", trace, "--report", folder / "report.html")
        met[f"A report costs {report / run:.2f} runs"] = report / run <= REPORT_TARGET
        if args.against:
            archive = subprocess.check_output(["git", "archive", args.against, "src"], cwd=ROOT)
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
            before, then, same = measure(f"{size}, at {args.against}", trace, source=folder / "src")
            met[f"{run / before:.2f} of its time"] = run <= before
            met[f"{memory / then:.2f} of its memory"] = memory <= then
            met["The same hits"] = same == hits
        write_trace(trace, 10 * args.requests)
        _, megabytes, _ = measure(
            f"{10 * args.requests:,} requests, {' '.join(CACHE)}", trace, *CACHE
        )
        met[f"{megabytes:.0f} MB at ten times the size"] = megabytes < MEMORY_TARGET_MB
    for claim, is_met in met.items():
        print(f"{claim}: {'met' if is_met else 'MISSED'}")
    raise SystemExit(0 if all(met.values()) else 1)


if __name__ == "__main__":
    main()
