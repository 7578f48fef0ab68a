"""The catalogue with many entries and under a flood, on SQLite and with no engine.

./run python -m benchmarks.catalogue_scale [lookup] [flood] [--accounts N]

lookup  The time to look up a long prompt among 10 approved entries, and among 10,000.
flood   Untrusted accounts send new preambles, while ordinary tenants send common ones.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import time
import timeit
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from sqlalchemy import func, insert, select

from prefixwall.approvals.digests import ID_DIGITS, pack
from prefixwall.approvals.entries import BLOCK_TOKENS, State
from prefixwall.approvals.rows import text_row
from prefixwall.approvals.shelf import Shelf
from prefixwall.approvals.text import BLOCK_BYTES, SYSTEM, Part, Text
from prefixwall.store.tables import entries, sightings
from prefixwall.suggestions import recorder, tidying
from testbed.catalogues import MODEL, FakeReplica
from testbed.configs import load_deployment

MIB = 2**20
PROMPT_BLOCKS, ENTRY_BLOCKS, HEADER_BLOCKS = 750, 32, 2
FEW, MANY = 10, 10_000
# What is allowed for noise, in a time that must not grow.
LOOKUP_TARGET, BRANCHED_TARGET = 1.10, 2
# At this length the bounds on rows and on blocks are reached together.
OWN_BLOCKS = tidying.MAX_SIGHTING_BLOCKS // tidying.MAX_SIGHTINGS
COMMON_BLOCKS = 64
# After this many accounts the queue is written out, and the database is looked at.
ACCOUNTS_PER_FLUSH, ACCOUNTS_PER_LOOK = 100, 1000
# The accounts between one ordinary tenant's request and the next one's.
GAPS = (1000, 10_000, 45_000)
DATABASE_TARGET, MEMORY_TARGET = 300 * MIB, 64 * MIB

_rng = np.random.default_rng(0)


def new_text(blocks):
    """Random letters, which compress less well than prose does."""
    return _rng.integers(ord("a"), ord("z"), blocks * BLOCK_BYTES, np.uint8).tobytes().decode()


def as_system(text):
    return Text((Part(SYSTEM, text),))


def tokens_of(text):
    return [*text.encode()[:: BLOCK_BYTES // BLOCK_TOKENS]]


def prefixwall(folder, *arguments):
    """The command's output, seconds of CPU time and seconds in all."""
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.monotonic()
    command = [sys.executable, "-m", "prefixwall", *arguments]
    output = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return output, cpu, time.monotonic() - started


def new_replica(folder):
    prefixwall(folder, "init")
    secret = load_deployment(Path(folder, "prefixwall.toml")).directory.secret
    return FakeReplica(f"sqlite:///{folder}/prefixwall.db", secret)


def shelf_with(approved):
    """What a replica holds once it has read these approvals, and derived their tokens."""
    with TemporaryDirectory() as folder:
        replica = new_replica(folder).replica
        catalogue = replica.view.catalogue
        decided = {"decision": State.APPROVED.value}
        rows = [text_row(catalogue.key, as_system(text), False) | decided for text in approved]
        with catalogue.deciding("benchmark") as (_, connection):
            connection.execute(insert(entries), rows)
        replica.follower.refresh()
        shelf = Shelf(replica.view, (), MODEL, tools_first=False)
    return shelf, {each.fingerprint: pack(tokens_of(each.text.words)) for each in shelf.entries}


def lookup_seconds(held, text, expected_blocks):
    (shelf, usual), sent, prompt = held, as_system(text), tokens_of(text)

    def look_up():
        found = shelf.by_text((MODEL.name,)).longest_match(sent.stream(False))
        shelf.by_tokens((MODEL.name,), usual).longest_match(pack(prompt))
        return found[0] // BLOCK_BYTES if found else 0

    assert look_up() - expected_blocks in (0, 1)
    return timeit.timeit(look_up, timer=time.process_time, number=100) / 100


def lookup():
    header = new_text(HEADER_BLOCKS)
    known, unknown = (header + new_text(PROMPT_BLOCKS - HEADER_BLOCKS) for _ in range(2))
    others = [header + new_text(ENTRY_BLOCKS) for _ in range(MANY - 1)]
    branches = [known[: n * BLOCK_BYTES] + new_text(1) for n in range(7, 701, 7)]
    few, many = shelf_with([known, *others[: FEW - 1]]), shelf_with([known, *others])
    branched = shelf_with([known, *branches, *others[len(branches) :]])
    cases = {
        "approved": (many, known, PROMPT_BLOCKS),
        "only its header approved": (many, unknown, HEADER_BLOCKS),
        "nothing approved": (many, new_text(PROMPT_BLOCKS), 0),
        f"approved, {len(branches)} entries branch off it": (branched, known, PROMPT_BLOCKS),
    }
    print(f"A prompt of {PROMPT_BLOCKS * BLOCK_TOKENS:,} tokens, among {FEW} and {MANY:,} entries")
    met = True
    for name, (view, *prompt) in cases.items():
        rounds = [[lookup_seconds(each, *prompt) for each in (few, view)] for _ in range(31)]
        small, large = (1e6 * statistics.median(times) for times in zip(*rounds, strict=True))
        ratio = statistics.median(large / small for small, large in rounds)
        print(f"  {name:36} {small:6.1f} µs {large:6.1f} µs  x{ratio:.2f}")
        met &= ratio <= (BRANCHED_TARGET if view is branched else LOOKUP_TARGET)
    targets = f"x{LOOKUP_TARGET:.2f}, and x{BRANCHED_TARGET} with branches"
    print(f"Targets, {targets}: {'met' if met else 'MISSED'}")
    return met


class CommonPrompt:
    """Three ordinary tenants take turns to send it. The flood has emptied their caches."""

    def __init__(self, catalogue, is_trusted, gap):
        self.is_trusted, self.gap, self.text = is_trusted, gap, new_text(COMMON_BLOCKS)
        self.id = catalogue.key.fingerprint(as_system(self.text))[:ID_DIGITS]
        self.name = f"{'trusted' if is_trusted else 'readers'}, every {gap:,} accounts"
        # Whether it was listed, at each look since all three had sent it.
        self.looks = []

    def send_if_due(self, replica, account):
        if account % self.gap == 0:
            tenant = f"{self.name} {account // self.gap % 3}"
            replica.send([tenant], self.text, self.is_trusted, flush=False)

    def look(self, connection, account):
        if account >= 2 * self.gap:
            found = connection.scalar(select(entries.c.id).where(entries.c.id == self.id))
            self.looks.append(found is not None)


def send_flood(replica, accounts, common, folder):
    """Each account sends two preambles of its own, and one that two others send too."""
    database, peaks = replica.replica.view.catalogue.database, defaultdict(int)
    for account in range(accounts):
        if account % 3 == 0:
            of_three = new_text(OWN_BLOCKS)
        for text in (new_text(OWN_BLOCKS), new_text(OWN_BLOCKS), of_three):
            replica.send([f"account {account}"], text, is_trusted=False, flush=False)
        for prompt in common:
            prompt.send_if_due(replica, account)
        if (account + 1) % ACCOUNTS_PER_FLUSH == 0:
            # A replica that has not read the database for five minutes stops writing to it.
            replica.follower.refresh()
            replica.recorder.flush()
            assert not replica.recorder.dropped, replica.replica.fault or replica.recorder.fault
        if (account + 1) % ACCOUNTS_PER_LOOK == 0:
            with database.reading() as connection:
                now = {"bytes": sum(f.stat().st_size for f in Path(folder).glob("prefixwall.db*"))}
                for table in (sightings, entries):
                    totals = select(func.count(), func.sum(table.c.blocks))
                    now[table.name], now[table.name, "blocks"] = connection.execute(totals).one()
                for prompt in common:
                    prompt.look(connection, account)
            peaks |= {name: max(value, peaks[name]) for name, value in now.items()}
    return peaks


def overfill_queue(replica):
    """As when the database is too slow: nothing is written while preambles keep coming."""
    for account in range(2 * recorder.MAX_WAITING):
        replica.send(
            [f"late account {account}"], new_text(OWN_BLOCKS), is_trusted=False, flush=False
        )
    assert replica.recorder.dropped


def flood(accounts):
    with TemporaryDirectory() as folder:
        replica = new_replica(folder)
        catalogue = replica.replica.view.catalogue
        gaps = [gap for gap in GAPS if 2 * gap < accounts]
        common = [
            CommonPrompt(catalogue, is_trusted, gap) for is_trusted in (True, False) for gap in gaps
        ]
        resident, started = psutil.Process().memory_info().rss, time.process_time()
        peaks = send_flood(replica, accounts, common, folder)
        each = 1000 * (time.process_time() - started) / (3 * accounts)
        overfill_queue(replica)
        memory = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - resident
        listing, *list_times = prefixwall(folder, "prefixes", "list", "--json")
        _, *show_times = prefixwall(folder, "prefixes", "show", common[0].id)

    print(f"{accounts:,} accounts, 3 preambles of {OWN_BLOCKS * BLOCK_TOKENS:,} tokens each")
    print(f"  CPU time for a preamble: {each:.2f} ms")
    for name, rows, blocks in (
        ("sightings", tidying.MAX_SIGHTINGS, tidying.MAX_SIGHTING_BLOCKS),
        ("entries", tidying.MAX_SUGGESTIONS, tidying.MAX_SUGGESTION_BLOCKS),
    ):
        print(
            f"  Most {name}: {peaks[name]:,} with {peaks[name, 'blocks']:,} blocks, "
            f"trimmed to {rows:,} and {blocks:,}"
        )
    print(f"  Largest database: {peaks['bytes'] / MIB:.0f} MiB, of {DATABASE_TARGET // MIB}")
    print(f"  Most added memory, queue full: {memory / MIB:.0f} MiB, of {MEMORY_TARGET // MIB}")
    for name, (cpu, seconds) in {"list": list_times, "show": show_times}.items():
        print(f"  prefixes {name}: {cpu:.1f} s of CPU time, {seconds:.1f} s in all")
    places = {entry["id"]: place for place, entry in enumerate(json.loads(listing), 1)}
    for prompt in common:
        print(
            f"  Sent by {prompt.name:31} listed at {sum(prompt.looks)} of {len(prompt.looks)} "
            f"looks; last place in the list: {places.get(prompt.id, 'none')}"
        )
    is_bounded = peaks["bytes"] <= DATABASE_TARGET and memory <= MEMORY_TARGET
    # Readers who send rarely look just like three accounts of the flood.
    stays = all(all(each.looks) for each in common if each.is_trusted or each.gap == GAPS[0])
    print(f"Bounds: {'met' if is_bounded else 'MISSED'}")
    print(f"Trusted tenants' and frequent prompts stay listed: {'met' if stays else 'MISSED'}")
    return is_bounded and stays


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--accounts", type=int, default=100_000)
    args = parser.parse_args()
    # The flood comes first, since a process's peak memory never falls again.
    parts = {"flood": lambda: flood(args.accounts), "lookup": lookup}
    if not set(args.parts) <= parts.keys() or args.accounts < 3 * GAPS[0]:
        parser.error(f"the parts are lookup and flood, and --accounts is at least {3 * GAPS[0]}")
    met = [run() for name, run in parts.items() if name in (args.parts or parts)]
    raise SystemExit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
