"""Finds and checks the images of the rows that passed on text, and caches their sizes and hashes."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.infra import cache, storage
from jori.infra.exchange import Inbox, Outbox, gather, route, scatter, stash
from jori.infra.hashing import fingerprint
from jori.infra.runner import Runner, batches, shares
from jori.schemas.lineage import Shard
from jori.schemas.recipe import ImageSettings
from jori.schemas.tables import IMAGE
from jori.tasks.data.images.find import ImageInfo, find_files, inspect_image, with_fingerprint
from jori.tasks.data.images.near_copies import FINGERPRINT_REVISION
from jori.tasks.data.images.private import find_files_privately, inspect_stripped
from jori.tasks.data.images.remote import find_urls, is_url
from jori.tasks.engine.archives import ARCHIVED, Archives, index_archives
from jori.tasks.engine.rules import Rule, passing
from jori.tasks.engine.run import Run
from jori.tasks.engine.shards import Measured, load_signals, with_columns

# One row per image, in the order of their records.
IMAGE_FACTS = pa.schema([("row", pa.int64()), *IMAGE, ("stamp", pa.string())])
IMAGE_SOURCE = pa.struct({"reference": pa.string(), "url": pa.string(), "embedded": pa.struct(list(IMAGE_FACTS)[2:])})
# The same two with fingerprints.
FINGERPRINTED_FACTS = pa.schema([*IMAGE_FACTS, ("fingerprint", pa.binary()), ("contrast", pa.float32())])
FINGERPRINTED_SOURCE = pa.struct([*list(IMAGE_SOURCE)[:2], ("embedded", pa.struct(list(FINGERPRINTED_FACTS)[2:]))])
_PROBLEM, _STAMP = IMAGE_FACTS.names.index("problem"), IMAGE_FACTS.names.index("stamp")
_IMAGES_PER_TASK = 20_000
_FEWEST_SLOW_FILES, _FEWEST_QUICK_FILES = 250, 5000  # worth a task: to decode or fetch, and only to read from disk
_ROWS_PER_PACK, _SHARD_ROWS = 2000, 6  # small shards are checked together, at most 250 of them


class CheckedImages(NamedTuple):
    shards: list[Shard]
    root: str
    digest: str  # of the images that this run needed
    found: int
    embedded: bool
    unfound: Counter[str]  # by cause
    examples: dict[str, str]  # a reference for each cause


class _ShardSummary(NamedTuple):
    digest: str
    rows_measured: int
    found: int
    embedded: bool
    unfound: Counter[str]
    examples: dict[str, str]


class _Job(NamedTuple):
    shard: Shard
    key: str
    entry: cache.Entry | None
    only: np.ndarray | None
    files: Sequence[Inbox] = ()  # what other tasks saw of its image files, if it was split


class _Check(NamedTuple):
    output: str
    root: str
    rules: Sequence[Rule]
    settings: ImageSettings
    private: bool
    fingerprints: bool
    archives: Archives | None

    @property
    def schema(self) -> pa.Schema:
        return FINGERPRINTED_FACTS if self.fingerprints else IMAGE_FACTS


def check_images(
    run: Run,
    measured: Measured,
    rules: Sequence[Rule],
    settings: ImageSettings,
    only: Mapping[int, np.ndarray] | None = None,
    private: bool = False,
    fingerprints: bool = False,
    key_of: Callable[[Shard], str] | None = None,
) -> CheckedImages:
    """`only` narrows it to some rows, by the number of their shard and their places in it.

    With `private`, no image's location holds personal data, and those that are stored have no metadata.
    With `fingerprints`, each image is also decoded, for the further columns of FINGERPRINTED_FACTS. An embedded one
    has them only from `image_source(..., fingerprints=True)`, in a column of FINGERPRINTED_SOURCE.
    `key_of` names a shard's entry in place of the key of its signals, so that it can outlast them.
    """
    root = storage.absolute(settings.root) if settings.root else run.source.root
    entries = cache.finished(run.output, "images")
    shards = [shard for shard in measured.shards if shard.images and (only is None or shard.number in only)]
    depends_on: list[Any] = [storage.unpinned(root), run.recipe.revisions["images"]]
    if fingerprints or key_of:
        depends_on += [private, fingerprints and FINGERPRINT_REVISION]
    keys = {
        shard: fingerprint(key_of(shard) if key_of else cache.key_of(shard.signals), *depends_on) for shard in shards
    }
    jobs = [_Job(shard, key, entries.get(key), only[shard.number] if only else None) for shard, key in keys.items()]
    archives = index_archives(run, measured) if shards else None
    check = _Check(run.output, root, rules, settings, private, fingerprints, archives)
    jobs = _split_large_shards(run, check, jobs)
    tasks = shares(jobs, lambda job: job.shard.images + 20, _IMAGES_PER_TASK, run.runner.workers)
    results = run.runner.map("images", partial(_check, check), tasks)
    seen = dict(zip(keys, (summary for summaries, _ in results for summary in summaries), strict=True))
    entries |= {key: entry for _, new in results for key, entry in new.items()}
    looks = {shard: entries[key].name for shard, key in keys.items() if key in entries}

    run.work.measured += sum(
        summary.rows_measured for shard, summary in seen.items() if shard.number not in measured.fresh
    )
    return CheckedImages(
        [dataclasses.replace(shard, looks=looks[shard]) if shard in looks else shard for shard in measured.shards],
        root,
        fingerprint([summary.digest for summary in seen.values()]),
        sum(summary.found for summary in seen.values()),
        any(summary.embedded for summary in seen.values()),
        sum((summary.unfound for summary in seen.values()), Counter()),
        {cause: reference for summary in reversed(seen.values()) for cause, reference in summary.examples.items()},
    )


def _split_large_shards(run: Run, check: _Check, jobs: list[_Job]) -> list[_Job]:
    """A small file can name many images. Where few shards would leave workers idle, several open each one's files."""
    if run.runner.workers == 1:
        return jobs
    fewest = _FEWEST_SLOW_FILES if check.fingerprints or storage.is_remote(check.root) else _FEWEST_QUICK_FILES
    counts = [job.shard.images if job.only is None else len(job.only) for job in jobs]
    per_task = max(fewest, sum(counts) // (8 * run.runner.workers))
    pieces = {place: count // per_task for place, count in enumerate(counts) if count >= 2 * per_task}
    calls = [(jobs[place], piece, count) for place, count in pieces.items() for piece in range(count)]
    if not calls:
        return jobs
    seen = iter(run.runner.map("image files", partial(_check_files, check, run.scratch), *zip(*calls, strict=True)))
    return [job._replace(files=[next(seen) for _ in range(pieces.get(place, 0))]) for place, job in enumerate(jobs)]


def _check_files(check: _Check, scratch: str, job: _Job, piece: int, pieces: int) -> Inbox:
    """One piece of the distinct files that a shard names."""
    (signals,) = cache.get_each(check.output, [job.shard.signals])
    images = signals["images"].take(_rows_to_check(job, passing(signals, check.rules))).combine_chunks().flatten()
    references = images.field("reference").unique()
    references = references[len(references) * piece // pieces : len(references) * (piece + 1) // pieces]
    (earlier,) = cache.get_each(check.output, [job.entry.name]) if job.entry else [check.schema.empty_table()]
    known = _by_reference(_as_rows(earlier.filter(pc.is_in(earlier["reference"], references))))
    looks = _find_files(check, references.to_pylist(), known)
    return stash(scratch, _as_table([(0, reference, *look) for reference, look in looks.items()], check.schema))


def _as_rows(facts: pa.Table) -> list[tuple]:
    """Each is the row's number, the reference, and all fields of ImageInfo."""
    lacking = [[None] * len(facts)] * (len(FINGERPRINTED_FACTS) - facts.num_columns)
    return list(zip(*facts.to_pydict().values(), *lacking, strict=True))


def _as_table(images: list[tuple], schema: pa.Schema) -> pa.Table:
    return pa.table([[image[place] for image in images] for place in range(len(schema))], schema=schema)


def _by_reference(images: list[tuple]) -> dict[str, ImageInfo]:
    return {image[1]: ImageInfo(*image[2:]) for image in images}


def _rows_to_check(job: _Job, passes: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(passes)
    return rows if job.only is None else np.intersect1d(rows, job.only)


def _check(check: _Check, jobs: list[_Job]) -> tuple[list[_ShardSummary], dict[str, cache.Entry]]:
    """Also gives the cache entries that it made."""
    seen, entries = [], {}
    for some in batches(jobs, lambda job: job.shard.rows + job.shard.images + _SHARD_ROWS, _ROWS_PER_PACK):
        summaries, changed = zip(*_check_together(check, some), strict=True)
        seen += summaries
        contents = [
            (job.key, fingerprint([image[: _STAMP + 1] for image in new]), len(new))
            for job, new in zip(some, changed, strict=True)
            if new
        ]
        if images := [image for new in changed for image in new]:
            entries.update(cache.put_all(check.output, "images", contents, _as_table(images, check.schema)))
    return seen, entries


def _check_together(check: _Check, jobs: list[_Job]) -> list[tuple[_ShardSummary, list[tuple]]]:
    signals = cache.get_each(check.output, [job.shard.signals for job in jobs])
    passed = passing(pa.concat_tables(signals).combine_chunks(), check.rules)
    passes = np.split(passed, np.cumsum([job.shard.rows for job in jobs])[:-1])
    stored = {job.key: job.entry.name for job in jobs if job.entry}
    earlier = dict(zip(stored, cache.get_each(check.output, list(stored.values())), strict=True))

    def check_shard(place: int) -> tuple[_ShardSummary, list[tuple]]:
        job = jobs[place]
        before = _as_rows(earlier[job.key]) if job.entry else []
        files = _by_reference([image for inbox in job.files for image in _as_rows(gather(inbox))])
        return _check_shard(check, signals[place], _rows_to_check(job, passes[place]), before, files)

    # Small shards wait on the store more than they work. With downloads, side by side would lift the limit per host.
    if check.settings.download or max(job.shard.images for job in jobs) > 20:
        return [check_shard(place) for place in range(len(jobs))]
    return storage.overlapped(check.root, check_shard, range(len(jobs)))


def _check_shard(
    check: _Check, signals: pa.Table, rows: np.ndarray, before: list[tuple], files: dict[str, ImageInfo]
) -> tuple[_ShardSummary, list[tuple]]:
    """Also gives the rows of its cache entry, if they are not those of `before`."""
    lists = signals["images"].take(rows).combine_chunks()
    parents = rows[lists.value_parent_indices().to_numpy()].tolist()
    images = lists.flatten().to_pylist()

    known = _by_reference(before)
    found = _find(check, images, known, files)
    needed = [(row, reference, *look) for row, (reference, look) in zip(parents, found, strict=True)]

    # What an earlier, looser run saw stays, so that loosening again opens nothing.
    checked = set(rows.tolist())
    others = (image for image in before if image[0] not in checked and image[0] < len(signals))
    every = sorted([*needed, *others], key=lambda image: image[0])
    on_file = [image for image in needed if image[1] and image[_STAMP] is not None]
    opened = [image for image in on_file if image[3:] != known.get(str(image[1]), ())[1:]]  # a commit moves locations
    unfound = [image for image in needed if image[_STAMP] is None]
    seen = _ShardSummary(
        fingerprint([image[:_STAMP] for image in needed]),
        len({image[0] for image in opened}),
        len(needed) - len(unfound),
        any(image["embedded"] for image in images),
        Counter(str(image[_PROBLEM]) for image in unfound),
        {image[_PROBLEM]: image[1] for image in reversed(unfound)},
    )
    return seen, every if every != before else []


def _find_files(check: _Check, references: Collection[str | None], known: dict[str, ImageInfo]) -> dict[str, ImageInfo]:
    paths = dict.fromkeys(path for path in references if path and not is_url(path))
    if check.private:
        return find_files_privately(check.output, check.root, paths, known, check.fingerprints)
    return find_files(check.root, paths, known, check.fingerprints)


def _find(
    check: _Check, images: list[dict[str, Any]], known: dict[str, ImageInfo], files: dict[str, ImageInfo]
) -> list[tuple[str | None, ImageInfo]]:
    references: list[Any] = [image["reference"] for image in images]
    looks = files or _find_files(check, references, known)
    if check.settings.download:
        references = [
            image["url"] if image["url"] and looks.get(reference, ImageInfo()).problem == "missing" else reference
            for reference, image in zip(references, images, strict=True)
        ]
    urls = dict.fromkeys(url for url in references if url and url not in looks)
    if check.archives:
        looks |= check.archives.find(check.output, urls, known, check.private, check.fingerprints)
    elsewhere = [url for url in urls if url not in looks]
    known = {url: info for url, info in known.items() if not str(info.stamp).startswith(ARCHIVED)}
    looks |= find_urls(check.output, elsewhere, check.settings, known, check.private, check.fingerprints)
    return [
        (reference, looks[reference] if reference else ImageInfo(**image["embedded"]))
        for reference, image in zip(references, images, strict=True)
    ]


def image_source(
    source: str | bytes, url: str | None, private: bool = False, fingerprints: bool = False
) -> dict[str, Any]:
    """An image as IMAGE_SOURCE stores it, or with `fingerprints` as FINGERPRINTED_SOURCE does.

    An embedded one is looked at now, while its bytes are at hand.
    """
    if isinstance(source, bytes) or not source:
        look = inspect_stripped(source or b"")[0] if private else inspect_image(source or b"")
        if not fingerprints:
            return {"embedded": look.basic_fields()}
        look = with_fingerprint(look, source or b"")
        return {"embedded": (look._replace(location=None) if look.problem else look)._asdict()}
    return {"reference": source, "url": url}


def with_stored_entries(output: str, shards: Sequence[Shard]) -> list[Shard]:
    """A version's shards. Where the cache was cleared since, a rerun has put its entries under the same keys."""

    def stand_ins(step: str, names: list[str]) -> dict[str | None, str]:
        stored = {file.path for file in storage.list_files(f"{output}/cache/{step}")}
        gone = {name: cache.key_of(name) for name in names if f"{output}/{cache.file_of(name)}" not in stored}
        newest = cache.finished(output, step) if gone else {}
        return {name: newest[key].name for name, key in gone.items() if key in newest}

    moved = stand_ins("signals", [shard.signals for shard in shards])
    moved |= stand_ins("images", [shard.looks for shard in shards if shard.looks])
    return [
        dataclasses.replace(
            shard, signals=moved.get(shard.signals, shard.signals), looks=moved.get(shard.looks, shard.looks)
        )
        for shard in shards
    ]


def load_image_facts(output: str, shards: Sequence[Shard]) -> pa.Table:
    """The images of these shards' rows, by the rows' rising `key`. Fingerprints are there if they were asked for."""
    names = {shard.number: shard.looks for shard in shards if shard.looks}
    tables = cache.get_each(output, list(names.values()))
    table = pa.concat_tables(tables or [FINGERPRINTED_FACTS.empty_table()]).combine_chunks()
    numbers = np.repeat(np.array(list(names), np.int64), np.array([len(table) for table in tables], np.int64))
    return with_columns(table, key=(table["row"].to_numpy() + (numbers << 32)).astype(np.uint64))


def explain(cause: str, checked: CheckedImages) -> str:
    advice = {
        "missing": f"are not under {checked.root}; images.root names another folder",
        "outside_root": f"lead outside {checked.root}, by path or by link; images.root names another folder",
        "not_downloaded": "are URLs; images.download=true fetches them",
        "download_not_public": "are on private addresses; images.allow_private_hosts=true allows those",
    }.get(cause, f"could not be downloaded ({cause})")
    return f"{checked.unfound[cause]:,} image references {advice}."


def find_repeated(
    runner: Runner,
    output: str,
    scratch: str,
    groups: list[list[Shard]],
    rules: Sequence[Rule],
    most: int,
    originals: Sequence[Inbox | None],
) -> list[Inbox]:
    """The `hash` of each image found in more than `most` documents that pass the rules.

    With a group's `originals`, from `find_originals`, near copies count as one image.
    """
    sent = runner.map("repeated images", partial(_send_uses, output, scratch, rules, len(groups)), groups, originals)
    return runner.map("repeated images", partial(_count_uses, scratch, most), route(sent))


def _send_uses(
    output: str, scratch: str, rules: Sequence[Rule], partitions: int, shards: list[Shard], originals: Inbox | None
) -> Outbox:
    signals, looks = load_signals(output, shards), gather(originals) if originals else load_image_facts(output, shards)
    rows = np.searchsorted(signals["key"].to_numpy(), looks["key"].to_numpy())
    # Copies of one post count once, or a popular post would lose its own photos.
    picture = looks["original" if originals else "hash"]
    uses = pa.table({"hash": looks["hash"], "picture": picture, "text": signals["signature_hash"].take(rows)})
    uses = uses.filter(passing(signals, rules)[rows]).drop_null()
    receivers = np.array([int(digest[:8], 16) % partitions for digest in uses["picture"].to_pylist()], np.int64)
    return scatter(scratch, uses, receivers, partitions)


def _count_uses(scratch: str, most: int, inbox: Inbox) -> Inbox:
    uses = gather(inbox)
    counts = uses.group_by("picture", use_threads=False).aggregate([("text", "count_distinct")])
    repeated = counts["picture"].filter(pc.greater(counts["text_count_distinct"], most))
    return stash(scratch, pa.table({"hash": uses["hash"].filter(pc.is_in(uses["picture"], repeated)).unique()}))
