"""How this host reaches another."""

import ipaddress
import socket

from mrc_ds.system.errors import Failure


def address_of(host: str) -> str:
    """The IPv4 address if there is one, as a name's IPv6 address is often only link-local."""
    try:
        found = socket.getaddrinfo(host, None)
    except socket.gaierror as error:
        raise Failure(
            f"{socket.gethostname()} cannot resolve {host}, the name of rank 0's node: {error.strerror}.\n"
            "Give the launcher, or MASTER_ADDR, that node's IP address."
        ) from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def interface_toward(address: str) -> str | None:
    """The network interface whose address this host uses to talk to that one."""
    import psutil

    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))  # sends nothing: the kernel only chooses the route
        own = probe.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == own for entry in entries):
            return name
    return None
