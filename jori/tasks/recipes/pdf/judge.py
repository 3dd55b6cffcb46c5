"""Decides every document from what was measured of it. Nothing here opens an image or asks a model."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from jori.infra import cache, storage
from jori.infra.exchange import Inbox, gather, stash
from jori.infra.hashing import fingerprint
from jori.infra.runner import Runner
from jori.schemas.pdf import DocumentSettings
from jori.schemas.tables import SIGNATURE
from jori.tasks.engine.dedup import Entrants, enter, find_duplicates, partitions_factor
from jori.tasks.engine.rules import Verdict
from jori.tasks.engine.shards import ROWS_PER_TASK
from jori.tasks.recipes.pdf.exclusion import excluded
from jori.tasks.recipes.pdf.records import Document

_USUAL_DOCUMENTS, _MOST_DOCUMENTS, _MOST_PAGES = 256, 1024, 10_000
_ENTRANTS = pa.schema(
    {
        "key": pa.uint64(),
        "id": pa.string(),
        "content_hash": pa.uint64(),
        "signature_hash": pa.binary(16),
        "signature": SIGNATURE,
    }
)


class Group(NamedTuple):
    """The documents of one file in each table."""

    entries: list[str]
    verdicts: Inbox  # before dedup
    duplicates: Inbox
    dedup_threshold: float | None
    name: str


def judge(
    runner: Runner,
    output: str,
    scratch: str,
    entries: Mapping[str, cache.Entry],
    settings: DocumentSettings,
    benchmark_pages: tuple[str, ...],
) -> list[Group]:
    threshold = settings.dedup.threshold
    bundles = list(_bundles(entries))
    names = [[entries[id].name for id in bundle] for bundle in bundles]
    partitions = -(-len(entries) // ROWS_PER_TASK) * partitions_factor(threshold or 1)
    apply = partial(_apply_rules, output, scratch, settings, benchmark_pages, partitions)
    verdicts, entrants = zip(*runner.map("filters", apply, range(len(names)), names), strict=True)
    first_keys = np.arange(len(names), dtype=np.uint64) << np.uint64(32)
    duplicates = find_duplicates(runner, scratch, entrants, threshold or 1, first_keys)
    return [
        Group(own, verdict, duplicate, threshold, fingerprint(bundle[0]))
        for bundle, own, verdict, duplicate in zip(bundles, names, verdicts, duplicates, strict=True)
    ]


def _bundles(entries: Mapping[str, cache.Entry]) -> Iterator[list[str]]:
    """An id's hash says whether a bundle ends with it, so a new document leaves the other files as they are."""
    bundle: list[str] = []
    pages = 0
    for id, entry in entries.items():
        bundle.append(id)
        pages += int(entry.note)
        full = len(bundle) == _MOST_DOCUMENTS or pages >= _MOST_PAGES
        if full or xxhash.xxh32_intdigest(id.encode()) % _USUAL_DOCUMENTS == 0:
            yield bundle
            bundle, pages = [], 0
    if bundle:
        yield bundle


def _load(output: str, entries: list[str]) -> list[Document]:
    return storage.overlapped(output, lambda name: cache.get_record(output, name, Document), entries)


def _apply_rules(
    output: str,
    scratch: str,
    settings: DocumentSettings,
    benchmark_pages: tuple[str, ...],
    partitions: int,
    number: int,
    entries: list[str],
) -> tuple[Inbox, Entrants]:
    verdicts, entrants = [], []
    for place, document in enumerate(_load(output, entries)):
        verdict = document.verdict or _illegible(document, settings.markdown.max_unread_share)
        verdict = verdict or excluded(benchmark_pages, settings.exclude.threshold, document)
        verdicts.append(verdict and verdict.model_dump_json())
        if not verdict and document.signature and settings.dedup.threshold:
            signature = bytes.fromhex(document.signature)
            hashes = xxhash.xxh3_64_intdigest(document.text.encode()), xxhash.xxh3_128_digest(signature), signature
            entrants.append(dict(zip(_ENTRANTS.names, (number << 32 | place, document.id, *hashes), strict=True)))
    table = pa.table({"verdict": pa.array(verdicts, pa.string())})
    return stash(scratch, table), enter(scratch, pa.Table.from_pylist(entrants, _ENTRANTS), partitions)


def _illegible(document: Document, most: float | None) -> Verdict | None:
    share = document.unread_share or 0
    if (most is not None and share > most) or (share and not document.written_pages):
        return Verdict(stage="markdown", reason="unread_pages", value=share, threshold=most or 0)
    return None if document.written_pages else Verdict(stage="markdown", reason="blank", detail="Every page is blank.")


def judged_documents(output: str, group: Group) -> list[Document]:
    """Each with its final verdict."""
    documents = _load(output, group.entries)
    for document, verdict in zip(documents, gather(group.verdicts)["verdict"].to_pylist(), strict=True):
        document.verdict = verdict and Verdict.model_validate_json(verdict)
    for row in gather(group.duplicates).to_pylist():
        documents[row["key"] & 0xFFFFFFFF].verdict = Verdict(
            stage="dedup",
            reason="duplicate",
            value=row["similarity"],
            threshold=group.dedup_threshold,
            duplicate_of=row["duplicate_of"],
        )
    return documents
