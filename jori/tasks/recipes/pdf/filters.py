"""Decides which documents stay: those that are legible, unlike any of a benchmark, and no duplicates."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from jori.infra import cache, storage, versions
from jori.infra.errors import UserError
from jori.infra.exchange import Inbox, gather, stash
from jori.infra.hashing import fingerprint
from jori.infra.runner import Runner
from jori.schemas.benchmarks import source_of
from jori.schemas.pdf import DocumentSettings
from jori.schemas.recipe import ExcludeSettings
from jori.schemas.tables import PERMUTATIONS, SIGNATURE
from jori.tasks.engine.dedup import DedupInput, find_duplicates, partitions_factor, send_to_partitions
from jori.tasks.engine.earlier import EarlierFile, Signed, send_earlier, sign_texts, signature_column
from jori.tasks.engine.exclude import BenchmarkImages, find_overlaps
from jori.tasks.engine.fingerprints import USES
from jori.tasks.engine.lookup import read_rows
from jori.tasks.engine.row_groups import overlap_details
from jori.tasks.engine.rules import OVERLAP_VERDICT, Verdict
from jori.tasks.engine.shards import ROWS_PER_TASK
from jori.tasks.recipes.pdf.records import Document

_MAX_BENCHMARK_DOCUMENTS = 100_000
# In grey levels of a page's thumbnail. Unrelated documents share nearly empty pages, such as a "Thank you".
_MIN_PAGE_RANGE = 16


def minhash(text: str) -> str | None:
    return sign_texts([text])[0].tobytes().hex() if any(map(str.isalnum, text)) else None


def _written_pages(path: str) -> dict[str, list[dict[str, Any]]]:
    """Those in a file of the table `pages`, by document."""
    documents = defaultdict(list)
    for page in read_rows(path, ["document", "markdown", "images"]):
        if page["markdown"]:
            documents[page["document"]].append(page)
    return documents


def _text_of(pages: list[dict[str, Any]]) -> str:
    return "\n\n".join(page["markdown"] for page in pages)


def sign_documents(file: EarlierFile) -> pa.Table:
    """Those that an earlier run kept."""
    documents = _written_pages(file.path)
    signatures = signature_column(sign_texts(map(_text_of, documents.values())))
    return pa.table({"id": pa.array(list(documents), pa.string()), "signature": signatures})


class _Benchmarks(NamedTuple):
    ids: list[str]
    signatures: np.ndarray
    pages: list[int]  # that each has
    showing: dict[str, set[int]]  # which documents have a page image


def benchmark_pages(settings: ExcludeSettings) -> tuple[str, ...]:
    """The files of the pages to exclude, from those benchmarks that have their documents' text."""
    found = {
        output: manifest
        for output in map(storage.absolute, map(source_of, settings.benchmarks))
        if (manifest := versions.manifest_if_output(output)) and {"documents", "pages"} <= manifest.tables.keys()
    }
    for output, manifest in found.items():
        if not manifest.is_benchmark:
            raise UserError(
                f"exclude.benchmarks names {output}, which holds the output of the {manifest.flow} flow. To drop the "
                "documents that it has, name it in dedup.against."
            )
    if sum(manifest.tables["documents"].rows for manifest in found.values()) > _MAX_BENCHMARK_DOCUMENTS:
        raise UserError(f"exclude.benchmarks holds over the limit of {_MAX_BENCHMARK_DOCUMENTS:,} documents.")
    return tuple(f"{output}/{name}" for output, manifest in found.items() for name in manifest.tables["pages"].files)


def page_digests(files: tuple[str, ...]) -> list[str]:
    """A review gives a benchmark a new version with the same pages, which is no reason for new training data."""
    digests: dict[str, str] = {}
    for output, _, version in {path.rsplit("/", 2)[0].rpartition("/versions/") for path in files}:
        if lineage := versions.read_lineage(output, version):
            digests |= {f"{output}/{name}": digest for digest, name in lineage.files.items()}
    return [digests.get(path, path) for path in files]


@functools.lru_cache(1)
def _load_benchmarks(files: tuple[str, ...]) -> _Benchmarks:
    """Signatures are made afresh from the Markdown, so a benchmark from any release will do."""
    ids: list[str] = []
    signatures, counts, showing = [], [], defaultdict(set)
    for path in files:
        for id, pages in _written_pages(path).items():
            for image in (images := {page["images"][0] for page in pages}):
                showing[image].add(len(ids))
            ids.append(id)
            counts.append(len(images))
            signatures.append(minhash(_text_of(pages)) or "0" * 8 * PERMUTATIONS)
    return _Benchmarks(ids, _array("".join(signatures)), counts, dict(showing))


def _array(signatures: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(signatures), np.uint32).reshape(-1, PERMUTATIONS)


def _overlap(files: tuple[str, ...], threshold: float, document: Document) -> Verdict | None:
    benchmarks = _load_benchmarks(files)
    # Two readers word a page differently, and an excerpt is unlike its whole; the pixels tell in both cases.
    images = {page.image for page in document.written_pages}
    shared = Counter(other for image in images for other in benchmarks.showing.get(image or "", ()))
    for other, count in sorted(shared.items()):
        if 2 * count > min(len(images), benchmarks.pages[other]):
            detail = f"It shares {count} page{'s' * (count > 1)} with {benchmarks.ids[other]} of a benchmark."
            return Verdict(stage="exclude", reason="benchmark_pages", detail=detail)
    if benchmarks.ids and document.signature:
        alike = (benchmarks.signatures == _array(document.signature)).mean(axis=1)
        if (value := float(alike.max())) >= threshold:
            detail = f"It is {value:.2f} similar to {benchmarks.ids[alike.argmax()]} of a benchmark."
            return Verdict(stage="exclude", reason="benchmark_text", value=value, threshold=threshold, detail=detail)
    return None


_USUAL_DOCUMENTS, _MAX_DOCUMENTS, _MAX_PAGES = 256, 1024, 10_000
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


def filter_documents(
    runner: Runner,
    output: str,
    scratch: str,
    entries: Mapping[str, cache.Entry],
    settings: DocumentSettings,
    excluded: tuple[str, ...],
    earlier: Sequence[Signed],
    benchmarks: BenchmarkImages | None,
) -> list[Group]:
    threshold = settings.dedup.threshold
    bundles = list(_bundles(entries))
    names = [[entries[id].name for id in bundle] for bundle in bundles]
    partitions = -(-len(entries) // ROWS_PER_TASK) * partitions_factor(threshold or 1)
    overlaps: Sequence[Inbox | None] = [None] * len(names)
    if benchmarks:
        overlaps = find_overlaps(runner, benchmarks, partial(_page_uses, output), names, "Page", _MIN_PAGE_RANGE)
    apply = partial(_apply_rules, output, scratch, settings, excluded, partitions)
    verdicts, dedup_input = zip(*runner.map("filters", apply, range(len(names)), names, overlaps), strict=True)
    first_keys = np.arange(len(names), dtype=np.uint64) << np.uint64(32)
    staying = send_earlier(runner, scratch, earlier, threshold or 1)
    duplicates = find_duplicates(runner, scratch, dedup_input, threshold or 1, first_keys, staying)
    return [
        Group(its_names, verdict, duplicate, threshold, fingerprint(bundle[0]))
        for bundle, its_names, verdict, duplicate in zip(bundles, names, verdicts, duplicates, strict=True)
    ]


def _bundles(entries: Mapping[str, cache.Entry]) -> Iterator[list[str]]:
    """An id's hash says whether a bundle ends with it, so a new document leaves the other files as they are."""
    bundle: list[str] = []
    pages = 0
    for id, entry in entries.items():
        bundle.append(id)
        pages += int(entry.note)
        full = len(bundle) == _MAX_DOCUMENTS or pages >= _MAX_PAGES
        if full or xxhash.xxh32_intdigest(id.encode()) % _USUAL_DOCUMENTS == 0:
            yield bundle
            bundle, pages = [], 0
    if bundle:
        yield bundle


def _load(output: str, entries: list[str]) -> list[Document]:
    return storage.overlapped(output, lambda name: cache.get_record(output, name, Document), entries)


def _page_uses(output: str, entries: list[str]) -> pa.Table:
    uses = [
        {"key": index, "number": page.number, "name": page.image, "path": f"{output}/{page.image}"}
        for index, document in enumerate(_load(output, entries))
        for page in document.written_pages
    ]
    return pa.Table.from_pylist(uses, USES)


def _apply_rules(
    output: str,
    scratch: str,
    settings: DocumentSettings,
    excluded: tuple[str, ...],
    partitions: int,
    number: int,
    entries: list[str],
    overlaps: Inbox | None,
) -> tuple[Inbox, DedupInput]:
    verdicts, dedup_input = [], []
    details = overlap_details(np.arange(len(entries), dtype=np.uint64), overlaps).to_pylist()
    for index, document in enumerate(_load(output, entries)):
        verdict = document.verdict or _illegible(document, settings.markdown.max_unread_share)
        verdict = verdict or _overlap(excluded, settings.exclude.threshold, document)
        if details[index] and not verdict:
            verdict = Verdict.model_validate(OVERLAP_VERDICT | {"detail": details[index]})
        verdicts.append(verdict and verdict.model_dump_json())
        if not verdict and document.signature and settings.dedup.threshold:
            signature = bytes.fromhex(document.signature)
            hashes = xxhash.xxh3_64_intdigest(document.text.encode()), xxhash.xxh3_128_digest(signature), signature
            dedup_input.append(dict(zip(_ENTRANTS.names, (number << 32 | index, document.id, *hashes), strict=True)))
    table = pa.table({"verdict": pa.array(verdicts, pa.string())})
    return stash(scratch, table), send_to_partitions(scratch, pa.Table.from_pylist(dedup_input, _ENTRANTS), partitions)


def _illegible(document: Document, max_share: float | None) -> Verdict | None:
    share = document.unread_share or 0
    if (max_share is not None and share > max_share) or (share and not document.written_pages):
        return Verdict(stage="markdown", reason="unread_pages", value=share, threshold=max_share or 0)
    return None if document.written_pages else Verdict(stage="markdown", reason="blank", detail="Every page is blank.")


def load_documents(output: str, group: Group) -> list[Document]:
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
