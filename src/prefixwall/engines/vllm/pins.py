"""Keeps pinned prompts' blocks in use, as a request that never ends would."""

import math
from collections import deque
from collections.abc import Sequence
from typing import Any

from prefixwall.core.rule import Stamp


class Pins:
    def __init__(self, scheduler: Any) -> None:
        from vllm.v1.core.kv_cache_utils import get_max_concurrency_for_kv_cache_config

        self._manager = manager = scheduler.kv_cache_manager
        self._pool, self._groups = manager.block_pool, range(manager.num_kv_cache_groups)
        self._hash_tokens = scheduler.hash_block_size
        sizes = [each.block_size for each in manager.coordinator.single_type_managers]
        self._blocks_per_token = sum(1 / size for size in sizes)
        # vLLM keeps one block for itself.
        self._usable = len(self._pool.blocks) - 1
        at_once = get_max_concurrency_for_kv_cache_config(
            scheduler.vllm_config, manager.kv_cache_config
        )
        # With a block in each group for drafted tokens, and one for a copy on write.
        longest = math.ceil(len(self._pool.blocks) / at_once) + 2 * len(sizes)
        self._room, self._limit = max(0, self._usable - longest - manager.watermark_blocks), 0
        # The engine's input thread appends to it.
        self._offers = deque[tuple[str, Sequence[bytes]]]()
        # By name: the stored keys of a prompt's pinned part, and its blocks with their hashes.
        self._keys: dict[str, Sequence[bytes]] = {}
        self._blocks: dict[str, list[tuple[Any, bytes]]] = {}
        self._tokens: dict[str, int] = {}
        # How many pins hold each block.
        self._uses: dict[int, int] = {}
        self._planned: tuple[tuple[str, ...], int] = (), 0
        self._stock_reset, manager.reset_prefix_cache = manager.reset_prefix_cache, self._reset

    @property
    def blocks(self) -> int:
        return len(self._uses)

    @property
    def most_tokens(self) -> int:
        return int(self._limit / self._blocks_per_token)

    def set_share(self, share: float) -> None:
        self._limit = min(int(share * self._usable), self._room)

    def offer(self, stamp: Stamp, keys: Sequence[bytes]) -> None:
        """Only what the rule has let it share is worth keeping."""
        if shared := keys[: max(stamp.public_tokens, stamp.common_tokens) // self._hash_tokens]:
            self._offers.append((stamp.pin, shared))

    def keep(self, wanted: tuple[str, ...]) -> dict[str, int]:
        """Returns `Report.pinned`."""
        has_offers = bool(self._offers)
        while self._offers:
            self._keys.setdefault(*self._offers.popleft())
        if has_offers or self._planned != (wanted, self._limit):
            has_changed = self._planned != (wanted, self._limit)
            self._planned, kept = (wanted, self._limit), set(wanted)
            self._keys = {name: keys for name, keys in self._keys.items() if name in kept}
            for name in [name for name in self._tokens if name not in kept]:
                self._release(name)
            # No step comes before they are pinned again, so none that still fits is lost.
            if has_changed and (self.blocks > self._limit or not all(self._tokens.values())):
                self.release_all()
        for name, held in list(self._blocks.items()):
            # vLLM can take the hash of a block in use: after a failed load, or to fill it further.
            if any(block.block_hash != hash for block, hash in held):
                self._release(name)
        for name in wanted:
            if name not in self._tokens and (keys := self._keys.get(name)):
                self._pin(name, keys)
        return self._tokens

    def release_all(self) -> None:
        for name in reversed(list(self._tokens)):
            self._release(name)

    def _reset(self) -> Any:
        """vLLM resets only a pool of which no block is in use."""
        self.release_all()
        return self._stock_reset()

    def _pin(self, name: str, keys: Sequence[bytes]) -> None:
        find = self._manager.coordinator.find_longest_cache_hit
        # It may not have run yet, or have been evicted since. Then it is computed again.
        if not self._is_cached(keys) or not (hit := find(keys, len(keys) * self._hash_tokens)[1]):
            return
        # Not only the hit's: a request may leave the entry early, and need an earlier window.
        found = (
            self._pool.get_cached_block(key, [group]) for key in keys for group in self._groups
        )
        blocks = list({each[0].block_id: each[0] for each in found if each}.values())
        new = [block for block in blocks if block.block_id not in self._uses]
        if self.blocks + len(new) > self._limit:
            hit, blocks, new = 0, [], []
        self._pool.touch(new)
        for block in blocks:
            self._uses[block.block_id] = self._uses.get(block.block_id, 0) + 1
        self._blocks[name], self._tokens[name] = [(each, each.block_hash) for each in blocks], hit

    def _is_cached(self, keys: Sequence[bytes]) -> bool:
        """Whether some group has its last whole block. A prompt's end is the first to go."""
        size = self._manager.coordinator.scheduler_block_size // self._hash_tokens
        last = keys[len(keys) // size * size - 1]
        return any(self._pool.get_cached_block(last, [group]) for group in self._groups)

    def _release(self, name: str) -> None:
        unpinned = []
        for block, _ in reversed(self._blocks.pop(name)):
            self._uses[block.block_id] -= 1
            if not self._uses[block.block_id]:
                del self._uses[block.block_id]
                unpinned.append(block)
        del self._tokens[name]
        self._pool.free_blocks(unpinned)
