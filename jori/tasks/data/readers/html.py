"""HTML as plain text and images in reading order, and the main content of a web page."""

from typing import Any
from urllib.parse import urljoin

import numpy as np
from selectolax.lexbor import LexborHTMLParser

from jori.tasks.data.html import main_content
from jori.tasks.data.html.images import Image
from jori.tasks.data.html.parsing import parse
from jori.tasks.data.html.tree import Tree
from jori.tasks.data.html.writing import write


def parse_html(text: str) -> Tree:
    return Tree(parse(text.encode()))


def blocks_of(tree: Tree) -> list[str | Image]:
    """All that a browser would show."""
    return write(tree, main_content.unseen(tree), np.zeros(tree.size, bool), icons=True)


def read_html(
    content: bytes, url: str | None = None, charset: str | None = None
) -> tuple[list[str | Image], dict[str, Any]]:
    """`url` and `charset` are what a crawler recorded. With a `url`, the addresses of images are absolute."""
    page = parse(content, charset)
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
