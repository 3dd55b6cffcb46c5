"""Fetches the chosen rows from a version's tables."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import Any

from jori.infra import storage
from jori.infra.runner import Runner, batches
from jori.schemas.manifest import Manifest, Table
from jori.tasks.engine.lookup import rows_with_ids
from jori.tasks.engine.report.summary import Row, Summary, file_groups

_FILES_PER_TASK = 16


def duplicate_pairs(runner: Runner, output: str, manifest: Manifest, summary: Summary) -> list[tuple[Row, ...]]:
    """The least alike duplicates, each with the row that stays, unless that is in an earlier OUTPUT."""
    duplicates = summary.shown("duplicates")
    originals = find_rows(runner, output, manifest.tables["signals"], {row.duplicate_of for row in duplicates})
    return [(row, originals[row.duplicate_of]) if row.duplicate_of in originals else (row,) for row in duplicates]


def find_rows(runner: Runner, output: str, signals: Table, ids: Collection[str]) -> dict[str, Row]:
    """For ids whose shard is unknown, such as the one that a duplicate names."""
    found = runner.map("report rows", partial(_find, ids), file_groups(output, signals)) if ids else []
    return {row.id: row for rows in found for row in rows}


def _find(ids: Collection[str], files: list[tuple[int, str]]) -> list[Row]:
    paths = [path for _, path in files]
    found = storage.overlapped(paths[0], lambda path: rows_with_ids(path, ids), paths)
    return [Row.of(path, row) for path, rows in zip(paths, found, strict=True) for row in rows]


def fetch_rows(
    runner: Runner,
    output: str,
    manifest: Manifest,
    wanted: Iterable[tuple[str, str, str]],
    columns: Sequence[str] | None = None,
    digest: Callable[[dict[str, Any]], Any] = dict,
) -> dict[str, Any]:
    """By id, for each table, `Row.file` and id that is there. `digest` cuts a row down before it travels."""
    names = {
        (table, name.rpartition("/")[2]): name for table, listed in manifest.tables.items() for name in listed.files
    }
    ids = defaultdict(set)
    for table, file, id in wanted:
        if (table, file) in names:
            ids[f"{output}/{names[table, file]}"].add(id)
    tasks = list(batches(sorted(ids.items()), lambda _: 1, _FILES_PER_TASK))
    parts = runner.map("report texts", partial(_fetch, columns, digest), tasks)
    return {id: row for part in parts for id, row in part.items()}


def _fetch(
    columns: Sequence[str] | None, digest: Callable[[dict[str, Any]], Any], jobs: list[tuple[str, set[str]]]
) -> dict[str, Any]:
    found = storage.overlapped(jobs[0][0], lambda job: rows_with_ids(*job, columns), jobs)
    return {row["id"]: digest(row) for rows in found for row in rows}


def shortened(text: str, chars: int) -> str:
    return text if len(text) <= chars else text[:chars] + "…"


def without_middle(text: str, chars: int) -> str:
    """For a question or an answer, whose options or result come last."""
    left_out = len(text) - chars
    return (
        text
        if left_out <= 0
        else f"{text[: chars // 3]}\n[{left_out:,} more characters]\n{text[chars // 3 + left_out :]}"
    )
