"""The rule for addresses, as a pure function. Nothing here connects or looks a name up."""

import pytest

from prefixwall.engines.public_hosts import is_public

PRIVATE = [
    *("0.0.0.0", "10.1.2.3", "100.100.100.200", "127.0.0.1", "168.63.129.16", "169.254.169.254"),
    *("172.16.0.1", "192.0.0.192", "192.168.1.1", "198.18.0.1", "224.0.0.1", "255.255.255.255"),
]


@pytest.mark.parametrize("form", ["{}", "::ffff:{}", "64:ff9b::{}"])
def test_an_ipv4_address_is_judged_alike_in_each_form(form):
    assert is_public(form.format("93.184.216.34"))
    assert [address for address in PRIVATE if is_public(form.format(address))] == []


def test_only_native_global_ipv6_is_public():
    local = ["::", "::1", "fe80::1", "fe80::1%eth0", "fec0::1", "fd00:ec2::254", "ff0e::1"]
    tunnels = ["::10.0.0.1", "::ffff:0:10.0.0.1", "64:ff9b:1::a00:1", "2002:a00:1::", "2001::a00:1"]

    assert is_public("2606:2800:220:1::1")
    assert [*filter(is_public, local + tunnels)] == []


def test_a_spelling_that_a_resolver_may_read_otherwise_is_not_public():
    assert [*filter(is_public, ["2130706433", "0177.0.0.1", "0x7f.1", "127.1", "a.test", ""])] == []
