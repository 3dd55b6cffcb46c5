"""Finds the documents that were read, but must be read again."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from jori.infra import cache, storage
from jori.infra.runner import Runner, shares
from jori.tasks.recipes.pdf.pii_verdicts import VerdictStore
from jori.tasks.recipes.pdf.records import Document, Page

_PAGES_A_TASK = 20_000
_PAGES_WORTH_A_LISTING = 1000  # which takes a request for each of 256 folders


class Stale(NamedTuple):
    """Names of cache entries."""

    incomplete: list[str]  # their images are no longer all there, or they lacked a font
    outdated: list[str]  # a stored verdict on personal data has come to apply, or no longer does


def stale_entries(runner: Runner, output: str, entries: Sequence[cache.Entry], verdicts: VerdictStore | None) -> Stale:
    """Without `verdicts`, only lost images are looked for."""
    groups = shares(entries, lambda entry: int(entry.note) + 1, _PAGES_A_TASK, runner.workers)
    listed = _listed_images(output) if _is_worth_listing(output, entries) else None
    names = [[entry.name for entry in group] for group in groups]
    parts = runner.map("images", partial(_stale, output, verdicts, listed), names)
    return Stale(
        [name for part in parts for name in part.incomplete], [name for part in parts for name in part.outdated]
    )


def _is_worth_listing(output: str, entries: Sequence[cache.Entry]) -> bool:
    """On local disk, a listing would look at every file all the same."""
    return storage.is_remote(output) and sum(int(entry.note) for entry in entries) > _PAGES_WORTH_A_LISTING


def _hashes(paths: Sequence[str]) -> np.ndarray:
    return np.array([xxhash.xxh3_64_intdigest(path.encode()) for path in paths], np.uint64)


def _listed_images(output: str) -> np.ndarray:
    """The sorted hashes of their paths, since every task is sent them all."""

    def in_folder(number: int) -> np.ndarray:
        return _hashes([file.path for file in storage.list_files(f"{output}/images/{number:02x}")])

    return np.sort(np.concatenate(storage.overlapped(output, in_folder, range(256))))


def _stale(output: str, verdicts: VerdictStore | None, listed: np.ndarray | None, names: list[str]) -> Stale:
    documents = storage.overlapped(output, lambda name: cache.get_record(output, name, Document), names)
    by_name = dict(zip(names, documents, strict=True))
    outdated = [name for name, document in by_name.items() if verdicts and verdicts.contradicts(document)]
    pages = [(name, page) for name in by_name.keys() - outdated for page in by_name[name].pages]
    if listed is not None:
        hashes = _hashes([f"{output}/{page.image}" for _, page in pages])
        unlisted = listed.searchsorted(hashes) == listed.searchsorted(hashes, "right")
        pages = list(itertools.compress(pages, unlisted))

    def is_lost(page: Page) -> bool:
        if page.image:
            return storage.stat(f"{output}/{page.image}") is None
        return verdicts is not None and page.verdict is not None and page.verdict.reason == "missing_font"

    lost = storage.overlapped(output, is_lost, [page for _, page in pages])
    return Stale([name for (name, _), is_gone in zip(pages, lost, strict=True) if is_gone], outdated)
