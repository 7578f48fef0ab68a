"""Which approved prefixes the saving comes from, and files that `publish` takes for them."""

import contextlib
import functools
import json
import os
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from prefixwall.approvals import bodies
from prefixwall.approvals.index import common_bytes
from prefixwall.approvals.text import Text
from prefixwall.core.rule import Requester
from prefixwall.errors import PrefixWallError
from prefixwall.replay.simulation import Outcome
from prefixwall.replay.timeline import Step, Timeline, segment_of
from prefixwall.suggestions.display.escaping import visible

# A prefix is worth a person's reading if it brings this much of the whole saving.
_LEAST_SHARE = 0.001
_OPENINGS_KEPT = 256


@dataclass
class Prefix:
    # The text key of its last segment.
    key: bytes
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
        key = step.text_keys[approved - 1]
        if (prefix := self._prefixes.get(key)) is None:
            prefix = self._prefixes[key] = Prefix(key, step.edges[approved], True)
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
    timeline: Timeline,
    suggest_after: int,
    decode: Callable[[Sequence[int]], str],
) -> None:
    """A chat's prefix is written as text, which holds on any date, and any other as token ids."""
    texts = _common_texts(prefixes, timeline, suggest_after)
    # After a failure no file stays: a body could otherwise be there without its whole text.
    with contextlib.ExitStack() as undo:
        if not folder.exists():
            folder.mkdir(mode=0o700, parents=True)
            undo.callback(folder.rmdir)
        for number, prefix in enumerate(prefixes, 1):
            root, content = timeline.tree.content(segment_of(prefix.key))
            body: bodies.Body = {"model": root.model} if root.model else {}
            if common := texts.get(prefix.key):
                body |= bodies.write(common, bodies.Form())
                shown = common.shown(tools_first=False)
            else:
                body["prompt"] = array("I", content).tolist()
                shown = decode(body["prompt"])
            text = "\n".join(map(visible, shown.split("\n")))
            for suffix, written in (("txt", text), ("json", json.dumps(body))):
                path = folder / f"{number:03}.{suffix}"
                with open(path, "x", encoding="utf-8", opener=_owner_only) as file:
                    undo.callback(path.unlink)
                    file.write(written)
        undo.pop_all()


def _common_texts(
    prefixes: Sequence[Prefix], timeline: Timeline, suggest_after: int
) -> dict[bytes, Text]:
    """What all openings with a prefix have in common, if enough tenants have sent it."""
    tenants: dict[bytes, set[str | None]] = {prefix.key: set() for prefix in prefixes}
    texts: dict[bytes, Text] = {}
    read = functools.lru_cache(_OPENINGS_KEPT)(_text_of)
    for step in timeline:
        for key in tenants.keys() & step.text_keys[: max(step.preamble, 0)]:
            text = read(timeline.opening_of(step.number))
            texts[key] = _common_text(texts.get(key, text), text)
            tenants[key].add(step.sender.tenant)
    return {
        key: text
        for key, text in texts.items()
        if len(tenants[key]) >= suggest_after and not text.is_empty
    }


def _text_of(opening: bytes) -> Text:
    body = json.loads(opening)
    for tool in body["tools"]:
        # Replay fills in the fields that a client left out, as the engine does.
        fields = tool.get("function") or {}
        tool["function"] = {name: value for name, value in fields.items() if value is not None}
    sent = bodies.read(bodies.CHAT, body)
    return sent.text if sent else Text()


def _common_text(first: Text, second: Text) -> Text:
    if first == second:
        return first
    strands = []
    for pair in ((first.system, second.system), (first.tools, second.tools)):
        shown = (Text(each).shown(False).encode("utf-32-le", "surrogatepass") for each in pair)
        strands.append(Text(pair[0]).up_to(common_bytes(*shown) // 4, False).system)
    return Text(strands[0], strands[1])


def _owner_only(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
