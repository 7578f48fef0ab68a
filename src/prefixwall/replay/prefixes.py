"""Which approved prefixes the saving comes from, and files that `publish` takes for them."""

import contextlib
import json
import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prefixwall.core.rule import Requester
from prefixwall.errors import PrefixWallError
from prefixwall.replay.segments import SegmentTree
from prefixwall.replay.simulation import Outcome
from prefixwall.replay.timeline import Step, segment_of
from prefixwall.suggestions.display.escaping import visible

# A prefix is worth a person's reading if it brings this much of the whole saving.
_LEAST_SHARE = 0.001


@dataclass
class Prefix:
    last_segment: int
    blocks: int
    # It is no preamble, so the catalogue would not suggest it.
    by_hand: bool
    saved_blocks: int = 0
    requests: int = 0
    tenants: set[bytes] = field(default_factory=set)


class Savings:
    """Credits what a request gains over a salt to the longest approved prefix that it has."""

    def __init__(self, plan: Outcome, salt: Outcome) -> None:
        self._plan, self._salt = plan, salt
        self._prefixes: dict[bytes, Prefix] = {}

    def __call__(self, step: Step, requester: Requester) -> None:
        if not (approved := self._plan.last_approved):
            return
        key = step.keys[approved - 1]
        if (prefix := self._prefixes.get(key)) is None:
            prefix = self._prefixes[key] = Prefix(segment_of(key), step.edges[approved], True)
        prefix.by_hand &= step.preamble < approved
        prefix.saved_blocks += self._plan.last_hit - self._salt.last_hit
        prefix.requests += 1
        prefix.tenants.add(requester.sender)

    def worth_approving(self) -> list[Prefix]:
        saving = [prefix for prefix in self._prefixes.values() if prefix.saved_blocks > 0]
        least = _LEAST_SHARE * sum(prefix.saved_blocks for prefix in saving)
        worthy = (prefix for prefix in saving if prefix.saved_blocks >= least)
        return sorted(worthy, key=lambda prefix: (-prefix.saved_blocks, prefix.blocks))


def require_empty_folder(folder: Path) -> None:
    """Files of an earlier run could be taken for this one's, and published unread."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise PrefixWallError(f"{folder} is not an empty folder. Give --prefixes a new one.")


def write_prefixes(
    folder: Path,
    prefixes: Sequence[Prefix],
    tree: SegmentTree,
    decode: Callable[[Sequence[int]], str],
) -> None:
    """Token ids, since a prefix may end in the middle of a message. Its text goes beside them."""
    # After a failure no file stays: a body could otherwise be there without its whole text.
    with contextlib.ExitStack() as undo:
        if not folder.exists():
            folder.mkdir(mode=0o700, parents=True)
            undo.callback(folder.rmdir)
        for number, prefix in enumerate(prefixes, 1):
            root, content = tree.content(prefix.last_segment)
            tokens = array("I", content).tolist()
            body = ({"model": root.model} if root.model else {}) | {"prompt": tokens}
            text = "\n".join(map(visible, decode(tokens).split("\n")))
            for suffix, written in (("txt", text), ("json", json.dumps(body))):
                path = folder / f"{number:03}.{suffix}"
                with open(path, "x", encoding="utf-8", opener=_owner_only) as file:
                    undo.callback(path.unlink)
                    file.write(written)
        undo.pop_all()


def _owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
