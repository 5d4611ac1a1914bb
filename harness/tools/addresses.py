"""Which addresses web_fetch may connect to."""

from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# Older Pythons count most of the first as global; the second is a cloud platform's own host address.
_SPECIAL = (ip_network("192.0.0.0/24"), ip_network("168.63.129.16/32"))


def is_public(address: str) -> bool:
    """An IPv6 address that carries an IPv4 one is judged by that."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        inner = IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip.sixtofour
        return is_public(str(inner)) if inner else ip in _GLOBAL_UNICAST and ip.is_global
    return ip.is_global and not ip.is_multicast and not any(ip in network for network in _SPECIAL)


def is_allowed(host: str, port: int, allow_hosts: Sequence[str]) -> bool:
    """An entry is `host`, for any port, or `host:port`."""
    name = f"[{host}]" if ":" in host else host
    return any(entry.lower() in (name.lower(), f"{name.lower()}:{port}") for entry in allow_hosts)
