"""Finds what an output folder no longer needs. It only names files that jori can make again."""

import itertools
import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from jori.infra import cache, storage, versions
from jori.infra.errors import UserError
from jori.infra.locks import claim
from jori.infra.models.provenance import REFUSALS_FOLDER
from jori.infra.models.replies import LOG_NAME
from jori.infra.runner import batches
from jori.infra.storage import File
from jori.tasks.data.images.remote import is_url, receipt_key
from jori.tasks.engine.images import with_stored_entries

SPARED_SECONDS = 24 * 3600
_FILES_AT_ONCE = 1000  # a run that starts waits for as many
_IN_A_VERSION = f"[0-9a-f]{{{versions.ID_LENGTH}}}/.+"
_NAMED_BY_HASH = r"[0-9a-f]{2}/[0-9a-f]{32}(\.[a-z]+)?"
_STEPS = (
    *("signals", "images", "pages", "questions", "screenshots", "studies", "samples"),
    *("earlier", "copies", "fingerprints", "benchmark_pages", "lists", "archives"),
)
_PARTIAL = r"_[0-9a-f]{32}\.partial"
_DEEPEST_PART = 4  # folders below an ablation: runs/VARIANT/SEED/train
_RECENTLY_USED = "was replaced, or tried, less than a day ago"
_UNDER_WAY = "Everything stays: a run is under way (or an export), or was killed less than a day ago."
_STARTED = "Everything else stays: a run has started meanwhile."


class Garbage(NamedTuple):
    what: str
    files: list[File]


class Sweep(NamedTuple):
    garbage: list[Garbage]
    spared: list[str]  # sentences on what stays, and why


def find_garbage(output: str, replies: bool = False, delete: bool = False) -> Sweep:
    """Also in the outputs that an ablation or a pipeline keeps inside its own."""
    manifest = versions.current(output)
    if delete:
        with claim(output) as delete_unopposed:
            sweep = _deleted(_own_garbage(output, replies), delete_unopposed)
    else:
        sweep = _own_garbage(output, replies)
    if sweep.spared in ([_UNDER_WAY], [_STARTED]):  # that run is also at work on the outputs inside
        return sweep
    folders = dict.fromkeys(part.output for part in manifest.parts if part.is_inside)  # variants share a step's
    for folder in (folder for folder in folders if versions.read_head(f"{output}/{folder}")):
        inner = find_garbage(f"{output}/{folder}", replies, delete)
        sweep.garbage.extend(Garbage(f"{item.what} in {folder}", item.files) for item in inner.garbage)
        sweep.spared.extend(f"In {folder}: {sentence}" for sentence in inner.spared)
    return sweep


def _deleted(sweep: Sweep, delete: Callable[[Sequence[str]], bool]) -> Sweep:
    gone = []
    for what, files in sweep.garbage:
        count = 0
        for batch in batches(files, lambda _: 1, _FILES_AT_ONCE):
            if not delete([file.path for file in batch]):
                gone += [Garbage(f"part of {what}", files[:count])] * bool(count)
                return Sweep(gone, [_STARTED])
            count += len(batch)
        gone.append(Garbage(what, files))
    return Sweep(gone, sweep.spared)


def _own_garbage(output: str, replies: bool) -> Sweep:
    cutoff = time.time() - SPARED_SECONDS
    scratch = _list(f"{output}/cache/scratch", "[0-9a-f]{32}/.+")
    if any(file.modified > cutoff for file in scratch):
        # A run may go back to any old version, cache entry or image without touching it.
        return Sweep([], [_UNDER_WAY])

    current = versions.current(output)  # only now, since a run may have just committed
    by_version, marks = _files_by_version(output), _marks(output)
    staying = _parts_of_enclosing_output(output, cutoff) | _reasons_to_stay(output, by_version, marks, cutoff)
    lineages = {version: lineage for version in staying if (lineage := versions.read_lineage(output, version))}
    for version, lineage in lineages.items():
        if lineage.base:
            staying.setdefault(lineage.base, f"is what plugin signals filtered to make version {version}")
    staying = {version: staying[version] for version in by_version if version in staying}
    garbage, spared = [], [f"Version {version} stays: it {why}." for version, why in staying.items()]
    for version, files in by_version.items():
        if version not in staying:
            # Its manifest goes first, so that a half-deleted version never passes for a whole one.
            files = sorted(files, key=lambda file: "manifest.json" not in file.path)
            garbage.append(Garbage(f"version {version}", [*files, *filter(None, [marks.get(version)])]))

    recently_used = [version for version, why in staying.items() if why == _RECENTLY_USED]
    checkpoints = _old_checkpoints(output, cutoff, marks, recently_used)
    garbage, spared = garbage + checkpoints.garbage, spared + checkpoints.spared

    shards = with_stored_entries(output, [shard for lineage in lineages.values() for shard in lineage.shards])
    used = {f"{output}/{cache.file_of(name)}" for shard in shards for name in (shard.signals, shard.looks) if name}
    used |= {f"{output}/{name}" for lineage in lineages.values() for name in lineage.entries}
    entry = f"{cache.ENTRY_NAME}|{_PARTIAL}"
    cached = [file for step in _STEPS for file in _list(f"{output}/cache/{step}", entry)]
    partial = [file for version in staying for file in by_version[version] if file.path.endswith(".partial")]
    paths = (file.path for version in staying for file in by_version[version])
    receipts, images = _unused_images(output, [path for path in paths if re.search(r"/signals/\d+\.parquet$", path)])
    if current.is_trial:  # its tables name only some of the images that its cache does
        images = []
    others = {
        "unused cache": [*(file for file in cached if file.path not in used), *receipts],
        "unused images": images,
        "leftovers of stopped runs": [*scratch, *partial],
        "model replies": _list(f"{output}/cache/replies", LOG_NAME) if replies else [],
        "samples of refused requests": storage.list_files(f"{output}/{REFUSALS_FOLDER}") if replies else [],
    }
    garbage += [Garbage(what, [file for file in files if file.modified <= cutoff]) for what, files in others.items()]
    return Sweep([item for item in garbage if item.files], spared)


def _files_by_version(output: str) -> dict[str, list[File]]:
    by_version = defaultdict(list)
    for file in _list(f"{output}/versions", _IN_A_VERSION):
        by_version[_name_below(f"{output}/versions", file)].append(file)
    return by_version


def _marks(output: str) -> dict[str, File]:
    folder = f"{output}/{versions.LAST_USED}"
    return {_name_below(folder, file): file for file in storage.list_files(folder)}


def _commit_times(output: str, marks: dict[str, File]) -> list[float]:
    """Those that are still known."""
    return [file.modified for file in (storage.stat(f"{output}/manifest.json"), *marks.values()) if file]


def _reasons_to_stay(
    output: str, by_version: dict[str, list[File]], marks: dict[str, File], cutoff: float
) -> dict[str, str]:
    current = versions.current(output).version
    pinned = {_name_below(f"{output}/pins", file) for file in storage.list_files(f"{output}/pins")}
    commits, reasons = _commit_times(output, marks), {}
    for version, files in by_version.items():
        made = max(file.modified for file in files)
        if version in marks:
            last_used = marks[version].modified
        elif any(file.path.endswith(f"/{version}/manifest.json") for file in files):
            # Release 0.1.0 left no marks, and users may delete the cache. It was replaced before any later commit.
            last_used = min((moment for moment in commits if moment >= made), default=made)
        else:
            last_used = made
        if version == current:
            reasons[version] = "is current"
        elif version in pinned:
            reasons[version] = "is pinned"
        elif made > cutoff:
            reasons[version] = "is under a day old"
        elif last_used > cutoff:
            reasons[version] = _RECENTLY_USED
    return reasons


def _parts_of_enclosing_output(output: str, cutoff: float) -> dict[str, str]:
    """The versions of `output` that are parts of a staying version of the pipeline or ablation around it."""
    for enclosing in (output.rsplit("/", depth)[0] for depth in range(1, _DEEPEST_PART + 1)):
        try:
            head = versions.read_head(storage.absolute(enclosing))
        except (UserError, PermissionError):
            continue
        if head and head.manifest.parts:
            staying = _reasons_to_stay(enclosing, _files_by_version(enclosing), _marks(enclosing), cutoff)
            return {
                part.version: f"is part of version {manifest.version} of {enclosing}"
                for manifest in filter(None, (versions.finished(enclosing, version) for version in staying))
                for part in manifest.parts
                if storage.resolve(enclosing, part.output) == output
            }
    return {}


def _old_checkpoints(output: str, cutoff: float, marks: dict[str, File], recently_used: Sequence[str]) -> Sweep:
    """A stopped training run counts as abandoned a day after a later one has finished."""
    sweep, commits = Sweep([], []), _commit_times(output, marks)
    listed = _list(f"{output}/checkpoints", _IN_A_VERSION)
    for version, group in itertools.groupby(listed, lambda file: _name_below(f"{output}/checkpoints", file)):
        # What marks a checkpoint as whole goes first.
        files = sorted(group, key=lambda file: not file.path.endswith("/progress.json"))
        newest = max(file.modified for file in files)
        if newest > cutoff:
            sweep.spared.append(f"The checkpoints of {version} stay: they are under a day old.")
        elif version in recently_used:
            sweep.spared.append(f"The checkpoints of {version} stay: that version {_RECENTLY_USED}.")
        elif versions.finished(output, version):
            sweep.garbage.append(Garbage(f"the checkpoints of the finished version {version}", files))
        elif any(newest < moment <= cutoff for moment in commits):
            sweep.garbage.append(Garbage(f"the checkpoints of the abandoned run {version}", files))
        else:
            sweep.spared.append(f"The checkpoints of {version} stay: that run can still be resumed.")
    return sweep


def _list(folder: str, pattern: str) -> list[File]:
    return storage.list_files(folder, lambda name: bool(re.fullmatch(pattern, name)))


def _name_below(folder: str, file: File) -> str:
    return file.path.removeprefix(f"{folder}/").partition("/")[0]


def _short_hash(path: str) -> int:
    """Stored images and receipts are named by a hash; 64 bits of each stand for it here, to save memory."""
    return int(path.rpartition("/")[2][:16], 16)


def _unused_images(output: str, signal_files: Sequence[str]) -> tuple[list[File], list[File]]:
    stores = [_list(f"{output}/{folder}", _NAMED_BY_HASH) for folder in ("cache/downloads", "images")]
    if not any(stores):
        return [], []
    used = np.concatenate([np.empty(0, np.uint64), *storage.overlapped(output, _hashes_used, signal_files)])

    def unused(files: list[File]) -> list[File]:
        needed = np.isin(np.array([_short_hash(file.path) for file in files], np.uint64), used)
        return [file for file, is_needed in zip(files, needed, strict=True) if not is_needed]

    # OUTPUT may be a folder whose images/ was the user's first, and data sets often name files by some other hash.
    images = unused(stores[1])
    return unused(stores[0]), list(itertools.compress(images, storage.overlapped(output, _is_named_by_content, images)))


def _is_named_by_content(file: File) -> bool:
    return f"/{xxhash.xxh3_128_hexdigest(storage.read(file.path))}." in file.path


def _hashes_used(path: str) -> np.ndarray:
    images = pc.list_flatten(pq.read_table(pa.BufferReader(storage.read(path)), columns=["images"])["images"])
    names = pc.struct_field(images, "hash").drop_null().to_pylist()
    names += [receipt_key(url) for url in pc.struct_field(images, "reference").drop_null().to_pylist() if is_url(url)]
    return np.array([_short_hash(name) for name in names], np.uint64)
