"""Which blocks SafeKV's design would share.

Text is private until patterns and then a model have passed it, and all that follows private text is
private. A monitor closes a node with one creator after ten hits from other tenants. What the design
leaves open is settled here, mostly in favour of its reuse or cost:

- A node is a radix tree's, over whole blocks. One finding makes all of it private.
- It is shared from the next request on, as if the classifier had no queue.
- When a private node is split, its first part is classified again, unless the finding began there.
- The classifier also sees one block on each side, and reads nothing under a private node.
- A node's creators are its first sender, and whoever computed it because it was private.
- A closed node reopens once a second tenant has computed it, unless it is closed for good.
- Eviction drops blocks, but no verdict or count.
"""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from prefixwall.core.rule import ContentKeys, Namespace, Placement, Requester, Sharing

# The monitor closes a node with one creator once other tenants have hit it this often.
MONITOR_HITS = 10


class Finder(Protocol):
    def first_finding(self, text: str, start: int, stop: int, /) -> int | None:
        """Where personal data begins that reaches into `text[start:stop]`."""


@dataclass(slots=True)
class Node:
    """A stretch of blocks with no branch inside it."""

    start: int
    keys: ContentKeys
    # Its first sender, whose copy is the one that others hit.
    owner: Requester
    # Classified, with nothing found.
    clean: bool = False
    # The block of the prompt in which the classifier's finding begins.
    flagged_at: int | None = None
    foreign_hits: int = 0
    # Another tenant has computed a copy of its own.
    second_creator: bool = False
    children: dict[bytes, "Node"] = field(default_factory=dict)

    @property
    def stop(self) -> int:
        return self.start + len(self.keys)

    def split(self, block: int) -> None:
        """Keeps the part before `block`. That part is unclassified if the finding lies after it."""
        kept = block - self.start
        lower = dataclasses.replace(self, start=block, keys=self.keys[kept:])
        self.keys, self.children = self.keys[:kept], {lower.keys[0]: lower}
        if self.flagged_at is not None and self.flagged_at >= block:
            self.flagged_at = None


class Tree:
    """A radix tree of every prompt seen, over whole blocks."""

    def __init__(self) -> None:
        self._roots: dict[bytes, Node] = {}

    def insert(self, requester: Requester, keys: ContentKeys) -> list[Node]:
        """The nodes that cover the prompt exactly, split or added as needed."""
        path: list[Node] = []
        children, block = self._roots, 0
        while block < len(keys):
            node = children.get(keys[block])
            if node is None:
                node = children[keys[block]] = Node(block, keys[block:], requester)
            elif (parting := _parting(node, keys)) < node.stop:
                node.split(parting)
            path.append(node)
            children, block = node.children, node.stop
        return path


class SafeKV:
    """One replica's tree. Requests come one at a time, and each is classified before the next.

    With `reopens`, a node that the monitor closed is shared again once a second tenant has computed
    it. Without, it stays closed.
    """

    def __init__(
        self, classifier: Finder, decode: Callable[[Sequence[int]], str], reopens: bool = True
    ) -> None:
        self._classifier, self._decode, self._reopens = classifier, decode, reopens
        self._tree = Tree()

    def place(
        self, requester: Requester, keys: ContentKeys, tokens: Sequence[int], block_size: int
    ) -> Placement:
        if requester.sharing is Sharing.NONE:
            return Placement((), requester.namespace)
        path = self._tree.insert(requester, keys)
        grants = self._look_up(requester, path)
        for node in path[len(grants) :]:
            if not node.clean and node.flagged_at is None:
                self._classify(node, tokens, block_size)
            # What follows private text is private whatever it says, so it can wait.
            if not _is_shared(node):
                break
        return Placement(grants, requester.namespace)

    def _look_up(self, requester: Requester, path: Sequence[Node]) -> list[tuple[int, Namespace]]:
        """Grants the leading shared nodes, and counts who hits a node and who computes it."""
        grants: list[tuple[int, Namespace]] = []
        reachable = True
        for node in path:
            reachable = reachable and _is_shared(node)
            is_foreign = node.owner.sender != requester.sender
            if reachable:
                # Sharing moves nothing: the blocks stay where their first sender put them.
                grants.append((node.stop, node.owner.namespace))
                node.foreign_hits += is_foreign
            elif is_foreign and (self._reopens or node.foreign_hits < MONITOR_HITS):
                node.second_creator = True
        return grants

    def _classify(self, node: Node, tokens: Sequence[int], block_size: int) -> None:
        """Reads a block more on each side, as a node's edge may cut an address or a name in two."""
        first = max(node.start - 1, 0)

        def text_before(block: int) -> str:
            return self._decode(tokens[first * block_size : block * block_size])

        start, stop = len(text_before(node.start)), len(text_before(node.stop))
        found = self._classifier.first_finding(text_before(node.stop + 1), start, stop)
        if found is None:
            node.clean = True
        else:
            node.flagged_at = node.start + bisect.bisect_right(
                range(node.start + 1, node.stop), found, key=lambda block: len(text_before(block))
            )


def _is_shared(node: Node) -> bool:
    return node.clean and (node.foreign_hits < MONITOR_HITS or node.second_creator)


def _parting(node: Node, keys: ContentKeys) -> int:
    """The first block that differs. Keys are chained, so all after it differ too."""
    blocks = range(node.start, min(node.stop, len(keys)))
    return node.start + bisect.bisect_left(
        blocks, True, key=lambda block: keys[block] != node.keys[block - node.start]
    )
