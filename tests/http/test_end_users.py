"""How a body names its end user. Claude Code names a session too, and only that is left out."""

import json
from itertools import count
from uuid import UUID

import pytest

from tests.http.guarded_app import GuardedApp

DEVICE, OTHER_DEVICE = "a1" * 32, "b2" * 32
ACCOUNT, OTHER_ACCOUNT = str(UUID(int=2**100)), str(UUID(int=2**101))
SESSIONS = (str(UUID(int=number)) for number in count(1))


def as_json(device=DEVICE, account="", **more):
    fields = {"device_id": device, "account_uuid": account, "session_id": next(SESSIONS)}
    return json.dumps(fields | more, separators=(",", ":"))


def as_text(device=DEVICE, account=""):
    return f"user_{device}_account_{account}_session_{next(SESSIONS)}"


def scopes(*ids):
    guarded = GuardedApp()
    return {guarded.post("app", json={"metadata": {"user_id": id_}}).headers["salt"] for id_ in ids}


@pytest.mark.parametrize("account", ["", ACCOUNT])
def test_one_users_sessions_share_a_scope(account):
    ids = [write(account=account) for write in (as_json, as_json, as_text, as_text)]

    assert len(scopes(*ids, as_json(account=account, parent_session_id=next(SESSIONS)))) == 1


def test_a_proxy_may_move_the_id_to_another_field():
    moved = {GuardedApp().post("app", json={"user": as_json()}).headers["salt"]}

    assert moved == scopes(as_json())


@pytest.mark.parametrize("write", [as_json, as_text])
def test_another_device_or_account_is_another_user(write):
    accounts = ("", ACCOUNT, OTHER_ACCOUNT)
    ids = [write(device, account) for device in (DEVICE, OTHER_DEVICE) for account in accounts]

    assert len(scopes(*ids)) == len(ids)


def test_extra_metadata_keeps_users_of_one_device_apart():
    assert len(scopes(as_json(), as_json(user="ann"), as_json(user="bob"))) == 3
    assert len(scopes(as_json(user="ann"), as_json(user="ann"))) == 1


def test_ids_that_only_look_alike_are_taken_whole():
    ids = [
        as_json(),
        *(as_json(device) for device in ("", "", "kiosk", "kiosk", None, None)),
        *(as_text(device) for device in ("", "", "kiosk", "kiosk")),
        *(as_json(session_id=name) for name in ("ann", "bob", 1)),
        *(as_json(parent_session_id=name) for name in ("ann", "bob")),
        *(f"user_{DEVICE}_account__session_{name}" for name in ("ann", "bob")),
        *(f"{as_text()}{tail}" for tail in ("\n", "_ann", "_bob")),
        *(json.dumps({"session_id": next(SESSIONS)}) for _ in range(2)),
        json.dumps({"account_uuid": "", "device_id": DEVICE}),
        *(DEVICE, f"user_{DEVICE}_account_", "{", "[]", '{"a":' + "[" * 1000),
    ]

    assert len(scopes(*ids)) == len(ids)


@pytest.mark.parametrize("tenant", ["acme", "app"])
def test_each_field_names_the_same_user_by_text_or_number(tenant):
    guarded = GuardedApp()

    def salts(name):
        bodies = [{"user": name}, {"safety_identifier": name}, {"metadata": {"user_id": name}}]
        return {guarded.post(tenant, json=body).headers["salt"] for body in bodies}

    assert salts(0) == salts("0")
    assert len(salts(0) | salts(1)) == 2
    assert not salts(0) & salts(None)


@pytest.mark.parametrize("name", [True, 1.5, ["ann"], {"id": "ann"}, "a" * 5000], ids=type)
def test_a_name_that_cannot_be_read_is_refused_unless_users_are_pooled(name):
    pooled = GuardedApp(defaults={"scope": "pooled"})
    headers = {"x-prefixwall-tenant": "guest"}

    assert GuardedApp().post(json={"user": name}).status_code == 400
    assert pooled.post("edge", json={"user": name}, headers=headers).status_code == 200


RELAYED = {"x-prefixwall-tenant": "acme", "x-prefixwall-scope": f"full {'o' * 43} {'s' * 43}"}


@pytest.mark.parametrize("value", ["", "tenant", f"request {'c' * 43}", f"tenant {'c' * 44}"])
def test_a_gateways_header_for_what_is_common_must_be_valid(value):
    response = GuardedApp().post("edge", json={}, headers=RELAYED | {"x-prefixwall-common": value})

    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_scope")


def test_only_a_gateway_is_heard_on_users_and_only_within_one_tenant():
    guarded = GuardedApp()
    headers = RELAYED | {"x-prefixwall-common": f"pooled {'c' * 43}", "x-prefixwall-user": "bob"}

    def requester(key, headers=None):
        assert guarded.post(key, json={"user": "ann"}, headers=headers).status_code == 200
        return guarded.requester

    relayed = [requester("edge", headers | {"x-prefixwall-tenant": n}) for n in ("acme", "globex")]
    assert requester("acme", headers) == requester("acme")
    assert len({each.common for each in (*relayed, requester("acme"))}) == 3


def test_a_second_field_does_not_replace_the_name_that_a_backend_has_set():
    guarded = GuardedApp()

    def tenant_salt(**options):
        return guarded.post("acme", **options).headers["salt"]

    ann = tenant_salt(json={"user": "ann"})

    assert tenant_salt(json={"user": "ann", "safety_identifier": "ann"}) == ann
    assert tenant_salt(json={"user": "eve", "safety_identifier": "ann"}) != ann
    assert tenant_salt(json={"user": "ann", "metadata": {"user_id": "eve"}}) != ann
