"""Fair eviction and expiry in vLLM's block pool. All of it runs on the scheduler's thread.

vLLM's queue of free blocks stays whole and in its own order. This only takes some blocks from its
middle, so after any fault of ours the hooks step aside and vLLM goes on from that queue.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prefixwall.core.rule import Stamp
from prefixwall.logs import log_error
from prefixwall.pool.holders import TURN_BLOCKS, Holder, Holders

# In place of the time since which a block has been idle: vLLM or we have given up its content.
DISCARDED = -1e18
# The same, and its memory holds nothing of any request's.
BLANK = -math.inf
_COPIES = b"copies"


class FairPool:
    """`stamp_of` gives a request's stamp."""

    def __init__(
        self, pool: Any, stamp_of: Callable[[Any], Stamp], clock: Callable[[], float]
    ) -> None:
        self.stock, self._queue, self._stamp_of = pool, pool.free_block_queue, stamp_of
        self.clock, self.hold_seconds, self.fault = clock, 0.0, ""
        self.holders = Holders(len(pool.blocks))
        # Both are by block id. An elastic engine may have served requests before it had settings.
        self.idle_since = [DISCARDED if block.block_hash else BLANK for block in pool.blocks]
        self._holder_of: list[Holder | None] = [None] * len(pool.blocks)
        self._hooked: list[tuple[Any, str]] = []
        self._pop_oldest = self._queue.popleft_n
        self._hook(self._queue, "popleft_n", self._take)
        self._after(self._queue, "append_n", self._released)
        self._after(self._queue, "prepend_n", self._discarded)
        if hasattr(self._queue, "insert_before_cached"):
            self._after(self._queue, "insert_before_cached", self._discarded)
        self._after(pool, "cache_full_blocks", self._cached_full)
        self._after(pool, "cache_partial_block", self._cached_partial)
        self._after(pool, "move_block_hashes", self._moved)
        self._after(pool, "reset_prefix_cache", self._emptied)

    def give_up(self, error: Exception) -> None:
        log_error(error)
        self.fault = f"its pool is left to vLLM after a {type(error).__name__}. Restart it"
        while self._hooked:
            delattr(*self._hooked.pop())

    def drop(self, holder: Holder, most: int, idle_before: float = math.inf) -> int:
        """Removes a holder's oldest blocks from the cache, and returns how many."""
        blocks = self._oldest_idle(holder, most, idle_before)
        self.stock.evict_blocks({block.block_id for block in blocks})
        # To the front, where vLLM keeps the blocks that hold nothing.
        for block in blocks:
            self._queue.remove(block)
        self._queue.prepend_n(blocks)
        self._disown(blocks)
        return len(blocks)

    def _hook(self, owner: Any, name: str, hook: Callable[..., Any]) -> None:
        setattr(owner, name, hook)
        self._hooked.append((owner, name))

    def _after(self, owner: Any, name: str, note: Callable[..., None]) -> None:
        stock = getattr(owner, name)

        def hook(*args: Any, **kwargs: Any) -> Any:
            result = stock(*args, **kwargs)
            try:
                note(*args, **kwargs)
            except Exception as error:
                self.give_up(error)
            return result

        self._hook(owner, name, hook)

    def _take(self, count: int) -> list[Any]:
        """In place of the queue's `popleft_n`."""
        taken: list[Any] = []
        try:
            limit, since = self.clock() - self.hold_seconds, self.idle_since
            old, block = 0, self._queue.fake_free_list_head
            while old < count and since[(block := block.next_free_block).block_id] <= limit:
                old += 1
            if old:
                taken = self._pop_oldest(old)
                self._disown(taken)
            while wanted := count - len(taken):
                if not (holder := self.holders.next_to_lose()).idle:
                    # What is left has no holder, such as the blocks from before the settings came.
                    return [*taken, *self._pop_oldest(wanted)]
                blocks = self._oldest_idle(holder, min(wanted, TURN_BLOCKS))
                for block in blocks:
                    self._queue.remove(block)
                    taken.append(block)
                self._disown(blocks)
        except Exception as error:
            self.give_up(error)
            taken += self._pop_oldest(count - len(taken))
        return taken

    def _oldest_idle(self, holder: Holder, most: int, idle_before: float = math.inf) -> list[Any]:
        """No hook sees a hit, so `idle` also has blocks in use. They come back when released."""
        found: list[Any] = []
        in_use = []
        for id in holder.idle:
            if (block := self.stock.blocks[id]).ref_cnt:
                in_use.append(id)
            elif len(found) == most or self.idle_since[id] > idle_before:
                break
            else:
                found.append(block)
        for id in in_use:
            del holder.idle[id]
        return found

    def _released(self, blocks: Sequence[Any]) -> None:
        """It runs for each block of each request, so every operation counts."""
        now, since, holder_of, last = self.clock(), self.idle_since, self._holder_of, None
        for block in blocks:
            since[id := block.block_id] = now
            if (holder := holder_of[id]) is None:
                continue
            if holder is not last:
                last, move_to_end = holder, holder.idle.move_to_end
                self.holders.change(holder)
            try:
                move_to_end(id)
            except KeyError:
                holder.idle[id] = None

    def _discarded(self, blocks: Iterable[Any]) -> None:
        for block in blocks:
            id = block.block_id
            self.idle_since[id] = DISCARDED
            if (holder := self._holder_of[id]) is None:
                continue
            if block.block_hash is None:
                self._disown([block])
            else:
                # vLLM has put it first to go, but it can still be hit.
                holder.idle[id] = None
                holder.idle.move_to_end(id, last=False)
                self.holders.change(holder)

    def _emptied(self) -> None:
        """A reset that has failed leaves all hashes as they were."""
        held = (self.stock.blocks[id] for id, holder in enumerate(self._holder_of) if holder)
        self._discarded([block for block in held if not (block.ref_cnt or block.block_hash)])

    def _cached_full(
        self, request: Any, blocks: Any, num_cached_blocks: int, num_full_blocks: int, **_: Any
    ) -> None:
        stamp = self._stamp_of(request)
        public: list[int] = []
        private: list[int] = []
        for block in blocks[num_cached_blocks:num_full_blocks]:
            if tokens := block.block_hash_num_tokens:
                if self._holder_of[block.block_id] is not None:
                    # vLLM has filled it further, so it may have gone from public to private.
                    self._disown([block])
                (private if tokens > stamp.public_tokens else public).append(block.block_id)
        if public:
            first = self.stock.blocks[public[0]]
            # Any tenant can have vLLM store a public block again, so copies count as a tenant.
            is_copy = (
                self.stock.cached_block_hash_to_block.get_one_block(first.block_hash) is not first
            )
            holder = (_COPIES, False, False) if is_copy else (stamp.holder, stamp.is_guest, True)
            self._give(self.holders.of(*holder), public)
        if private:
            self._give(self.holders.of(stamp.holder, stamp.is_guest), private)

    def _cached_partial(self, request: Any, block: Any, **_: Any) -> None:
        self._cached_full(request, [block], 0, 1)

    def _moved(self, source: Any, copy: Any) -> None:
        if copy.block_hash and (holder := self._holder_of[source.block_id]):
            self._give(holder, [copy.block_id])
            self._disown([source])

    def _give(self, holder: Holder, ids: Sequence[int]) -> None:
        holder_of, idle = self._holder_of, holder.idle
        for id in ids:
            holder_of[id], idle[id] = holder, None
        self.holders.change(holder, len(ids))

    def _disown(self, blocks: Iterable[Any]) -> None:
        holder_of, last, count = self._holder_of, None, 0
        for block in blocks:
            if (holder := holder_of[id := block.block_id]) is not None:
                if holder is not last:
                    if last:
                        self.holders.change(last, -count)
                    last, count = holder, 0
                holder_of[id] = None
                holder.idle.pop(id, None)
                count += 1
        if last:
            self.holders.change(last, -count)
