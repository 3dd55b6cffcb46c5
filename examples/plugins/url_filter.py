"""Rejects pages by their address. Add it to any flow with --set plugins=examples/plugins/url_filter.py."""

import re

import jori

BLOCKED = ["casino.example", "example.com/blog/first-loaf"]  # hosts with their subdomains, or sections of a site
PATTERN = re.compile(rf"https?://([^/?#]*[.@])?({'|'.join(map(re.escape, BLOCKED))})([:/?#]|$)", re.IGNORECASE)


@jori.signal(max=0)
def blocked_url(sample: jori.Sample) -> float:
    """Whether the page's address is on the block list."""
    return PATTERN.match(sample.url or "") is not None
