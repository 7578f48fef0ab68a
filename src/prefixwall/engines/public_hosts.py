"""The addresses from which a tenant may have the server fetch media."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

# These stand for the IPv4 address in their last 32 bits: mapped addresses, and NAT64's.
_EMBEDDING = (ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96"))
_IPV6_UNICAST = ip_network("2000::/3")
# `is_global` passes all or part of each of these, in some or all Python releases.
_NOT_PUBLIC = (
    ip_network("168.63.129.16/32"),  # Azure's host agent
    ip_network("192.0.0.0/24"),  # Protocol assignments
    ip_network("192.88.99.0/24"),  # 6to4 relays
    ip_network("224.0.0.0/4"),  # Multicast
    ip_network("2001::/23"),  # Protocol assignments, among them Teredo's tunnels to IPv4
    ip_network("2002::/16"),  # 6to4's tunnels to IPv4
    ip_network("3fff::/20"),  # Documentation
)


def is_public(text: str) -> bool:
    """False for anything but an address in its usual spelling."""
    try:
        address = ip_address(text)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        if any(address in network for network in _EMBEDDING):
            address = IPv4Address(address.packed[-4:])
        elif address not in _IPV6_UNICAST:
            return False
    return address.is_global and not any(address in network for network in _NOT_PUBLIC)
