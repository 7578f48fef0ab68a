"""Runs the commands of a page of the manual, and checks the output that the page shows.

To add a step, edit the page alone. Each `sh` block must succeed, and keeps the variables and
functions of those before it. A `text` block after it is its output: each line must appear, in
order. `...` stands for anything, and an entry's id for any id. A comment on the line above a block
changes that:

    <!-- test: skip -->                        Do not run this block.
    <!-- test: server -->                      Keep it running, in place of the last one. Its output
                                               is its log.
    <!-- test: figures vary; expect WORDS -->  Check for WORDS only, as timings differ in each run.
"""

import os
import re
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from prefixwall.lab.local_server import local_server
from testbed.servers import NO_KERNELS

PAGE_ADDRESS, PAGE_URL = "--host 127.0.0.1 --port 8000", "http://127.0.0.1:8000"
BLOCK = re.compile(r"^(?:<!-- test: ([^\n]*) -->\n)?```(sh|text)\n(.*?)\n```$", re.M | re.S)
ENTRY_ID = r"\b[0-9a-f]{12}\b"
ASSIGNED = re.compile(r"^(?:export )?(\w+)=", re.M)

# Spares the engine a second import of vLLM.
FORKED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
# With the second flag, the fake sliding-window layer caches as the real model's layers do.
NO_KERNELS_FLAGS = ["--no-async-scheduling", "--disable-hybrid-kv-cache-manager"]


@dataclass
class Step:
    commands: str
    is_server: bool
    shown: str = ""


def steps_of(page):
    blocks, steps = BLOCK.findall(page), []
    assert page.count("```") == 2 * len(blocks), "A block would be passed over."
    assert page.count("<!-- test:") == sum(bool(note) for note, _, _ in blocks), "So would a note."
    for note, language, text in blocks:
        if language == "text":
            steps[-1].shown = note.removeprefix("figures vary; expect ") + "..." if note else text
        elif note != "skip":
            assert note in ("", "server"), f"Unknown note on the page: {note}"
            steps.append(Step(text, is_server=note == "server"))
    return steps


def first_missing_line(shown, output):
    """Runs of spaces count as one, since a table's padding depends on the rows that were cut."""
    shown, output = (re.sub(ENTRY_ID, "ID", text) for text in (shown, output))
    remaining = (" ".join(line.split()) for line in output.splitlines())
    for line in (" ".join(line.split()) for line in shown.splitlines()):
        pattern = ".*".join(map(re.escape, line.split("...")))
        if line not in ("", "...") and not any(re.fullmatch(pattern, each) for each in remaining):
            return line
    return None


class Reader:
    """Types the page's commands into a shell in `folder`, with the server on a free port."""

    def __init__(self, folder):
        self._folder, self._server = folder, ExitStack()
        self.url = None
        self._env = {
            "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            "COLUMNS": "110",
            "no_proxy": "127.0.0.1",
            **NO_KERNELS,
            **FORKED,
        }
        (folder / ".shell").touch()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.close()

    def follow(self, step):
        output = self._serve(step.commands) if step.is_server else self._run(step.commands)
        missing = first_missing_line(step.shown, output)
        assert missing is None, f"{step.commands}\ndid not print {missing!r}:\n{output}"

    def _serve(self, commands):
        assert commands.endswith(PAGE_ADDRESS), "The test must be able to choose the port."
        script = f'{commands.removesuffix(PAGE_ADDRESS)} "$@"'
        command = ["bash", "-c", script, "bash", *NO_KERNELS_FLAGS]
        log = self._folder / "server.log"
        self._server.close()
        self.url = self._server.enter_context(local_server(command, log, self._env)).url
        return log.read_text()

    def _run(self, commands, may_repeat=True):
        if PAGE_URL in commands:
            assert self.url, "The page uses the server before it starts one."
            commands = commands.replace(PAGE_URL, self.url)
        names = " ".join(ASSIGNED.findall(commands))
        keep = f'for name in {names}; do declare -p "$name"; done; declare -f'
        script = f"source .shell\n{commands}\n{{ {keep}; }} >> .shell"
        result = subprocess.run(
            ["bash", "-e", "-o", "pipefail", "-c", script],
            cwd=self._folder,
            env={**os.environ, **self._env},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        # By chance, an audit of a sound server withholds its verdict about once in a hundred runs.
        if may_repeat and "\nINCONCLUSIVE: " in result.stdout:
            return self._run(commands, may_repeat=False)
        assert result.returncode == 0, f"{commands}\nfailed with:\n{result.stdout}"
        return result.stdout.replace(self.url or PAGE_URL, PAGE_URL)
