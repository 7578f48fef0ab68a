"""Keeps pinned prompts in SGLang's tree, as a request that never ends would.

Only full-attention tokens are locked: SGLang sizes its pools of windows and recurrent states for
running requests alone. Those parts are used at each call, and computed again if they go anyway.
"""

from typing import Any

from prefixwall.engines.sglang.pool import key_of

# For drafted tokens, and for rounding to pages.
_SPARE_TOKENS, _SPARE_PAGES = 64, 2


class Pins:
    def __init__(self, scheduler: Any) -> None:
        self._tree = tree = scheduler.tree_cache
        self._core, self._pool_tokens = tree.tree_core, scheduler.max_total_num_tokens
        longest = scheduler.max_req_len + _SPARE_TOKENS + _SPARE_PAGES * tree.page_size
        self._room = 0 if tree.disable else max(0, self._pool_tokens - longest)
        self.most_tokens = 0
        self.emptied()

    def emptied(self) -> None:
        """SGLang has thrown its tree away, and the locks with it."""
        self._keys: dict[str, Any] = {}
        self._hits: dict[str, int] = {}
        self._locked: list[int] = []
        self._planned: object = None
        self.tokens = 0

    def set_share(self, share: float) -> None:
        self.most_tokens = min(int(share * self._pool_tokens), self._room)

    def offer(self, req: Any) -> None:
        owner = req.prefixwall.owner
        if owner.pin and req.prefixwall.starts and req.finished():
            self._keys[owner.pin] = key_of(self._tree, req, owner.shared_tokens)
            self._planned = None

    def keep(self, wanted: tuple[str, ...]) -> dict[str, int]:
        """Returns `Report.pinned`."""
        if self._planned and len(self._tree.tree_components) > 1:
            for name, hit in self._hits.items():
                if hit and self._match(name).device_prefix_len < hit:
                    del self._keys[name]
                    self._planned = None
        if self._planned != (wanted, self.most_tokens):
            self._planned = wanted, self.most_tokens
            self._keys = {name: self._keys[name] for name in wanted if name in self._keys}
            # No step comes before they are locked again, so none that still fits is lost.
            self.release_all()
            self._lock_in_order()
        return self._hits

    def release_all(self) -> None:
        self._hits, self.tokens = {}, 0
        while self._locked:
            self._core.dec_full_pin(self._locked.pop())

    def _lock_in_order(self) -> None:
        # All at first, since a match may split a node of another's path.
        matches, held = {name: self._match(name) for name in self._keys}, set[int]()
        for name, match in matches.items():
            path = self._core.collect_path_info([match.last_device_node])[0]
            new = [each for each in path if each.node_id not in held]
            tokens = sum(each.path_end - each.path_start for each in new)
            missing = (
                len(self._keys[name]) - self._core.match_full_device_prefix(self._keys[name])[0]
            )
            if self.tokens + tokens + missing > self.most_tokens:
                self._hits[name] = 0
            elif missing:
                # It has been evicted since it ran, so it is computed again.
                del self._keys[name]
            else:
                self._core.inc_full_pin(match.last_device_node)
                self._locked.append(match.last_device_node)
                held.update(each.node_id for each in new)
                self._hits[name], self.tokens = match.device_prefix_len, self.tokens + tokens

    def _match(self, name: str) -> Any:
        from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams

        return self._tree.match_prefix(MatchPrefixParams(key=self._keys[name]))
