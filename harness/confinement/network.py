"""Which addresses the host may connect to for a run: for `fetch`, `web_fetch` and the proxy of commands."""

import asyncio
import socket
import urllib.request
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from harness.confinement.hosts import Host, covered
from harness.confinement.own_ports import is_own
from harness.confinement.policy import Permissions
from harness.confinement.workspace_policy import WorkspacePolicy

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


def check_host(policy: WorkspacePolicy, host: Host) -> None:
    """Raises Refused unless the policy allows this name and port."""
    if not policy.net and not covered(host, policy.hosts):
        allowed = ", ".join(policy.hosts) or "none"
        flag = policy.host_flag(host.short)
        policy.refuse(f"Connecting to {host.short} is refused. The allowed hosts are: {allowed}.", flag)


def upstream_proxy(policy: WorkspacePolicy, host: Host, scheme: str) -> str | None:
    """The user's own proxy, for a host that they named. It looks the name up, so no other can be checked."""
    proxies = urllib.request.getproxies_environment()
    if not (proxy := proxies.get(scheme) or proxies.get("all")) or not _is_named(
        host, policy.permissions.hosts
    ):
        return None
    check_host(policy, host)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    is_local = host.name in ("localhost", "::1") or host.name.startswith("127.")
    return (
        None
        if is_local or not proxy.startswith("http://") or urllib.request.proxy_bypass(str(host))
        else proxy
    )


async def addresses_of(policy: WorkspacePolicy, host: Host, also_named: Sequence[str] = ()) -> list[str]:
    """Connect to these very addresses: a second look-up of the name could give others.

    A name that is not allowed is never looked up, since a look-up can carry data out too.
    """
    check_host(policy, host)
    found = await asyncio.get_running_loop().getaddrinfo(host.name, host.port, type=socket.SOCK_STREAM)
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if any(is_own(address, host.port) for address in addresses):
        policy.refuse(f"Connecting to {host.short} is refused: that port belongs to Onyx itself.")
    if not (_is_named(host, [*policy.permissions.hosts, *also_named]) or all(map(is_public, addresses))):
        policy.refuse(
            f"Connecting to {host.short} is refused: it is not a public address, so it must be named.",
            Permissions(hosts=(host.short,)).flags()[0],
        )
    return addresses


def _is_named(host: Host, patterns: Sequence[str]) -> bool:
    return covered(host, [each for each in patterns if not each.startswith("*")])
