"""One version of an output, with all that has been read of it so far."""

import re
import threading
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from cachetools import LRUCache
from starlette.exceptions import HTTPException

from jori.api import Output, recipe_of
from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.schemas.manifest import Manifest
from jori.schemas.tables import VERDICT
from jori.tasks.data.pii.references import Reference, mask_reference
from jori.tasks.engine.recipe import Recipe
from jori.tasks.engine.reread import StoredVersion, mask_tokens, masked_content
from jori.tasks.engine.rules import PLUGIN_STAGE, REWRITE_STAGE, Rule
from jori.view.tables import Row, TableReader

_OPEN_VERSIONS = 2  # as many as a comparison needs
_IDS = ("id", "duplicate_of")


class Version:
    def __init__(self, output: str, manifest: Manifest) -> None:
        self.output, self.manifest = output, manifest
        self._tables: dict[str, TableReader] = {}
        self.searches: LRUCache[tuple[str, str], Any] = LRUCache(16)
        self.is_masked = any(traits.pii_masked for traits in manifest.traits.values())
        # Release 0.1.0, which stored no rules, masked a document's text but not its id, URL or file names.
        self.needs_masking = self.is_masked and manifest.rules is None

    @property
    def has_records(self) -> bool:
        return "signals" in self.manifest.tables

    def table(self, name: str) -> TableReader:
        if name not in self.manifest.tables:
            raise HTTPException(404, f"This version has no table {name}.")
        return self._tables.get(name) or self._tables.setdefault(
            name, TableReader(self.output, self.manifest.tables[name])
        )

    @property
    def signals(self) -> TableReader:
        return self.table("signals")

    @cached_property
    def rules(self) -> list[Rule]:
        """Those whose signals are stored."""
        rules = Output(self.output, self.manifest).rules if self.has_records else []
        return [rule for rule in rules if rule.signal in self.signals.schema.names]

    @cached_property
    def recipe(self) -> Recipe | None:
        """None for a plugin's recipe with steps of its own, since opening an output never runs code that it names."""
        try:
            return recipe_of(self.manifest, {})
        except UserError:
            return None

    @cached_property
    def stored(self) -> StoredVersion:
        assert self.recipe
        return StoredVersion(self.recipe, self.output, self.manifest)

    @cached_property
    def is_kept(self) -> np.ndarray:
        return self.signals.column("stage").is_null().to_numpy(zero_copy_only=False)

    @cached_property
    def is_final(self) -> np.ndarray:
        """Whether each row of `signals` is of what the funnel ends with, such as a chunk and not its document."""
        if "unit" not in self.signals.schema.names:
            return np.ones(self.signals.rows, bool)
        units = [stage.unit for stage in self.manifest.stages if stage.name not in (PLUGIN_STAGE, REWRITE_STAGE)]
        return self.signals.is_in("unit", units[-1:])

    def measures(self, table: str) -> list[str]:
        """The columns that hold numbers, the signals of rules first."""
        numeric = [field.name for field in self.table(table).schema if _is_number(field.type)]
        ruled = [rule.signal for rule in self.rules if rule.signal in numeric]
        return [name for name in dict.fromkeys([*ruled, *numeric]) if name not in VERDICT.names]

    def rows(self, table: str, places: Sequence[int], columns: Sequence[str] | None = None) -> list[Row]:
        """Fit to be shown, but for their ids and the locations of their images."""
        rows = self.table(table).take(places, columns)
        return list(map(self._masked_row, rows)) if self.needs_masking else rows

    def rows_by_id(
        self,
        table: str,
        ids: Collection[str],
        columns: Sequence[str] | None = None,
        at: Mapping[str, int] | None = None,
    ) -> dict[str, Row]:
        """`at` has their places in `signals`, which spares reading all its ids."""
        places = judged = {id: at[id] for id in ids} if at else self.signals.places_of(ids)
        if table != "signals":  # a row without signals, such as a page, may be in any file
            names = {self.signals.base_name(self.signals.file_at(place)) for place in judged.values()}
            places = self.table(table).places_of(ids, names if judged.keys() >= set(ids) else None)
        return dict(zip(places, self.rows(table, list(places.values()), columns), strict=True))

    def shown(self, reference: object) -> str:
        """An id, a file's name, a setting or a message, as it may reach the browser."""
        return mask_reference(str(reference), mask_tokens(self.manifest)) if self.is_masked else str(reference)

    def _masked_row(self, row: Row) -> Row:
        others = {name: value for name, value in row.items() if name not in (*_IDS, "images")}
        others |= {name: Reference(row[name]) for name in ("url", "source_file") if row.get(name)}
        return row | masked_content(others, mask_tokens(self.manifest))


def _is_number(type: pa.DataType) -> bool:
    return pa.types.is_floating(type) or pa.types.is_integer(type)


class OpenVersions:
    def __init__(self) -> None:
        self._versions: LRUCache[tuple[str, str], Version] = LRUCache(_OPEN_VERSIONS)
        self._lock = threading.Lock()

    def get(self, output: str, name: str | None) -> Version:
        """Without a name, whichever version is current now."""
        manifest = versions.current(output)
        if name and name != manifest.version:
            with self._lock:
                known = self._versions.get((output, name))
            manifest = known.manifest if known else _stored_manifest(output, name)
        with self._lock:
            version = self._versions.get((output, manifest.version)) or Version(output, manifest)
            self._versions[output, manifest.version] = version
        return version


def _stored_manifest(output: str, name: str) -> Manifest:
    if not (head := re.fullmatch(r"[\w-]+", name) and versions.read_head(f"{output}/versions/{name}")):
        raise HTTPException(404, "There is no such version. `jori gc` may have removed it.")
    return head.manifest


def all_manifests(output: str) -> list[Manifest]:
    """The newest first."""
    files = storage.list_files(f"{output}/versions", lambda name: name.endswith("/manifest.json"), depth=2)
    manifests = storage.overlapped(output, lambda file: versions.current(file.path.rpartition("/")[0]), files)
    made = {manifest.version: file.modified for manifest, file in zip(manifests, files, strict=True)}
    return sorted(manifests, key=lambda manifest: (manifest.created, made[manifest.version]), reverse=True)
