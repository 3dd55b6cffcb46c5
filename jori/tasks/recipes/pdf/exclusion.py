"""Keeps a benchmark's documents, and documents like them, out of training data."""

import functools
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jori.infra import storage, versions
from jori.infra.errors import UserError
from jori.schemas.pdf import ExcludeSettings
from jori.schemas.tables import PERMUTATIONS
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.pdf.records import Document
from jori.tasks.recipes.pdf.staging import signature

_MOST_DOCUMENTS = 100_000


class _Held(NamedTuple):
    ids: list[str]
    signatures: np.ndarray
    pages: list[int]  # that each has
    showing: dict[str, set[int]]  # which documents have a page image


def benchmark_pages(settings: ExcludeSettings) -> tuple[str, ...]:
    found = {output: versions.current(output) for output in map(storage.absolute, settings.benchmarks)}
    for output, manifest in found.items():
        if manifest.flow != "benchmark":
            raise UserError(f"exclude.benchmarks names {output}, which holds the output of the {manifest.flow} flow.")
    if sum(manifest.tables["documents"].rows for manifest in found.values()) > _MOST_DOCUMENTS:
        raise UserError(f"exclude.benchmarks holds over the limit of {_MOST_DOCUMENTS:,} documents.")
    return tuple(f"{output}/{name}" for output, one in found.items() for name in one.tables["pages"].files)


def page_digests(files: tuple[str, ...]) -> list[str]:
    """A review gives a benchmark a new version with the same pages, which is no reason for new training data."""
    digests: dict[str, str] = {}
    for output, _, version in {path.rsplit("/", 2)[0].rpartition("/versions/") for path in files}:
        if lineage := versions.read_lineage(output, version):
            digests |= {f"{output}/{name}": digest for digest, name in lineage.files.items()}
    return [digests.get(path, path) for path in files]


@functools.lru_cache(1)
def _held(files: tuple[str, ...]) -> _Held:
    """Signatures are made afresh from the Markdown, so a benchmark from any release will do."""
    ids: list[str] = []
    signatures, counts, showing = [], [], defaultdict(set)
    for path in files:
        documents = defaultdict(list)
        table = pq.read_table(pa.BufferReader(storage.read(path)), columns=["document", "markdown", "images"])
        for page in table.to_pylist():
            if page["markdown"]:
                documents[page["document"]].append(page)
        for id, pages in documents.items():
            for image in (images := {page["images"][0] for page in pages}):
                showing[image].add(len(ids))
            ids.append(id)
            counts.append(len(images))
            signatures.append(signature("\n\n".join(page["markdown"] for page in pages)) or "0" * 8 * PERMUTATIONS)
    return _Held(ids, _array("".join(signatures)), counts, dict(showing))


def _array(signatures: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(signatures), np.uint32).reshape(-1, PERMUTATIONS)


def excluded(files: tuple[str, ...], threshold: float, document: Document) -> Verdict | None:
    held = _held(files)
    # Two readers word a page differently, and an excerpt is unlike its whole; the pixels tell in both cases.
    images = {page.image for page in document.written_pages}
    shared = Counter(other for image in images for other in held.showing.get(image or "", ()))
    for other, count in sorted(shared.items()):
        if 2 * count > min(len(images), held.pages[other]):
            detail = f"It shares {count} page(s) with {held.ids[other]} of a benchmark."
            return Verdict(stage="exclude", reason="benchmark_pages", detail=detail)
    if held.ids and document.signature:
        alike = (held.signatures == _array(document.signature)).mean(axis=1)
        if (value := float(alike.max())) >= threshold:
            detail = f"It is {value:.2f} similar to {held.ids[alike.argmax()]} of a benchmark."
            return Verdict(stage="exclude", reason="benchmark_text", value=value, threshold=threshold, detail=detail)
    return None
