"""Which network addresses a URL from a data set may lead to."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_NAT64 = ip_network("64:ff9b::/96")
_IPV6_GLOBAL_UNICAST = ip_network("2000::/3")
# Blocks that some Python releases call global: protocol assignments, Teredo, 6to4 and documentation.
_SPECIAL = [ip_network(block) for block in ("192.0.0.0/24", "2001::/23", "2002::/16", "3fff::/20")]


def is_public_address(text: str) -> bool:
    """Whether `text` is a unicast IP address on the open internet. Anything unparsable is not."""
    try:
        address = ip_address(text)
    except ValueError:
        return False
    if isinstance(address, IPv6Address):
        if address.ipv4_mapped or address in _NAT64:
            address = IPv4Address(address.packed[-4:])
        elif address not in _IPV6_GLOBAL_UNICAST:
            return False
    return address.is_global and not address.is_multicast and not any(address in block for block in _SPECIAL)
