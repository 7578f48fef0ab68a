"""`selective` on runs of blocks against the same rules written block by block."""

from hypothesis import given, settings
from hypothesis import strategies as st

from prefixwall.core.rule import PUBLIC, PolicyName, Sharing
from prefixwall.lab.strategies import chain
from prefixwall.replay.wall import Wall
from tests.core.worlds import scope

# Mostly one letter, for long common runs.
PROMPTS = st.lists(st.sampled_from("aaaabc"), max_size=9).map(chain)
REQUESTERS = st.builds(
    scope,
    st.sampled_from("vwxyz"),
    st.sampled_from("12"),
    st.sampled_from([Sharing.FULL] * 4 + [Sharing.READ]),
)
APPROVED = st.sampled_from([0, 0, 1, 3])
TRAFFIC = st.lists(st.tuples(REQUESTERS, PROMPTS, APPROVED), min_size=20, max_size=80)


class PlainSelective:
    def __init__(self):
        self.owners, self.flagged = {}, set()

    def place(self, requester, keys):
        me, stop = requester.namespace, 0
        while stop < len(keys) and keys[stop] in self.owners:
            if stop and keys[stop - 1] in self.flagged and self.owners[keys[stop]] != me:
                break
            stop += 1
        namespaces = [self.owners[key] for key in keys[:stop]] + [me] * (len(keys) - stop)
        if stop and self.owners[keys[stop - 1]] != me:
            self.flagged.add(keys[stop - 1])
        if requester.sharing is Sharing.FULL and stop < len(keys) and keys[stop] not in self.owners:
            self.owners.update(dict.fromkeys(keys[stop:], me))
        return namespaces


@settings(max_examples=60)
@given(TRAFFIC)
def test_selective_places_what_follows_the_approved_blocks_as_the_paper_does(traffic):
    wall, plain = Wall(PolicyName.SELECTIVE), PlainSelective()
    for requester, keys, approved in traffic:
        approved = min(approved, len(keys))
        spans = wall.place(requester, keys, 0, approved=approved).spans(len(keys))
        namespaces = [namespace for start, stop, namespace in spans for _ in range(start, stop)]
        assert namespaces == [PUBLIC] * approved + plain.place(requester, keys)[approved:]
    assert wall.selective.counts.flags == len(plain.flagged)
