"""Checks on a run of `prefixwall demo`."""

import os
import re
import signal
import subprocess
import sys
import time

import psutil


def start_demo(folder, program=("-m", "prefixwall")):
    env = os.environ | {"TMPDIR": str(folder), "COLUMNS": "100"}
    command = [sys.executable, *program, "demo"]
    return subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, text=True)


def interrupt_while_it_starts(demo):
    """Presses Ctrl-C once the server has children of its own. Returns the demo's processes."""
    while len(started := psutil.Process(demo.pid).children(recursive=True)) < 3:
        assert demo.poll() is None
        time.sleep(0.2)
    demo.send_signal(signal.SIGINT)
    demo.communicate()
    return started


def alive(processes):
    return [p for p in psutil.wait_procs(processes, 10)[1] if p.status() != psutil.STATUS_ZOMBIE]


def assert_it_shows_the_leak_and_the_cure(output):
    start, exposed, protected, colleague, suggested, approved, reused = re.split(r"\n\d\. ", output)
    assert "loading the model" in start or "warming up" in start
    assert "Secret found: diabetes" in exposed
    assert "Account 4" in protected
    assert "Nothing found" in protected
    common = re.search(r"Nothing found, yet Bob reuses ([1-9]\d+)", colleague)[1]
    bob, ann = re.search(r"diabetes +(\d+) \(.*?\) +(\d+)", colleague).groups()
    assert int(common) == int(bob) < int(ann)
    assert re.findall(r"tenant \d +(\d+)", suggested) == ["0"] * 3
    entry, tokens = re.search(r"(\w+) +suggested +(\d+) +3 ", suggested).groups()
    assert f"Approved {entry}: its {tokens} tokens" in approved
    assert 0 < int(re.search(r"Tenant 5 reused (\d+)", reused)[1]) <= int(tokens)
