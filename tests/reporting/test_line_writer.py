"""Each usage record is one whole line, or is counted as dropped."""

import fcntl
import json
import subprocess
import sys
import threading

from prefixwall.reporting import line_writer
from prefixwall.reporting.line_writer import LineWriter

# In a process of its own, as the limit holds for every file that a process writes.
FILL_THE_DISK = """
import resource, signal, sys
from pathlib import Path
from prefixwall.reporting.line_writer import LineWriter

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
journal, path = LineWriter(), Path(sys.argv[1])
for limit in (100, 10_000):
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    for number in range(10):
        journal.write(path, {"limit": limit, "number": number})
    journal.close()
print(journal.dropped)
"""


def test_a_short_write_spoils_no_other_record_and_is_counted(tmp_path):
    log = tmp_path / "usage.jsonl"

    result = subprocess.run([sys.executable, "-c", FILL_THE_DISK, log], capture_output=True)

    limits = [json.loads(line)["limit"] for line in log.read_text().splitlines()]
    assert limits == [100] * 4 + [10_000] * 10
    assert int(result.stdout) == 6


def test_a_record_is_not_joined_to_the_remnant_of_a_crash(tmp_path):
    log, journal = tmp_path / "usage.jsonl", LineWriter()
    log.write_text('{"cut":')

    journal.write(log, {"whole": 1})
    journal.close()

    assert log.read_text().splitlines() == ['{"cut":', '{"whole":1}']


def test_closing_waits_for_a_slow_disk_and_later_records_are_written_at_once(tmp_path):
    log, journal = tmp_path / "usage.jsonl", LineWriter()
    slow_disk = log.open("a")
    fcntl.flock(slow_disk, fcntl.LOCK_EX)
    for number in range(50):
        journal.write(log, {"number": number})
    threading.Timer(0.05, slow_disk.close).start()

    journal.close()
    journal.write(log, {"number": 50})

    assert [json.loads(line)["number"] for line in log.read_text().splitlines()] == [*range(51)]


def test_what_a_stuck_disk_did_not_take_is_logged(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(line_writer, "_CLOSE_SECONDS", 0.01)
    log, journal = tmp_path / "usage.jsonl", LineWriter()
    with log.open("a") as stuck_disk:
        fcntl.flock(stuck_disk, fcntl.LOCK_EX)
        for _ in range(3):
            journal.write(log, {})

        journal.close()

    assert "3 usage or trace lines unwritten" in caplog.text
