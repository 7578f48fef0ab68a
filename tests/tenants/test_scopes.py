import hashlib
import os

from hypothesis import given
from hypothesis import strategies as st

from prefixwall.config.keys import Role
from prefixwall.config.schema import Config
from prefixwall.config.secret import Secret
from prefixwall.core.block_keys import BlockKeyCipher
from prefixwall.core.rule import Requester, Sharing, Stamp, one_off, place
from prefixwall.core.stamps import Stamper
from prefixwall.tenants.directory import Directory

SECRET = Secret(b"s" * 32)


def scope_of(name, user=None, salt=None, secret=SECRET, **config):
    directory = Directory(Config.model_validate(config), secret)
    tenant = directory.behind_gateway(directory.staff(Role.GATEWAY, "edge"), name)
    return directory.requester(tenant, user, salt)


NAMES = st.text("ab:", min_size=1, max_size=3)


@given(st.sets(st.tuples(NAMES, NAMES, st.none() | NAMES), min_size=2))
def test_no_two_combinations_of_tenant_user_and_salt_meet(combinations):
    scopes = [scope_of(*names, defaults={"scope": "user"}) for names in combinations]

    assert len({scope.namespace for scope in scopes}) == len(combinations)
    assert len({scope.sender for scope in scopes}) == len({names[0] for names in combinations})


def test_a_client_salt_ends_sharing_unless_it_is_ignored():
    assert scope_of("a", salt="x").sharing is Sharing.NONE
    assert scope_of("a", salt="x", client_salt="ignore") == scope_of("a")
    assert scope_of("a", salt="x", defaults={"client_salt": "ignore"}) == scope_of("a")


def test_a_group_is_apart_from_a_tenant_of_its_name_and_from_its_former_self():
    members = {"a": {"group": "g"}, "b": {"group": "g"}, "g": {}}
    group = scope_of("a", tenants=members)

    assert scope_of("b", tenants=members) == group
    assert not set(scope_of("g", tenants=members)[:2]) & set(group[:2])
    assert scope_of("a", tenants=members | {"b": {}}).namespace != group.namespace


def test_a_new_secret_rotates_every_namespace():
    assert scope_of("a").namespace != scope_of("a", secret=Secret(b"t" * 32)).namespace


@given(st.sampled_from(Sharing), st.integers(0, 68), st.text(max_size=80))
def test_stamps_cannot_be_forged(sharing, position, junk):
    stamper, stamp = Stamper(b"k" * 32), Stamp(one_off()._replace(sharing=sharing))
    signed = stamper.sign(stamp, "id")
    altered = signed[:position] + ("B" if signed[position] == "A" else "A") + signed[position + 1 :]

    assert stamper.verify(signed, "id") == stamp
    assert Stamper(b"x" * 32).verify(signed, "id") is None
    for forged in (altered, junk, signed[:32] + junk, None):
        assert stamper.verify(forged, "id") is None


def test_stored_keys_depend_on_secret_and_namespace_and_not_on_the_run():
    keys = [hashlib.sha256(bytes(length)).digest() for length in range(4)]
    cipher, namespace = BlockKeyCipher(b"k" * 32), os.urandom(16)
    stored = cipher.seal(namespace, keys)

    assert [len(key) for key in stored] == [32] * 4
    assert cipher.seal(namespace, keys[2:]) == stored[2:]
    others = [
        *keys,
        *cipher.seal(os.urandom(16), keys),
        *BlockKeyCipher(b"x" * 32).seal(namespace, keys),
    ]
    assert not set(others) & set(stored)
    masks = {int.from_bytes(a) ^ int.from_bytes(b) for a, b in zip(keys, stored, strict=True)}
    assert len(masks) == len(keys)


def test_stored_keys_stay_the_same_between_releases():
    """A shared store outlives an upgrade, and its blocks are filed under these."""
    requester = Requester(b"n" * 16, b"v" * 16, Sharing.FULL)
    placement = place(Stamp(requester, public_tokens=16), 16)

    stored = BlockKeyCipher(b"k" * 32).seal_prompt(placement, [b"a" * 16, b"b" * 16])

    assert [key.hex() for key in stored] == [
        "b65e971528709281c358716e190b8279",
        "642ce68a2345e4466e87c0abdae171e2",
    ]
