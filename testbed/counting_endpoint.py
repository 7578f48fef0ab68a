"""A simulated third party's server, which shares a prefix once enough accounts have sent it."""

from collections import defaultdict

from testbed.simulated_endpoint import BLOCK, Templated, block_keys


class Counting(Templated):
    """Shares a block from the request of its `threshold`-th sender on.

    A sender is counted for at most `branches` different blocks after any one prefix. `readers` are
    never counted, but use what is shared. With `preamble_only`, only system text is shared.
    """

    def __init__(self, threshold, branches=None, readers=(), preamble_only=False, **options):
        super().__init__(**options)
        self.threshold, self.branches = threshold, branches
        self.readers, self.preamble_only = readers, preamble_only
        self.counted, self.next_blocks = defaultdict(set), defaultdict(set)
        self.refusals = 0

    def look_up(self, namespace, words):
        keys = block_keys(words)
        if namespace not in self.readers:
            self.count(namespace, keys[: self.preamble] if self.preamble_only else keys)
        shared = sum(map(self.is_shared, self.shareable(keys)))
        return max(shared * BLOCK, super().look_up(namespace, words))

    def count(self, sender, keys):
        for parent, key in zip([None, *keys], keys, strict=False):
            if self.is_shared(key):
                continue
            taken = self.next_blocks[sender, parent]
            if key not in taken and len(taken) == self.branches:
                self.refusals += 1
                return
            taken.add(key)
            self.counted[key].add(sender)

    def is_shared(self, key):
        return len(self.counted[key]) >= self.threshold

    def shareable(self, keys):
        return keys[: self.preamble] if self.preamble_only else keys
