"""`routing = "prefix"`: a running gateway that follows a real catalogue."""

import pytest

from prefixwall.config.editing import set_keys
from prefixwall.store import follower
from prefixwall.suggestions.review import Review
from prefixwall.tenants import following
from testbed.catalogues import SECRET, FakeReplica, blocks, suggest
from testbed.gateways import gateway, mocking, wait_for, write_config
from tests.gateway.test_routed import Fleet
from tests.gateway.test_routing_key import HEADER, chat

TENANTS = {"acme": {}, "zenith": {}, "loner": {"sharing": "none"}}
# They part within the text that a routing key is made from.
PUBLIC, PRIVATE = "abcdef", "abCDEF"


class Routed:
    def __init__(self, wall, mock, catalogue, sender):
        self.wall, self._mock, self.catalogue, self._sender = wall, mock, catalogue, sender

    def key(self, tenant, names, path="/v1/chat/completions", **fields):
        body = chat(f"A question of {tenant}", blocks(names), **fields)
        assert self.wall.post(path, tenant, **body).is_success
        return self._mock.last.headers[HEADER]

    def meet(self, names, **options):
        return self.key("acme", names, **options) == self.key("zenith", names, **options)

    def suggest(self, names):
        return suggest(self.catalogue, self._sender, names)

    def approve(self, names):
        entry = self.suggest(names)
        self.catalogue.approve(entry, "test")
        wait_for(lambda: self.meet(names))
        return entry


@pytest.fixture
def routed(tmp_path, monkeypatch):
    monkeypatch.setattr(following, "_RECHECK_SECONDS", 0.05)
    url = f"sqlite:///{tmp_path}/prefixwall.db"
    config, keys = write_config(tmp_path, TENANTS, {"routing": "prefix"}, database=url)
    (tmp_path / "prefixwall.secret").write_bytes(SECRET.material)
    with (
        Review.open(url, SECRET) as catalogue,
        mocking(Fleet()) as mock,
        gateway(mock.url, "vllm", config, keys) as wall,
    ):
        yield Routed(wall, mock, catalogue, FakeReplica(url, SECRET))


def test_tenants_meet_on_approved_text_and_on_nothing_else(routed):
    routed.suggest(PRIVATE)
    before = routed.key("acme", PRIVATE)
    assert not routed.meet(PUBLIC)

    entry = routed.approve(PUBLIC)
    assert routed.key("acme", PUBLIC + "mine") == routed.key("zenith", PUBLIC)
    assert routed.key("acme", PRIVATE) == before != routed.key("zenith", PRIVATE)
    assert not routed.meet(PUBLIC[:2])
    assert not routed.meet(PUBLIC, path="/v1/responses")
    assert not routed.meet(PUBLIC, cache_salt="mine")
    assert routed.key("loner", PUBLIC) != routed.key("acme", PUBLIC)

    routed.catalogue.withdraw(entry, "test")
    wait_for(lambda: not routed.meet(PUBLIC))


def test_without_a_fresh_catalogue_no_tenants_meet(routed, monkeypatch):
    routed.approve(PUBLIC)
    with monkeypatch.context() as patch:
        patch.setattr(follower, "STALE_SECONDS", 0)
        assert not routed.meet(PUBLIC)
    assert routed.meet(PUBLIC)

    set_keys(routed.wall.config, database=None)
    routed.wall.wait_for_config()
    assert not routed.meet(PUBLIC)
    assert "needs the replicas' `database`" in routed.wall.status()["problems"][0]
