"""HTML as plain text and images in reading order, and the main content of a web page."""

import codecs
import re
from contextlib import suppress
from typing import Any
from urllib.parse import urljoin

import numpy as np
from selectolax.lexbor import LexborHTMLParser

from jori.tasks.data.html import main_content
from jori.tasks.data.html.images import Image
from jori.tasks.data.html.parsing import parse
from jori.tasks.data.html.tree import Tree
from jori.tasks.data.html.writing import write
from jori.tasks.data.readers.records import decoded, is_utf8

_DECLARED = re.compile(rb"""<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*["']?([\w-]+)""", re.IGNORECASE)
# Browsers read these labels as their Windows supersets, and pages rely on it.
_SUPERSETS = {"euc_kr": "cp949", "iso8859-1": "cp1252", "shift_jis": "cp932", "gb2312": "gb18030", "gbk": "gb18030"}
_DECLARED_WITHIN = 1 << 15
_MAX_DAMAGE = 0.01  # of the bytes beyond ASCII
_ASCII = bytes(range(128))


def parse_html(text: str) -> Tree:
    return Tree(parse(text.encode()))


def blocks_of(tree: Tree) -> list[str | Image]:
    """All that a browser would show."""
    return write(tree, main_content.unseen(tree), np.zeros(tree.size, bool), icons=True)


def read_html(
    content: bytes, url: str | None = None, charset: str | None = None
) -> tuple[list[str | Image], dict[str, Any]]:
    """`url` and `charset` are what a crawler recorded. With a `url`, the addresses of images are absolute."""
    page = parse(_as_utf8(content, charset))
    head = _head_fields(page.document)
    metadata = {"title": head.get("title"), "url": head.get("canonical") or head.get("og:url")}
    tree = Tree(page, url or metadata["url"] or "")
    titles = [head[name] for name in ("title", "og:title") if name in head]
    blocks = write(tree, *main_content.select(tree, titles, head.get("og:site_name", "")), icons=False)
    if url:
        base = _resolved(url, head.get("base", ""))
        blocks = [
            block._replace(source=_resolved(base, block.source)) if isinstance(block, Image) else block
            for block in blocks
        ]
    return blocks, {name: value for name, value in metadata.items() if value}


def _head_fields(page: LexborHTMLParser) -> dict[str, str]:
    """They are looked for everywhere, since any stray text or image ends the head early."""
    fields: dict[str, str] = {}
    for node in page.css("title, base[href], link[rel=canonical], meta[property^='og:']"):
        if (tag := node.tag) == "meta":
            fields.setdefault(node.attrs.sget("property"), node.attrs.sget("content").strip())
        elif tag != "title":
            fields.setdefault("base" if tag == "base" else "canonical", node.attrs.sget("href").strip())
        elif node.parent and node.parent.tag not in ("svg", "symbol", "g"):
            fields.setdefault("title", " ".join(node.text().split()))
    return fields


def _resolved(base: str, address: str) -> str:
    try:
        return address if address.startswith(("https://", "http://")) else urljoin(base, address)
    except ValueError:
        return address


def _as_utf8(content: bytes, charset: str | None) -> bytes:
    """UTF-8 comes before the declaration, which an editor leaves as it was, and that before the server's default."""
    if is_utf8(content):
        return content.removeprefix(codecs.BOM_UTF8)
    declared = _DECLARED.search(content[:_DECLARED_WITHIN])
    for label in filter(None, (declared and declared[1].decode(), charset)):
        with suppress(LookupError, ValueError):
            name = codecs.lookup(label).name
            if name.startswith("utf") and name != "utf-8":
                continue
            # A server that cuts a teaser short may cut a character in two.
            text = content.decode(_SUPERSETS.get(name, name), "replace")
            if text.count("\ufffd") <= _MAX_DAMAGE * len(content.translate(None, _ASCII)):
                return text.encode()
    return decoded(content, "post").encode()
