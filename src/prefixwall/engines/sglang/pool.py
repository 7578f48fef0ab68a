"""Fair eviction and expiry in SGLang's radix tree, through calls that both of its cores have.

The tree stays whole and in its own order. This only removes some leaves ahead of SGLang's own
eviction, so after any fault of ours the hooks step aside and SGLang goes on from that tree.
"""

import contextlib
import math
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from prefixwall.engines.sglang.identities import Identities, blocks_in
from prefixwall.pool.holders import Holder, Holders


def key_of(tree: Any, req: Any, tokens: int) -> Any:
    """The tree's key for the start of a request's prompt."""
    from sglang.srt.mem_cache.radix_cache import RadixKey

    key = RadixKey.from_req(req, req.origin_input_ids[:tokens], is_bigram=tree.tree_core.is_eagle)
    return key.page_aligned(tree.page_size)


@dataclass(slots=True)
class _Node:
    holder: Holder
    # What its holder is charged. The tree splits nodes unseen, and the lower part keeps the charge.
    tokens: int
    used_at: float


class FairTree:
    """Its holders count tokens. A holder's `idle` has all its nodes, each before its parent."""

    def __init__(self, tree: Any, pool_tokens: int) -> None:
        self._tree, self._core, self._pool_tokens = tree, tree.tree_core, pool_tokens
        self._full = tree.tree_components[0]
        # The latest time that the API process has sent. With their own clocks, ranks would differ.
        self.now = self.hold_seconds = 0.0
        self._busy: dict[int, _Node] = {}
        self.emptied()

    def emptied(self) -> None:
        self.holders = Holders(self._pool_tokens)
        self._by_age = OrderedDict[int, _Node]()

    @property
    def cached_tokens(self) -> int:
        return int(self._core.full_evictable_size() + self._core.full_protected_size())

    def used(self, req: Any, added_tokens: int) -> None:
        """The tree has just taken a request's tokens, of which the last `added_tokens` are new."""
        identities: Identities = req.prefixwall
        owner, path = identities.owner, self._path(req.lock.node)
        self.now, public = max(self.now, owner.sent_at), 0
        if identities.starts and owner.public_tokens:
            public = len(key := key_of(self._tree, req, owner.public_tokens))
            if any(each.path_start < public < each.path_end for each in path):
                # Splits that node. What a tenant holds must not depend on who else sends the text.
                self._tree.touch_prefix(key)
                path = self._path(req.lock.node)
        for each in reversed(path):
            if (node := self._by_age.get(each.node_id)) is None:
                holder = self.holders.of(owner.holder, owner.is_guest, each.path_end <= public)
                node = _Node(holder, 0, self.now)
            is_new = each.path_end > path[-1].path_end - added_tokens
            # At least 1, since a holder that has nothing is forgotten.
            tokens = each.path_end - each.path_start if is_new else max(node.tokens, 1)
            self._charge(node, tokens - node.tokens)
            self._refresh(each.node_id, node)

    def removing(self, id: int) -> None:
        """We or SGLang are about to remove this leaf."""
        if (node := self._by_age.get(id)) is None:
            return
        *above, leaf = self._path(id)
        if above:
            if (parent := self._by_age.get(leaf.parent_id)) is None:
                # A match has split it from this leaf, and no request has run through it since.
                parent = _Node(node.holder, 0, node.used_at)
                for order in (self._by_age, node.holder.idle):
                    order[leaf.parent_id] = parent
                    order.move_to_end(leaf.parent_id, last=False)
            rest = node.tokens - (leaf.path_end - leaf.path_start)
            self._charge(parent, max(rest, 0 if parent.tokens else 1))
        del self._by_age[id], node.holder.idle[id]
        self._charge(node, -node.tokens)

    def make_room(self, tokens: int, tracker: Any, is_enough: Callable[[], bool] | None) -> None:
        """By the rule in pool/holders.py. `tracker` is SGLang's count of what has been freed."""
        with self._passing_over_busy():
            while self.hold_seconds and self._by_age and tracker[self._full] < tokens:
                if is_enough and is_enough():
                    return
                order = self._by_age
                if next(iter(order.values())).used_at > self.now - self.hold_seconds:
                    order = self.holders.next_to_lose().idle
                self._remove(next(iter(order)), tracker)

    def drop(self, holder: Holder, most_nodes: int, used_before: float = math.inf) -> list[int]:
        """Removes a holder's oldest nodes, and returns how many blocks each had."""
        dropped: list[int] = []
        with self._passing_over_busy():
            while holder.idle and len(dropped) < most_nodes:
                id, node = next(iter(holder.idle.items()))
                if node.used_at > used_before:
                    break
                if tokens := self._remove(id, defaultdict(int)):
                    dropped.append(blocks_in(tokens))
        return dropped

    def _remove(self, id: int, tracker: Any) -> int:
        """The tree aborts if it is asked to remove anything but an unlocked leaf."""
        leaf = self._path(id)[-1]
        if leaf.num_children or self._is_locked(id):
            node = self._busy[id] = self._by_age.pop(id)
            del node.holder.idle[id]
            return 0
        if parent := self._busy.pop(leaf.parent_id, None):
            self._refresh(leaf.parent_id, parent)
        self._tree._evict_device_leaf(id, tracker)
        if id in self._by_age:
            raise RuntimeError("the hooks have stepped aside")
        return int(leaf.path_end - leaf.path_start)

    @contextlib.contextmanager
    def _passing_over_busy(self) -> Iterator[None]:
        """A node that cannot go is in use, so it counts as used now."""
        yield
        for id, node in self._busy.items():
            self._refresh(id, node)
        self._busy.clear()

    def _is_locked(self, id: int) -> bool:
        """No call says so. But a lock covers the whole path, so one more then protects no more."""
        before = self._core.full_protected_size()
        self._core.inc_full_pin(id)
        after = self._core.full_protected_size()
        self._core.dec_full_pin(id)
        return bool(after == before)

    def _refresh(self, id: int, node: _Node) -> None:
        node.used_at = self.now
        for order in (self._by_age, node.holder.idle):
            order[id] = node
            order.move_to_end(id)
        self.holders.change(node.holder)

    def _charge(self, node: _Node, tokens: int) -> None:
        node.tokens += tokens
        self.holders.change(node.holder, tokens)

    def _path(self, id: int) -> Any:
        return self._core.collect_path_info([id])[0]
