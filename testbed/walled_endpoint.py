"""A simulated endpoint that runs the product's own policies."""

import hashlib
import itertools

import httpx

from prefixwall.core.rule import PolicyName, Requester, Sharing
from prefixwall.lab.cache_model import stored_names
from prefixwall.replay.wall import Wall
from testbed.simulated_endpoint import BLOCK, Templated, block_keys, key_of


class Walled(Templated):
    def __init__(self, policy, readers=(), share="prompt", **options):
        super().__init__(**options)
        self.wall = Wall(PolicyName(policy))
        self.policy, self.readers, self.share, self.cache = policy, readers, share, set()

    def __call__(self, request):
        if request.url.path == "/prefixwall/sharing":
            sharing = self.sharing(key_of(request))
            rules = {"policy": self.policy, "sharing": sharing, "share": self.share}
            return httpx.Response(200, json=rules)
        return super().__call__(request)

    def sharing(self, key):
        return Sharing.READ if key in self.readers else Sharing.FULL

    def look_up(self, namespace, words):
        keys, name = block_keys(words), hashlib.sha256(namespace.encode()).digest()[:16]
        sharing, preamble_only = self.sharing(namespace), self.share == "preamble"
        requester = Requester(name, name, sharing, preamble_only=preamble_only)
        placement = self.wall.place(requester, keys, now=0, preamble=self.preamble)
        names = stored_names(keys, placement)
        cached = len(list(itertools.takewhile(self.cache.__contains__, names)))
        self.cache.update(names)
        return cached * BLOCK
