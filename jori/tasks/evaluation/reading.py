"""Reads every item and finds its images. One bad row refuses its benchmark, since a score must be of all of it."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import xxhash

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.runner import Runner
from jori.infra.storage import File
from jori.schemas.evaluate import EvaluateSettings
from jori.tasks.data.conversations.reader import read_conversation
from jori.tasks.data.fields import as_id
from jori.tasks.data.images.find import best_root, inspect_image, locate_files
from jori.tasks.data.readers.formats import read_chunks
from jori.tasks.data.readers.jsonl import parse_object
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.evaluation.choice_rows import refuse_unasked
from jori.tasks.evaluation.items import Fields, Item
from jori.tasks.evaluation.layouts import FILE_LAYOUTS, LAYOUTS, recognise
from jori.tasks.evaluation.screen_layouts import Size, with_settled_targets
from jori.tasks.evaluation.sources import Input

_CHUNK_BYTES = 32 << 20
_IMAGE_FOLDERS = ("", "/images", "/documents", "/screenspotv2_image", "/offline_images")
# Each file of these is a benchmark of its own: OSWorld-G comes with plain and with refined instructions.
_NAMED_BY_FILE = ("choice", "osworld-g")
_FILE_ENDING = re.compile(r"(-\d+-of-\d+(-\w+)?)?\.(jsonl?|ndjson|parquet|pq)(\.\w+)?$", re.IGNORECASE)


class Suite(NamedTuple):
    items: list[Item]
    losses: dict[str, Input]  # by name
    warnings: list[str]
    notes: list[str]  # on how its files were read
    left_out: dict[str, list[str]]  # ids, by benchmark
    shared_ids: set[str]  # that several benchmarks use


class _File(NamedTuple):
    items: list[Item]
    notes: list[str]


def read_suite(runner: Runner, inputs: Sequence[Input], settings: EvaluateSettings, store: str | None) -> Suite:
    """Images that the rows hold are written under `store`. Without one they are only checked."""
    suite, taken = Suite([], {}, [], [], {}, set()), Counter[str]()
    benchmarks: list[list[Item]] = []
    for benchmark in inputs:
        if benchmark.given.layout == "loss":
            suite.losses[unique(benchmark.given.name or "loss", taken)] = benchmark
            continue
        parts, bare = benchmark.found.parts, benchmark._replace(found=benchmark.found._replace(parts=[]))
        files = runner.map("read", partial(_read_file, bare, store), parts)
        read = [file.items for file in files]
        suite.notes.extend(note for file in files for note in file.notes)
        if not any(read):
            raise UserError(
                f"{benchmark.given.source} has no rows in a layout that jori knows: {', '.join(FILE_LAYOUTS)}, "
                "or the OUTPUT of a flow."
            )
        if unknown := [
            part.names[0] for part, items in zip(parts, read, strict=True) if not items and not benchmark.version
        ]:
            suite.warnings.append(f"Left out {len(unknown):,} file(s) that hold no benchmark, such as {unknown[0]}.")
        by_name = defaultdict(list)
        for item in itertools.chain(*read):
            by_name[_name(item)].append(item)
        for name, items in by_name.items():
            if benchmark.given.name:
                name = benchmark.given.name if len(by_name) == 1 else f"{benchmark.given.name}/{name}"
            benchmarks.append(_with_one_kind_of_key(_identified(items, unique(name, taken), not benchmark.version)))
    _choose_items(suite, benchmarks, settings)
    return suite


def _with_one_kind_of_key(items: list[Item]) -> list[Item]:
    """If any question has several right options, all are asked so, or the instruction would tell which ones do."""
    if not any(item.right_options for item in items):
        return items
    return [
        item._replace(kind="choices", right_options=item.right_options or [item.choices.right])
        if item.choices
        else item
        for item in items
    ]


def full_id(item: Item) -> str:
    return f"{item.benchmark}:{item.id}"


def _choose_items(suite: Suite, benchmarks: list[list[Item]], settings: EvaluateSettings) -> None:
    """`leave_out` comes after the sample, which stays the same with and without it."""
    unwanted, everything = set(settings.leave_out), list(itertools.chain(*benchmarks))
    suite.shared_ids.update(id for id, count in Counter(item.id for item in everything).items() if count > 1)
    if unclear := sorted(unwanted & suite.shared_ids):
        meant = " or ".join(full_id(item) for item in everything if item.id == unclear[0])
        raise UserError(f"leave_out has the id {unclear[0]}, which several benchmarks use. Write {meant}.")
    if unknown := sorted(unwanted - {name for item in everything for name in (item.id, full_id(item))}):
        suite.warnings.append(f"leave_out names what no benchmark has: {', '.join(unknown)}.")
    for items in benchmarks:
        sample, name = _sample(items, settings), items[0].benchmark
        ids = [item.id for item in sample if unwanted & {item.id, full_id(item)}]
        if len(ids) == len(sample):
            raise UserError(f"leave_out names every item of {name}, which leaves nothing to score.")
        suite.items.extend(item for item in sample if not unwanted & {item.id, full_id(item)})
        if ids:
            suite.left_out[name] = ids
            suite.warnings.append(
                f"The scores of {name} leave out {len(ids):,} of its {len(sample):,} items: {', '.join(ids)}."
            )


def unique(name: str, taken: Counter[str]) -> str:
    taken[name] += 1
    return name if taken[name] == 1 else unique(f"{name}~{taken[name]}", taken)


def _name(item: Item) -> str:
    return _FILE_ENDING.sub("", item.source_file) if item.layout in _NAMED_BY_FILE else item.layout


def _rows(part: Part) -> Iterator[tuple[int, Fields | BadRow]]:
    before = 0
    for chunk in read_chunks(part, itertools.count(), _CHUNK_BYTES):
        yield from ((before + record.row, record.fields) for record in chunk.records)
        before += chunk.span


def _is_side_file(part: Part) -> bool:
    """One JSON object that is no item, such as the table of categories beside OSWorld-G."""
    file = part.files[0]
    if part.kind != "jsonl" or not file.path.lower().endswith(".json") or file.size > _CHUNK_BYTES:
        return False
    fields = parse_object(storage.read(file.path))
    return isinstance(fields, dict) and not recognise(fields)


def _read_file(source: Input, store: str | None, part: Part) -> _File:
    name, path = part.names[0], part.files[0].path
    layout: str | None = source.given.layout
    if _is_side_file(part):
        return _File([], [])
    items, problems, held = [], [], dict[bytes, File]()
    sizes: dict[File, Size] = {}  # of the images that it holds
    not_plain = 0
    for row, fields in _rows(part):
        try:
            if isinstance(fields, BadRow):
                raise fields
            if not (layout := layout or recognise(fields)):
                raise BadRow("unknown_layout", "It has the fields of no benchmark.")
            if layout == "pdf" and fields["rejected_by"]:
                continue
            if layout == "twins" and read_conversation(fields).special_fields:
                not_plain += 1
                continue
            item = LAYOUTS[layout].read(fields, name)
            if item.kind in ("choice", "open"):
                refuse_unasked(fields, item)
            ids = (as_id(fields.get(field)) for field in ("id", "idx", "qa_id", "index") if field in fields)
            files = [
                _held(reference, store, held, sizes) for reference in item.references if isinstance(reference, bytes)
            ]
            items.append(
                item._replace(
                    id=next(filter(None, ids), f"{name}#{row}"),
                    layout=layout,
                    source_file=name,
                    source_row=row,
                    references=[reference if isinstance(reference, str) else b"" for reference in item.references],
                    files=files,
                )
            )
        except BadRow as bad:
            problems.append((row, bad))
    if problems and (layout or any(bad.reason != "unknown_layout" for _, bad in problems)):
        row, first = problems[0]
        raise UserError(
            f"{path} has {len(problems):,} row(s) that cannot be read{f' as {layout}' if layout else ''}. "
            f"Row {row:,}: {first.detail} Mend or remove them, since a score without them is of another benchmark."
        )
    items, notes = with_settled_targets(path, source.given, _located(source, path, items), sizes)
    if not_plain:
        notes.append(f"Rows of {name} with weights, tools or `objects` have no plain answer to score: {not_plain:,}.")
    return _File(items, notes)


def _held(content: bytes, store: str | None, known: dict[bytes, File], sizes: dict[File, Size]) -> File:
    if (digest := xxhash.xxh3_128_digest(content)) not in known:
        look = inspect_image(content)
        if look.problem:
            raise BadRow("bad_image", f"It holds an image that cannot be used ({look.problem}).")
        known[digest] = File(f"{store}/{look.location}", len(content), "", 0)
        sizes[known[digest]] = look.width or 0, look.height or 0
        if store:
            storage.write(known[digest].path, content, durable=False)
    return known[digest]


def _located(source: Input, path: str, items: list[Item]) -> list[Item]:
    references = list(
        dict.fromkeys(reference for item in items for reference in item.references if isinstance(reference, str))
    )
    root, given = source.found.root, source.given.image_root
    if source.version:  # jori wrote these locations itself
        stats = storage.overlapped(root, lambda reference: storage.stat(storage.resolve(root, reference)), references)
        found = {reference: file or "missing" for reference, file in zip(references, stats, strict=True)}
    else:
        folders = [given] if given else [path.rpartition("/")[0], root]
        root = best_root([folder + below for folder in folders for below in _IMAGE_FOLDERS], references) or folders[0]
        found = locate_files(root, references)
    if lacking := [reference for reference, file in found.items() if isinstance(file, str)]:
        how = "lies outside" if found[lacking[0]] == "outside_root" else "is not under"
        raise UserError(
            f"{len(lacking):,} of the {len(references):,} images or PDFs of {path} are missing: "
            f"{lacking[0][:200]!r} {how} {root}.{'' if source.version else ' Set image_root to their folder.'}"
        )
    files = {reference: file for reference, file in found.items() if isinstance(file, File)}

    def with_files(item: Item) -> Item:
        held = iter(item.files)
        return item._replace(
            files=[files[reference] if isinstance(reference, str) else next(held) for reference in item.references]
        )

    return list(map(with_files, items))


def _identified(items: list[Item], benchmark: str, by_file: bool) -> list[Item]:
    taken = Counter[str]()
    by_file = by_file and len({_FILE_ENDING.sub("", item.source_file) for item in items}) > 1
    # Only one of two twins may name the other.
    partners = {item.counterpart: item.id for item in items if item.counterpart}
    result = []
    for item in items:
        id, partner = unique(item.id, taken), item.counterpart or partners.get(item.id)
        screenshot = item.target and str(item.references[0] or item.files[0].path.rpartition("/")[2])
        subject = min(item.id, partner) if partner else item.document or screenshot or id
        groups = [*item.groups, *[f"file={_FILE_ENDING.sub('', item.source_file)}"] * by_file]
        result.append(item._replace(id=id, benchmark=benchmark, subject=subject, groups=groups, counterpart=partner))
    return result


def _sample(items: list[Item], settings: EvaluateSettings) -> list[Item]:
    """Twins stay together, so an odd limit may be passed by one."""
    if settings.limit is None:
        return items
    draws = [fingerprint(settings.seed, item.subject if item.counterpart else item.id) for item in items]
    last = sorted(draws)[: settings.limit][-1]
    return [item for item, draw in zip(items, draws, strict=True) if draw <= last]
