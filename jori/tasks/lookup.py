"""Finds one record in a version. A record's rows lie in the files of one name, one in each table."""

import itertools
from collections.abc import Sequence
from typing import Any

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import batches
from jori.schemas.manifest import Manifest
from jori.schemas.tables import VERDICT
from jori.tasks.report.rows import rows_with_ids

Columns = dict[str, Any]
_VERDICT_TABLES = ("signals", "kept", "rejected")


def find_record(output: str, manifest: Manifest, record_id: str) -> tuple[Columns, Columns]:
    """Its row in `signals`, and its columns in all other tables. A document with pages also has `parts`."""
    if found := _search(output, manifest, record_id):
        file, signals = found
        record = _columns(output, manifest, file, record_id, "rejected" if signals["stage"] else "kept")
        if signals.get("document") == record_id and "pages" in manifest.tables:
            record["parts"] = _parts(output, manifest, file, record_id)
        return signals, record

    # A page with Markdown has no signals of its own.
    problem = f"Version {manifest.version} of {output} has no record with the id {record_id!r}."
    if "#" in record_id and (found := _search(output, manifest, record_id.rpartition("#")[0])):
        file, whole = found
        if record := _columns(output, manifest, file, record_id):
            place = {"id": record_id, "source_file": whole["source_file"], "source_row": record.get("page")}
            return dict.fromkeys(VERDICT.names) | place | {"unit": "pages"}, record
        if whole["stage"]:
            problem += f" {whole['id']!r} was rejected at {whole['stage']} as {whole['reason']}."
    raise UserError(problem)


def _search(output: str, manifest: Manifest, record_id: str) -> tuple[str, Columns] | None:
    """The base name of its file, and its row in `signals`."""

    def search(name: str) -> list[tuple[str, Columns]]:
        return [(name.rpartition("/")[2], row) for row in rows_with_ids(f"{output}/{name}", [record_id])]

    some = batches(manifest.tables["signals"].files, lambda _: 1, storage.REQUESTS_AT_ONCE)
    return next(
        (found for names in some for found in itertools.chain(*storage.overlapped(output, search, names))), None
    )


def _rows(
    output: str,
    manifest: Manifest,
    table: str,
    file: str,
    id: str,
    key: str = "id",
    columns: Sequence[str] | None = None,
) -> list[Columns]:
    names = [name for name in manifest.tables[table].files if name.endswith(f"/{file}")]
    return [row for name in names for row in rows_with_ids(f"{output}/{name}", [id], columns, key)]


def _columns(output: str, manifest: Manifest, file: str, record_id: str, *verdict_table: str) -> Columns:
    tables = [*(name for name in manifest.tables if name not in _VERDICT_TABLES), *verdict_table]
    rows = [row for table in tables for row in _rows(output, manifest, table, file, record_id)]
    return {name: value for row in rows for name, value in row.items()}


def _parts(output: str, manifest: Manifest, file: str, document: str) -> list[Columns]:
    """Its pages in order, then its chunks or items."""
    judged = _rows(output, manifest, "signals", file, document, "document", ("id", "unit", "stage", "reason", "pages"))
    read = [
        {
            "id": row["id"],
            "unit": "pages",
            "stage": None,
            "reason": None,
            "pages": [row["page"]],
            "method": row["method"],
        }
        for row in _rows(output, manifest, "pages", file, document, "document", ("id", "page", "method"))
    ]
    pages = sorted(read + [row for row in judged if row["unit"] == "pages"], key=lambda row: row["pages"])
    return pages + [row for row in judged if row["unit"] not in ("documents", "pages")]
