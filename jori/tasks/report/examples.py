"""Fetches what the chosen rows say. Text comes only from the kept and rejected tables, where it is masked."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

from jori.infra import storage
from jori.infra.runner import Runner, batches
from jori.schemas.manifest import Manifest, Table
from jori.tasks.report.images import Picture
from jori.tasks.report.rows import rows_with_ids
from jori.tasks.report.summary import Row, file_groups

_FILES_A_TASK = 16
_EXCERPT_CHARS, _BLOCK_CHARS, _BLOCKS = 300, 400, 7
_COLUMNS = ("id", "excerpt", "texts", "images", "image_info.list.element.width", "image_info.list.element.height")


class Content(NamedTuple):
    excerpt: str
    blocks: list[str | Picture]  # how a kept document opens
    more_blocks: int


def find_rows(runner: Runner, output: str, signals: Table, ids: Collection[str]) -> dict[str, Row]:
    """For ids whose shard is unknown, such as the one that a duplicate names."""
    found = runner.map("report rows", partial(_find, ids), file_groups(output, signals)) if ids else []
    return {row.id: row for rows in found for row in rows}


def _find(ids: Collection[str], files: list[tuple[int, str]]) -> list[Row]:
    paths = [path for _, path in files]
    found = storage.overlapped(paths[0], lambda path: rows_with_ids(path, ids), paths)
    return [Row.of(path, row) for path, rows in zip(paths, found, strict=True) for row in rows]


def fetch_contents(runner: Runner, output: str, manifest: Manifest, rows: Iterable[Row]) -> dict[str, Content]:
    names = {
        (table, name.rpartition("/")[2]): name
        for table in ("kept", "rejected")
        for name in manifest.tables[table].files
    }
    ids = defaultdict(set)
    for row in rows:
        ids[f"{output}/{names['rejected' if row.stage else 'kept', row.file]}"].add(row.id)
    parts = runner.map("report texts", _fetch, list(batches(sorted(ids.items()), lambda _: 1, _FILES_A_TASK)))
    return {id: content for part in parts for id, content in part.items()}


def _fetch(jobs: list[tuple[str, set[str]]]) -> dict[str, Content]:
    found = storage.overlapped(jobs[0][0], lambda job: rows_with_ids(*job, _COLUMNS), jobs)
    return {row["id"]: _content(row) for rows in found for row in rows}


def _content(row: dict[str, Any]) -> Content:
    if "texts" not in row:
        return Content(row.get("excerpt") or "", [], 0)
    places = list(zip(row["texts"], row["images"], row["image_info"], strict=True))
    blocks = [
        Picture(None, image, info["width"], info["height"], None) if image else _shortened(text, _BLOCK_CHARS)
        for text, image, info in places[:_BLOCKS]
    ]
    excerpt = _shortened("\n\n".join(filter(None, row["texts"])), _EXCERPT_CHARS)
    return Content(excerpt, blocks, len(places) - len(blocks))


def _shortened(text: str, chars: int) -> str:
    return text if len(text) <= chars else text[:chars] + "…"
