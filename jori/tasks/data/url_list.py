"""Blocklists of domains and URL prefixes, held as sorted 64-bit hashes."""

import itertools
import re
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

import numpy as np
import xxhash

_DOMAIN = re.compile(r"[a-z0-9_-]++(?:\.[a-z0-9_-]++)*+")
_HOSTS_LINE = re.compile(r"(?:\d+\.\d+\.\d+\.\d+|[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*(?:%\w+)?)\s+(.*)")
_ADBLOCK = re.compile(r"\|\|([\w.-]+)\^")
_ADDRESS = re.compile(r"(?:[a-z][a-z0-9+.-]*://|//)?(?:[^/?#]*@)?(\[[0-9a-f:]+\]|[\w.-]+)(?::\d*)?([/?][^#]*)?(?:#|$)")
_COMMENT = re.compile(r"\s#")
_ENDS_OF_PREFIXES = re.compile(r"(?=[/?&])|(?<=[=?])|$")
_MOST_CHARS, _MOST_LABELS, _MOST_PREFIXES = 2048, 8, 32


def ascii_host(host: str) -> str:
    """Takes it in lower case."""
    if host.isascii():
        return host
    labels = host.split(".")
    return ".".join(label if label.isascii() else f"xn--{label[:63].encode('punycode').decode()}" for label in labels)


def _split(url: str) -> tuple[str, str] | None:
    """The host and what follows it, without the differences between spellings of one address."""
    if not (found := _ADDRESS.match(url[:_MOST_CHARS].strip().lower().replace("\\", "/"))):
        return None
    rest = unquote(found[2] or "").lower()
    return ascii_host(found[1].strip(".")), f"/{rest}" if rest.startswith("?") else rest


def entries_of(line: str) -> Sequence[str] | None:
    """A line's domains or URL prefix. None if it is in no known form."""
    line = line.strip().lower()
    if _DOMAIN.fullmatch(line):
        return (line,)
    if not line or line.startswith(("#", "!", "[adblock")):
        return ()
    line = _COMMENT.split(line, 1)[0].rstrip()
    if hosts := _HOSTS_LINE.fullmatch(line):
        return [ascii_host(name) for name in hosts[1].partition("#")[0].split() if "." in name]  # not localhost
    if adblock := _ADBLOCK.fullmatch(line):
        line = adblock[1]
    if "##" in line or not (parts := _split(line.removeprefix("*."))) or not parts[0]:
        return None
    host, prefix = parts[0], parts[1].rstrip("/")
    return (host.removeprefix("www.") + prefix if prefix else host,)


def entry_key(entry: str) -> int:
    return xxhash.xxh3_64_intdigest(entry.encode(errors="replace"))


def _entries_covering(url: str) -> Iterator[str]:
    if not (parts := _split(url)):
        return
    labels, rest = parts[0].split("."), parts[1]
    is_number = labels[-1].isdecimal()
    starts = (0,) if is_number else {0, *range(max(len(labels) - _MOST_LABELS, 0), len(labels))}
    ends = {0, *(end.start() for end in itertools.islice(_ENDS_OF_PREFIXES.finditer(rest), _MOST_PREFIXES))}
    for start in starts:
        host = ".".join(labels[start:])
        yield from (host + rest[:end] for end in ends)


def are_listed(urls: Sequence[str | None], keys: np.ndarray) -> np.ndarray:
    """`keys` is sorted, and not empty."""
    candidates = [list(map(entry_key, _entries_covering(url or ""))) for url in urls]
    flat = np.fromiter(itertools.chain.from_iterable(candidates), np.uint64)
    found = keys[np.minimum(np.searchsorted(keys, flat), len(keys) - 1)] == flat
    rows = np.repeat(np.arange(len(urls)), np.array(list(map(len, candidates)), np.int64))
    return np.bincount(rows[found], minlength=len(urls)) > 0
