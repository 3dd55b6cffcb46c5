"""Readies documents for drawing, ahead of the reader: fetches PDFs from WARCs and the web, and recognises copies.

A fetched PDF waits in the run's scratch folder only until its pages are drawn.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import xxhash

from jori.infra import cache, storage
from jori.infra.hashing import fingerprint
from jori.infra.runner import batches
from jori.schemas.pdf import DownloadSettings
from jori.tasks.data.pdf.render import MAX_DOCUMENT_BYTES
from jori.tasks.data.readers.formats import SOLID_WARC, WARC
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.pdf.originals import Original, unreadable
from jori.tasks.recipes.pdf.records import fetched_name

_FILES_PER_GROUP, _HASHED_BYTES_PER_GROUP, _FETCHES_PER_GROUP = 1000, 256 << 20, 32
_DOWNLOADS_AT_ONCE = 16  # per task, each held in memory
_MOST_PEERS = 4
_READ_BYTES = 8 << 20


@dataclass
class Job:
    """A document to read."""

    key: str
    original: Original
    shares_size: bool = False  # with another in the source, of which it may so be a copy
    peers: Sequence[tuple[Part, str]] = ()  # some of those that have been read, with their cache entries
    # `open_jobs` fills in the rest.
    verdict: Verdict | None = None
    fetched: Part | None = None
    digest: str | None = None  # of its bytes
    copy_of: str | None = None  # a peer's entry

    def discard_fetched(self) -> None:
        storage.delete([file.path for file in self.fetched.files] if self.fetched else [])


def _sizes(part: Part) -> tuple[object, ...]:
    return part.kind, *(file.size for file in part.files)


def group_jobs(
    originals: Mapping[str, Original], unread: Collection[str], entries: Mapping[str, cache.Entry]
) -> list[list[Job]]:
    """All three go by the documents' keys."""
    files = {key: original.part for key, original in originals.items() if original.is_in_source}
    counts, peers = Counter(map(_sizes, files.values())), defaultdict(list)
    for key, part in files.items():
        if key in entries and key not in unread and counts[_sizes(part)] > 1:
            peers[_sizes(part)].append((part, entries[key].name))

    in_source, archived, listed = list[Job](), list[Job](), list[Job]()
    for key, original in originals.items():
        if key not in unread:
            continue
        job, sizes = Job(key, original), _sizes(original.part)
        if original.is_in_source:
            job.shares_size = counts[sizes] > 1 and original.part.size <= MAX_DOCUMENT_BYTES
            job.peers = peers[sizes][:_MOST_PEERS]
        (in_source if original.is_in_source else archived if original.place else listed).append(job)

    def weight(job: Job) -> float:
        part = job.original.part
        return len(part.files) / _FILES_PER_GROUP + job.shares_size * part.size / _HASHED_BYTES_PER_GROUP

    groups = list(batches(in_source, weight, 1))
    archived.sort(key=lambda job: (job.original.part.name, job.original.place))
    for part, jobs in itertools.groupby(archived, lambda job: job.original.part):
        # Each group would inflate a solid WARC from its start.
        groups += batches(jobs, lambda _: 1, len(archived) if part.kind == SOLID_WARC else _FETCHES_PER_GROUP)
    # In the order of their addresses, every worker would ask one host at once.
    return [*groups, *batches(sorted(listed, key=lambda job: job.key), lambda _: 1, _FETCHES_PER_GROUP)]


def open_jobs(scratch: str, settings: DownloadSettings, jobs: Sequence[Job]) -> list[Job]:
    """On a worker."""
    jobs = [replace(job, verdict=job.original.verdict) for job in jobs]
    hashed = [job for job in jobs if job.shares_size]
    parts = list(dict.fromkeys(part for job in hashed for part in (job.original.part, *dict(job.peers))))
    digests = dict(zip(parts, storage.overlapped(parts[0].files[0].path, _digest, parts) if parts else (), strict=True))
    for job in hashed:
        job.digest = digests[job.original.part]
        job.copy_of = next((entry for part, entry in job.peers if digests[part] == job.digest), None)

    def keep(job: Job, content: bytes) -> None:
        storage.write(path := f"{scratch}/{fetched_name(job.original.name)}", content, durable=False)
        job.fetched = Part("pdf", (path,), tuple(filter(None, [storage.stat(path)])))
        job.digest = xxhash.xxh3_128_hexdigest(content)

    by_url = defaultdict(list)
    for job, found in _locate(settings, [job for job in jobs if not job.verdict and not job.original.is_in_source]):
        if isinstance(found, bytes):
            keep(job, found)
        elif isinstance(found, str):
            by_url[found].append(job)
        else:
            job.verdict = found
    if by_url:
        from jori.tasks.data.images.download import download

        def keep_download(url: str, content: bytes) -> None:
            for job in by_url[url]:
                keep(job, content)

        failures = download(
            list(by_url),
            keep_download,
            timeout=settings.timeout,
            max_bytes=round(settings.max_mb * (1 << 20)),
            allow_private=settings.allow_private_hosts,
            concurrency=_DOWNLOADS_AT_ONCE,
            accept="application/pdf,*/*;q=0.5",
        )
        for url, reason in failures.items():
            for job in by_url[url]:
                job.verdict = unreadable(reason, "The next run tries this address again.")
    return jobs


def _locate(settings: DownloadSettings, jobs: Sequence[Job]) -> Iterator[tuple[Job, bytes | str | Verdict]]:
    """Each with its PDF from a WARC, the address to download it from, or why neither can be had."""
    by_archive: dict[tuple[storage.File, str], list[tuple[tuple[int, int], Job]]] = defaultdict(list)
    for job in jobs:
        listed, part = job.original.listed, job.original.part
        if job.original.place:
            by_archive[part.files[0], part.kind].append((job.original.place, job))
        elif (
            listed
            and listed.archive
            and settings.crawl
            and (file := storage.stat(f"{settings.crawl}/{listed.archive}"))
        ):
            by_archive[file, WARC].append(((listed.offset, 0), job))
        elif listed:
            yield job, listed.url

    for (file, kind), places in by_archive.items():
        from jori.tasks.data.readers import warc

        with warc.opened(file, kind) as frames:
            for place, job in places:
                pdf, listed = None, job.original.listed
                with suppress(BadRow):
                    pdf = warc.archived_pdf(frames.record_at(*place))
                if pdf and not pdf.is_truncated and (not listed or warc.url_key(listed.url) == warc.url_key(pdf.url)):
                    yield job, pdf.content
                elif listed:
                    yield job, listed.url
                elif not pdf:
                    yield job, unreadable("damaged_record", "The record cannot be read.")
                elif settings.truncated:
                    yield job, pdf.url
                else:
                    yield job, unreadable("truncated", "The crawler kept only its start. See download.truncated.")


def _digest(part: Part) -> str:
    digest = xxhash.xxh3_128()
    for file in part.files:
        with storage.open_file(file) as stream:
            while piece := stream.read(_READ_BYTES):
                digest.update(piece)
    return fingerprint(_sizes(part), digest.hexdigest())
