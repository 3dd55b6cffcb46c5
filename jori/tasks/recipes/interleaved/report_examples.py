"""What the chosen interleaved rows say. Text comes only from the kept and rejected tables, where it is masked."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from jori.infra.runner import Runner
from jori.schemas.manifest import Manifest
from jori.tasks.engine.report.fetch import fetch_rows, shortened
from jori.tasks.engine.report.summary import Picture, Row

_EXCERPT_CHARS, _BLOCK_CHARS, _BLOCKS = 300, 400, 7
_COLUMNS = ("id", "excerpt", "texts", "images", "image_info.list.element.width", "image_info.list.element.height")


class Content(NamedTuple):
    excerpt: str
    blocks: list[str | Picture]  # how a kept document opens
    more_blocks: int


def fetch_contents(runner: Runner, output: str, manifest: Manifest, rows: Iterable[Row]) -> dict[str, Content]:
    wanted = [("rejected" if row.stage else "kept", row.file, row.id) for row in rows]
    return fetch_rows(runner, output, manifest, wanted, _COLUMNS, _content)


def _content(row: dict[str, Any]) -> Content:
    if "texts" not in row:
        return Content(row.get("excerpt") or "", [], 0)
    places = list(zip(row["texts"], row["images"], row["image_info"], strict=True))
    blocks = [
        Picture(None, image, info["width"], info["height"], None) if image else shortened(text, _BLOCK_CHARS)
        for text, image, info in places[:_BLOCKS]
    ]
    excerpt = shortened("\n\n".join(filter(None, row["texts"])), _EXCERPT_CHARS)
    return Content(excerpt, blocks, len(places) - len(blocks))
