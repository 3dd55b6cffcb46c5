"""Finds one record in a version."""

import itertools
from typing import Any

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.runner import batches
from jori.schemas.manifest import Manifest
from jori.tasks.report.rows import rows_with_ids


def find_record(output: str, manifest: Manifest, record_id: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its row in `signals`, and its row in `kept` or `rejected`."""

    def search(name: str) -> list[tuple[str, dict[str, Any]]]:
        return [(name, row) for row in rows_with_ids(f"{output}/{name}", [record_id])]

    for names in batches(manifest.tables["signals"].files, lambda _: 1, storage.REQUESTS_AT_ONCE):
        for name, signals in itertools.chain(*storage.overlapped(output, search, names)):
            table = "rejected" if signals["stage"] else "kept"
            return signals, search(name.replace("/signals/", f"/{table}/"))[0][1]
    raise UserError(f"Version {manifest.version} of {output} has no record with the id {record_id!r}.")
