"""The domain that a platform's or a dataset's name gives away."""

import functools
import re

_NAMES = {
    "mobile": "mobile android iphone ipad ios phone smartphone aitw aitz amex coat odyssey guiodyssey rico ricosca "
    "ricoig ui.refexp uibert widget.captioning",
    "desktop": "desktop windows mac macos ubuntu linux omniact groundcua agentnet",
    "web": "web webui browser seeclick guienv miniwob mind2web fineweb guide",
}
_WORDS = {
    domain: re.compile(rf"(?<![a-z])({'|'.join(names.split())})(?![a-z])", re.IGNORECASE)
    for domain, names in _NAMES.items()
}


@functools.lru_cache(1024)
def domain_named(name: str) -> str | None:
    """None if it suggests several."""
    found = [domain for domain, words in _WORDS.items() if words.search(name)]
    return found[0] if len(found) == 1 else None
