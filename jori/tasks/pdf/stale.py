"""Finds the documents that were read, but must be read again."""

import itertools
from collections.abc import Sequence
from functools import partial

import numpy as np
import xxhash

from jori.infra import cache, storage
from jori.infra.runner import Runner, shares
from jori.tasks.pdf.records import Document, Page

_PAGES_A_TASK = 20_000
_PAGES_WORTH_A_LISTING = 1000  # which takes a request for each of 256 folders


def stale_keys(runner: Runner, output: str, entries: Sequence[cache.Entry], new_fonts_may_help: bool) -> set[str]:
    """Of the entries whose images are no longer all there, and those that lacked a font."""
    groups = shares(entries, lambda entry: int(entry.note) + 1, _PAGES_A_TASK, runner.workers)
    listed = _listed_images(output) if _is_worth_listing(output, entries) else None
    names = [[entry.name for entry in group] for group in groups]
    stale = runner.map("images", partial(_stale, output, new_fonts_may_help, listed), names)
    return set(map(cache.key_of, itertools.chain(*stale)))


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


def _stale(output: str, new_fonts_may_help: bool, listed: np.ndarray | None, names: list[str]) -> list[str]:
    documents = storage.overlapped(output, lambda name: cache.get_record(output, name, Document), names)
    pages = [(name, page) for name, document in zip(names, documents, strict=True) for page in document.pages]
    if listed is not None:
        hashes = _hashes([f"{output}/{page.image}" for _, page in pages])
        unlisted = listed.searchsorted(hashes) == listed.searchsorted(hashes, "right")
        pages = list(itertools.compress(pages, unlisted))

    def is_lost(page: Page) -> bool:
        if page.image:
            return storage.stat(f"{output}/{page.image}") is None
        return new_fonts_may_help and page.verdict is not None and page.verdict.reason == "missing_font"

    lost = storage.overlapped(output, is_lost, [page for _, page in pages])
    return [name for (name, _), is_gone in zip(pages, lost, strict=True) if is_gone]
