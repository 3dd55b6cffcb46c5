"""For `jori view`: finds a row's record in the source again, since `rejected` holds only an excerpt of it."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.schemas.lineage import Lineage, Shard
from jori.schemas.manifest import Manifest
from jori.tasks.data.pii.mask import Tokens
from jori.tasks.data.pii.record import DEFAULT_TOKENS, mask_record
from jori.tasks.data.pii.references import holds_personal_data, mask_reference
from jori.tasks.data.readers.formats import read_chunks
from jori.tasks.data.readers.records import BadRow, Chunk, Part, Record
from jori.tasks.data.readers.sources import Source
from jori.tasks.data.text.normal import nfc

if TYPE_CHECKING:
    from jori.tasks.engine.recipe import Recipe

Span = tuple[int, int]  # of characters


@dataclass
class _Cursor:
    """How far a file has been read."""

    name: str
    records: Iterator[tuple[int, Record]] | None
    chunk: int = 0
    row: int = -1
    record: Record | None = None


def _numbered(chunks: Iterator[Chunk], name: str, rows_before: int, first_row: int) -> Iterator[tuple[int, Record]]:
    """Rows before `first_row` may be left out."""
    for chunk in chunks:
        records = chunk.records_from(max(first_row - rows_before, 1)) if chunk.records_from else chunk.records
        yield from ((rows_before + record.row, record) for record in records if record.file == name)
        rows_before += chunk.span


class StoredVersion:
    """A version, with the means to read what it was made from. One instance serves all its records."""

    def __init__(self, recipe: "Recipe", output: str, manifest: Manifest) -> None:
        self._recipe, self.output, self.manifest = recipe, output, manifest
        self._reads_on = False
        self._cursor: _Cursor | None = None

    @cached_property
    def lineage(self) -> Lineage:
        """That of the recipe's own steps, which plugin signals may have followed."""
        lineage = versions.read_lineage(self.output, self.manifest.version)
        if not (lineage := versions.read_lineage(self.output, lineage.base) if lineage and lineage.base else lineage):
            raise UserError("The list of this version's source files has gone.")
        return lineage

    @cached_property
    def source(self) -> Source:
        """As it is now."""
        return self._recipe.find(self.manifest.source, self.output)

    def in_order(self) -> "StoredVersion":
        """A copy for one thread, which reads each file once if it is asked for rows in the source's order."""
        other = copy.copy(self)
        other._reads_on = True
        return other

    def source_record(self, signals: Mapping[str, Any]) -> Record:
        """Unmasked. Raises `UserError` unless its file is as the run found it."""
        names, wanted = self._names.get(signals["source_file"], ()), signals["source_row"]
        if len(names) != 1:
            raise UserError("Its source file cannot be told from others, since their names hold personal data.")
        (name,) = names
        shards = [shard for shard in self._shards.get(name, ()) if shard.rows_before < wanted]
        start = (shards[-1].chunk, shards[-1].rows_before) if shards else (0, 0)
        cursor = self._cursor
        # Reading on into the next chunk is cheaper than finding its start in a compressed file.
        if not cursor or cursor.name != name or cursor.row > wanted or start[0] > cursor.chunk + 1:
            cursor = _Cursor(name, self._records(name, *start, wanted))
        self._cursor, cursor.chunk = cursor if self._reads_on else None, start[0]
        if cursor.records is None:
            raise UserError("Its source file has changed or gone since this version was made.")
        while cursor.row < wanted and (found := next(cursor.records, None)):
            cursor.row, cursor.record = found
        if cursor.row != wanted or not cursor.record or isinstance(cursor.record.fields, BadRow):
            raise UserError("Its source file no longer gives this row.")
        return cursor.record

    def _is_unchanged(self, part: Part) -> bool:
        files = storage.overlapped(part.files[0].path, storage.stat, [file.path for file in part.files])
        return [file and file.stamp for file in files] == [self.lineage.inputs.get(name, "") for name in part.names]

    def _records(
        self, name: str, first_chunk: int, rows_before: int, first_row: int
    ) -> Iterator[tuple[int, Record]] | None:
        """A file's records with their rows in it, or None if it has changed."""
        part = self._parts.get(name)
        if part and part.kind == "posts":  # the rest of its bundle need not be parsed
            part = part._replace(names=(name,), files=(part.files[part.names.index(name)],))
        if not part or not self._is_unchanged(part):
            return None
        chunks = read_chunks(part, itertools.count(first_chunk), round(self._recipe.settings.shard_mb * (1 << 20)))
        return _numbered(chunks, name, rows_before, first_row)

    @cached_property
    def _parts(self) -> dict[str, Part]:
        return {name: part for part in self.source.parts for name in part.names}

    @cached_property
    def _names(self) -> dict[str, set[str]]:
        """The source's files by their names in the tables, which may be masked."""
        names, tokens = defaultdict(set), mask_tokens(self.manifest)
        for name in self.lineage.inputs:
            names[name].add(name)
            if holds_personal_data(name):
                names[mask_reference(name, tokens)].add(name)
        return names

    @cached_property
    def _shards(self) -> dict[str, list[Shard]]:
        """By file. Empty if the source has bundles of files, which have no more than one chunk each."""
        by_part = [list(shards) for _, shards in itertools.groupby(self.lineage.shards, lambda shard: shard.part)]
        return dict(zip(self.lineage.inputs, by_part, strict=True)) if len(by_part) == len(self.lineage.inputs) else {}


def mask_tokens(manifest: Manifest) -> dict[str, Any]:
    """The run's own, or for a flow that masks only its excerpts, the defaults."""
    pii = manifest.settings.get("pii")
    return DEFAULT_TOKENS | (pii.get("tokens", {}) if isinstance(pii, dict) else {})


def masked_content(content: Mapping[str, Any], tokens: Tokens) -> dict[str, Any]:
    """Masks `texts`, the turns of `messages` and all other columns as one record."""
    others = {name: value for name, value in content.items() if name not in ("texts", "messages")}
    texts, messages = content.get("texts") or [], content.get("messages") or []
    written = [*filter(None, texts), *(message["content"] for message in messages)]
    masked, others = mask_record(list(map(nfc, written)), others, tokens)
    in_turn = (text.decode() for text in masked)
    result = {"texts": [text and next(in_turn) for text in texts]} if texts else {}
    turns = [{"role": message["role"], "content": next(in_turn)} for message in messages]
    return others | result | ({"messages": turns} if turns else {})
