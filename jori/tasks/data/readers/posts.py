"""Markdown and HTML posts. A file is a record, and a bundle of them is one chunk."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jori.infra import storage
from jori.tasks.data.readers.html import Image
from jori.tasks.data.readers.records import BadRow, Chunk, Part, Record, one_chunk, read_files

# Parsing takes many times a post's size in memory.
MAX_POST_BYTES = 16 << 20
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*:", re.IGNORECASE)


def read_chunks(part: Part, numbers: Iterable[int], chunk_bytes: int) -> Iterator[Chunk]:
    return one_chunk(numbers, _records(part))


def _records(part: Part) -> Iterator[Record]:
    for name, _, content in read_files(part, _read):
        fields: dict[str, Any] | BadRow
        try:
            fields = _fields(name, content)
        except BadRow as bad:
            fields = BadRow(bad.reason, bad.detail, id=name)
        yield Record(name, 1, fields)


def _read(file: storage.File) -> bytes | None:
    if file.size > MAX_POST_BYTES:
        return None
    with storage.open_file(file) as stream:
        return stream.read()


def _fields(name: str, content: bytes | None) -> dict[str, Any]:
    if content is None:
        raise BadRow("too_large", f"The post is over the limit of {MAX_POST_BYTES >> 20} MiB.")
    if name.lower().endswith((".html", ".htm")):
        from jori.tasks.data.readers.html import read_html

        blocks, metadata = read_html(content)
    else:
        from jori.tasks.data.readers.markdown import read_markdown

        blocks, metadata = read_markdown(content, mdx=name.lower().endswith(".mdx"))
    return _layout(name, blocks, metadata, lambda source: _from_root(source, name))


def page_fields(url: str, content: bytes, charset: str | None) -> dict[str, Any]:
    """A crawled page. Its URL is the one that was fetched, whatever the page claims."""
    from jori.tasks.data.readers.html import read_html

    blocks, metadata = read_html(content, url, charset)
    if (canonical := metadata.pop("url", url)) != url:
        metadata["canonical_url"] = canonical
    return _layout(url, blocks, metadata, str) | {"url": url}


def _layout(id: str, blocks: list[str | Image], metadata: dict[str, Any], path: Callable[[str], str]) -> dict[str, Any]:
    return {
        "id": id,
        "texts": [block if isinstance(block, str) else None for block in blocks],
        "images": [
            {"path": path(block.source), "alt": block.alt} if isinstance(block, Image) else None for block in blocks
        ],
        "metadata": metadata,
    }


def _from_root(reference: str, post: str) -> str:
    """A post names its images from its own folder, and a record from the source's."""
    if reference.startswith("//"):
        return f"https:{reference}"
    if _SCHEME.match(reference):
        return reference
    path = re.split("[?#]", reference)[0].replace("\\", "/")
    return posixpath.normpath(posixpath.join(posixpath.dirname(post), path)).lstrip("/")
