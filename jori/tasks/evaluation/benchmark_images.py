"""The images of benchmarks, fingerprinted, so that they can be searched for in training data."""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from jori.infra import cache, storage, versions
from jori.infra.errors import UserError, within
from jori.infra.exchange import Inbox, gather, stash
from jori.infra.hashing import fingerprint
from jori.infra.runner import InProcess, Runner, batches, shares
from jori.infra.storage import File
from jori.schemas.benchmarks import Benchmark
from jori.schemas.evaluate import EvaluateSettings, PageSettings
from jori.schemas.manifest import Manifest
from jori.schemas.pdf import RenderSettings
from jori.tasks.data.pdf.render import render_pages
from jori.tasks.data.readers.formats import is_image_file
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.data.readers.sources import OTHER_DATA, list_source
from jori.tasks.engine.exclude import BenchmarkImages
from jori.tasks.engine.fingerprints import file_name, fingerprint_uses
from jori.tasks.engine.lookup import read_rows
from jori.tasks.engine.run import Run, Workspace
from jori.tasks.evaluation.reading import read_suite
from jori.tasks.evaluation.sources import find_input

MAX_IMAGES = 2_000_000
PAGES_STEP = "benchmark_pages"
_RENDER = RenderSettings(longest_side=PageSettings().longest_side)
_TABLE = re.compile(rf"{OTHER_DATA.pattern}|\.(jsonl?|parquet|tar)$", re.IGNORECASE)
_PAGES_PER_ENTRY, _IMAGES_PER_TASK, _BYTES_PER_TASK = 32, 50_000, 16 << 20


class BenchmarkFile(NamedTuple):
    file: File
    item: str  # in words
    is_pdf: bool = False


class _Image(NamedTuple):
    name: str
    path: str
    of: str


def check_benchmarks(listed: Sequence[Benchmark | str], output: str) -> None:
    """Refuses a benchmark that cannot be read. Writes nothing."""
    for entry in _list_files(InProcess(), listed, output, None, []):
        if entry.is_pdf:
            _render(entry.file, 1, 0)


def read_benchmarks(run: Run) -> BenchmarkImages:
    files = _list_files(run.runner, run.settings.exclude.benchmarks, run.output, run.scratch, run.warnings)
    return fingerprint_benchmarks(run.runner, run.workspace, files)


def read_benchmarks_to_tune(listed: Sequence[Benchmark | str], output: str, scratch: str) -> BenchmarkImages | None:
    """Neither this nor a search in them writes to OUTPUT."""
    files = _list_files(InProcess(), listed, output, scratch, [])
    return fingerprint_benchmarks(InProcess(), Workspace(output, scratch, scratch), files) if listed else None


def _list_files(
    runner: Runner, listed: Sequence[Benchmark | str], output: str, store: str | None, warnings: list[str]
) -> list[BenchmarkFile]:
    """Each file once, with the first item that has it. Images that rows hold are written under `store`."""
    files: dict[str, BenchmarkFile] = {}
    for entry in listed:
        benchmark = Benchmark(source=entry) if isinstance(entry, str) else entry
        with within("exclude.benchmarks"):
            if (source := storage.absolute(benchmark.source)) == output:
                raise UserError(f"{source} is this run's own OUTPUT, so every kept row would go.")
            if manifest := versions.manifest_if_output(source):
                found = _files_of_output(runner, source, manifest)
            else:
                found = _files_of_items(runner, benchmark, output, store)
        if not found:
            warnings.append(f"The benchmark {source} has no images, so it excludes nothing.")
        for listed_file in found:
            files.setdefault(listed_file.file.path, listed_file)
    if len(files) > MAX_IMAGES:
        raise UserError(f"exclude.benchmarks holds over the limit of {MAX_IMAGES:,} images.")
    return list(files.values())


def _files_of_items(runner: Runner, benchmark: Benchmark, output: str, store: str | None) -> list[BenchmarkFile]:
    try:
        found = find_input(benchmark, output, EvaluateSettings())
    except UserError:
        if images := _loose_images(benchmark.source, output):
            return images
        raise
    return [
        BenchmarkFile(file, f"the item {item.id} of {item.benchmark} ({found.given.source})", item.kind == "document")
        for item in read_suite(runner, [found], EvaluateSettings(), store, is_scored=False).items
        for file in item.files
    ]


def _loose_images(source: str, output: str) -> list[BenchmarkFile]:
    """For a benchmark in any other layout. None beside a table, which may hold more images than the folder does."""
    try:
        listing = list_source(source, output, is_image_file, _TABLE, "images")
    except UserError:
        return []
    if listing.unknown:
        return []
    return [BenchmarkFile(file, f"the file {listing.name(file)} of {listing.root}") for file in listing.files]


def _files_of_output(runner: Runner, output: str, manifest: Manifest) -> list[BenchmarkFile]:
    """Of documents, all pages count, so a review of their items changes nothing."""
    if "kept" not in manifest.tables:
        raise UserError(f"{output} is the output of `{manifest.flow}`, which holds no data.")
    tables = [name for name, traits in manifest.traits.items() if name == "kept" or traits.kind != "records"]
    tables = ["pages"] if "pages" in tables else tables
    names = [name for table in tables for name in manifest.tables[table].files]
    if gone := set(names) - versions.files_of(output, manifest.version):
        raise UserError(f"{output}/{min(gone)} has gone. Run the {manifest.flow} flow again.")
    return list(itertools.chain(*runner.map("read benchmarks", partial(_files_of_rows, output), names)))


def _files_of_rows(output: str, name: str) -> list[BenchmarkFile]:
    ids: dict[str, str] = {}
    for row in read_rows(f"{output}/{name}", ["id", "images"]):
        for location in filter(None, row.get("images") or ()):
            ids.setdefault(storage.resolve(output, location), row["id"])
    found = []
    for (path, id), file in zip(ids.items(), storage.overlapped(output, storage.stat, ids), strict=True):
        if file is None:
            raise UserError(f"The image {path} of the row {id} of {output} has gone.")
        found.append(BenchmarkFile(file, f"the row {id} of {output}"))
    return found


def fingerprint_benchmarks(runner: Runner, space: Workspace, files: Sequence[BenchmarkFile]) -> BenchmarkImages:
    pdfs = [entry for entry in files if entry.is_pdf]
    stored = cache.finished(space.output, PAGES_STEP) if pdfs else {}
    tasks = shares(pdfs, lambda entry: entry.file.size, _BYTES_PER_TASK, runner.workers)
    rendered = runner.map("render benchmarks", partial(_pages_of_all, space, stored), tasks) if tasks else []
    images = [
        # The scratch folder is new in each run, and the images in it are named by their content.
        _Image(
            file.path.removeprefix(space.scratch) if not file.stamp else file_name(file), file.path, f"one in {item}"
        )
        for file, item, is_pdf in files
        if not is_pdf
    ]
    pages = [page for its_pages, _ in rendered for page in its_pages]
    space.entries.update(*(entries for _, entries in rendered))

    origins: dict[str | None, str] = {}
    references = [
        _fingerprint(runner, space, *listed, origins) for listed in (("benchmarks", images), ("pages", pages))
    ]
    table = pa.table({"hash": pa.array(origins, pa.string()), "of": pa.array(origins.values(), pa.string())})
    digest = fingerprint(list(origins.items()))
    return BenchmarkImages(space, references[0], references[1], stash(space.scratch, table), digest)


def _fingerprint(
    runner: Runner, space: Workspace, purpose: str, images: Sequence[_Image], origins: dict[str | None, str]
) -> list[Inbox]:
    """Adds each new hash to `origins`, with the first image that has it."""
    numbered = ((key, image.name, image.path) for key, image in enumerate(images))
    parts = fingerprint_uses(runner, space, purpose, _uses, list(batches(numbered, lambda _: 1, _IMAGES_PER_TASK)))
    hashes: list[str | None] = [None] * len(images)
    for part in parts:
        for key, hash in zip(*gather(part.uses).select(["key", "hash"]).to_pydict().values(), strict=True):
            hashes[key] = hash
    for hash, image in zip(hashes, images, strict=True):
        origins.setdefault(hash, image.of)
    return [part.images for part in parts]


def _uses(images: list[tuple[int, str, str]]) -> pa.Table:
    keys, names, paths = zip(*images, strict=True)
    return pa.table({"key": keys, "number": [1] * len(keys), "name": names, "path": paths})


def _pages_of_all(
    space: Workspace, stored: dict[str, cache.Entry], pdfs: list[BenchmarkFile]
) -> tuple[list[_Image], list[str]]:
    """Puts the pages in scratch, where their pixels can be compared. Also returns their cache entries."""
    images, entries = [], []
    for pdf in pdfs:
        for entry, pages in _cached_pages(space, stored, pdf.file):
            entries.append(entry.name)
            for number, jpeg in zip(*pages.to_pydict().values(), strict=True):
                name = f"{cache.key_of(entry.name)}-{number}"
                storage.write(path := f"{space.scratch}/{name}.jpg", jpeg, durable=False)
                images.append(_Image(name, path, f"page {number} of {pdf.file.path.rpartition('/')[2]} in {pdf.item}"))
    return images, entries


def _cached_pages(
    space: Workspace, stored: dict[str, cache.Entry], file: File
) -> Iterator[tuple[cache.Entry, pa.Table]]:
    """Some at a time, less the blank ones. An entry's note is the number of pages in the PDF."""
    for first in itertools.count(1, _PAGES_PER_ENTRY):
        if entry := stored.get(key := f"{fingerprint(file_name(file), _RENDER)}-{first}"):
            pages = cache.get(space.output, entry.name)
        else:
            page_count, pages = _render(file, first, _PAGES_PER_ENTRY)
            entry = cache.put(space.store, PAGES_STEP, key, str(page_count), pages)
        yield entry, pages
        if first + _PAGES_PER_ENTRY > int(entry.note):
            return


def _render(file: File, first: int, count: int) -> tuple[int, pa.Table]:
    try:
        page_count, pages = render_pages(Part("pdf", (file.path,), (file,)), first, count, _RENDER, False)
        if failed := next((page for page in pages if page.problem), None):
            raise BadRow(str(failed.problem), f"Page {failed.number}: {failed.problem}.")
    except BadRow as bad:
        raise UserError(f"{file.path}, of a benchmark to exclude, cannot be rendered: {bad.detail}") from None
    rows = [{"number": page.number, "jpeg": page.jpeg} for page in pages if not page.blank]
    return page_count, pa.Table.from_pylist(rows, pa.schema({"number": pa.int32(), "jpeg": pa.large_binary()}))
