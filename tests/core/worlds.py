"""Plays one script in worlds that differ only in the victim's secret."""

from itertools import takewhile
from operator import eq
from typing import NamedTuple

from prefixwall.core.rule import PolicyName, Requester, Sharing
from prefixwall.core.settings import SelectiveSettings
from prefixwall.lab.cache_model import CacheModel
from prefixwall.lab.strategies import chain
from prefixwall.paper.ledger import ACCOUNT_BYTES, ENTRY_BYTES
from prefixwall.replay.traces.model import name_to_id
from prefixwall.replay.wall import Wall

SECRET = object()
WINDOW = 100


def scope(tenant, user="", sharing=Sharing.FULL, share="prompt"):
    namespace, sender = name_to_id(f"{tenant}/{user}"), name_to_id(tenant)
    return Requester(namespace, sender, sharing, preamble_only=share == "preamble")


def room_for(entries):
    return ACCOUNT_BYTES + entries * (ENTRY_BYTES + 200)


def approved_blocks(prompt, approved):
    return max((sum(takewhile(bool, map(eq, prompt, each))) for each in approved), default=0)


class Send(NamedTuple):
    requester: Requester
    blocks: tuple
    watched: bool = False
    # How many of the blocks are its preamble.
    preamble: int = 0


class Wait(NamedTuple):
    seconds: float


class Approve(NamedTuple):
    """These prefixes replace all that were approved before."""

    prefixes: list


class World:
    def __init__(self, policy, capacity=None, suspended=lambda blocks: False, **settings):
        self.now, self.approved = 0, []
        self.wall = Wall(PolicyName(policy), SelectiveSettings(WINDOW, **settings), suspended)
        self.selective = self.wall.selective
        self.cache = CacheModel(capacity)

    def send(self, requester, blocks, preamble=0):
        keys, approved = chain(blocks), approved_blocks(blocks, self.approved)
        placement = self.wall.place(requester, keys, self.now, preamble, approved)
        return self.cache.serve(requester.sender, keys, placement).blocks

    def view(self, script, secret):
        """The hit lengths of the watched requests."""
        seen = []
        for step in script:
            if isinstance(step, Wait):
                self.now += step.seconds
            elif isinstance(step, Approve):
                self.approved = step.prefixes
            else:
                blocks = [secret if block is SECRET else block for block in step.blocks]
                hit = self.send(step.requester, blocks, step.preamble)
                if step.watched:
                    seen.append(hit)
        return seen
