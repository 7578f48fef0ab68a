import json
import re
from collections import Counter

import pytest

from prefixwall import SMALL_MODEL
from prefixwall.replay.traces.reader import Reading, read_trace


class Read(list):
    """A trace's requests, with what was said of them."""

    def __init__(self, path, **options):
        self.reading = Reading(options.pop("model", SMALL_MODEL), 4, **options)
        super().__init__(read_trace(path, self.reading))
        self.notes = "\n".join(self.reading.notes())
        self.fields = {role.lower(): self._taken(role) for role in ("Tenant", "Time", "Prompt")}
        self.tenants = [request.sender.tenant for request in self]
        self.users = [request.sender.user for request in self]
        self.seconds = [request.seconds for request in self]
        self.prompts = [request.prompt for request in self]

    def _taken(self, role):
        """Each field that the notes name for this role, and in how many records."""
        taken = Counter()
        for line in re.findall(rf"^{role}: (?!no)(.*)", self.notes, re.MULTILINE):
            for label, count in re.findall(r"(?:^|, )(.+?)(?: as .+?)? in ([\d,]+) record", line):
                taken[label] += int(count.replace(",", ""))
        return dict(taken)


@pytest.fixture
def read(tmp_path):
    """Takes a path, a file's bytes or text, or a list of records for JSON Lines."""

    def run(content, **options):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        if isinstance(content, str | bytes):
            path = tmp_path / "trace"
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            content = path
        return Read(content, **options)

    return run
