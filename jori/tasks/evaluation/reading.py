"""Reads every item and finds its images. One bad row refuses its benchmark, since a score must be of all of it."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import xxhash

from jori.infra import storage
from jori.infra.errors import UserError
from jori.infra.hashing import fingerprint
from jori.infra.runner import Runner
from jori.infra.storage import File
from jori.schemas.benchmarks import Benchmark
from jori.schemas.evaluate import EvaluateSettings
from jori.tasks.data.conversations.reader import read_conversation
from jori.tasks.data.fields import as_id
from jori.tasks.data.images.find import best_root, inspect_image, locate_files
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.evaluation.choice_rows import refuse_unasked
from jori.tasks.evaluation.items import Fields, Item
from jori.tasks.evaluation.layouts import FILE_LAYOUTS, LAYOUTS, recognise
from jori.tasks.evaluation.option_layouts import with_circular_passes, with_lettered_key
from jori.tasks.evaluation.rows import read_rows
from jori.tasks.evaluation.screen_layouts import Size, with_settled_targets
from jori.tasks.evaluation.sources import Input
from jori.tasks.evaluation.translation import to_translate

_IMAGE_FOLDERS = (
    "",
    "/images",
    "/documents",
    "/screenspotv2_image",
    "/offline_images",
    "/png",
    "/OCRBench_Images",
    "/train_images",
    "/infographicsvqa_images",
)
# Each file of these is a benchmark of its own: OSWorld-G comes with plain and with refined instructions.
_NAMED_BY_FILE = ("choice", "osworld-g", "vlmevalkit", "k-choice", "short", "open", "yes-no", "charxiv")
_ID_FIELDS, _MORE_ID_FIELDS = ("id", "idx", "qa_id", "index"), ("id_", "questionId", "question_id")
# `leave_out` has named these layouts' rows by their numbers where they have none of _ID_FIELDS.
_ID_ONLY_FROM_USUAL_FIELDS = ("choice", "mmmu", "muirbench", "mmlongbench-doc", "slidevqa")
_NO_ANSWER: tuple[object, ...] = (None, "", "?", [], [""] * 10)
_SHORT_WORDS = 10
_FILE_ENDING = re.compile(r"(-\d+-of-\d+(-\w+)?)?\.(jsonl?|ndjson|parquet|pq|[ct]sv)(\.\w+)?$", re.IGNORECASE)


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


def read_suite(
    runner: Runner, inputs: Sequence[Input], settings: EvaluateSettings, store: str | None, is_scored: bool = True
) -> Suite:
    """Images that the rows hold are written under `store`. Without one they are only checked.

    A benchmark that is only kept out of training data is not scored, and needs no answers.
    """
    suite, taken = Suite([], {}, [], [], {}, set()), Counter[str]()
    benchmarks: list[list[Item]] = []
    for benchmark in inputs:
        if benchmark.given.layout == "loss":
            suite.losses[unique(benchmark.given.name or "loss", taken)] = benchmark
            continue
        parts, bare = benchmark.found.parts, benchmark._replace(found=benchmark.found._replace(parts=[]))
        files = runner.map("read", partial(_read_file, bare, store, is_scored), parts)
        read = [file.items for file in files]
        suite.notes.extend(note for file in files for note in file.notes)
        if not any(read):
            files_seen = ", ".join(part.names[0] for part in parts[:3]) + ", …" * (len(parts) > 3)
            raise UserError(
                f"{benchmark.given.source} has no rows in a layout that jori knows (it read {files_seen}). "
                "If its fields have other names, give those in `columns`. "
                f"Or set `layout` to one of {', '.join(FILE_LAYOUTS)}."
            )
        if unknown := [
            part.names[0] for part, items in zip(parts, read, strict=True) if not items and not benchmark.version
        ]:
            suite.warnings.append(
                f"Left out {len(unknown):,} file{'s' * (len(unknown) > 1)} with no benchmark, such as {unknown[0]}."
            )
        by_name = defaultdict(list)
        for item in itertools.chain(*read):
            by_name[_name(item)].append(item)
        for name, items in by_name.items():
            if benchmark.given.name:
                name = benchmark.given.name if len(by_name) == 1 else f"{benchmark.given.name}/{name}"
            elif benchmark.given.translate:
                name = f"{name}-{benchmark.given.translate}"
            items = _with_one_kind_of_key(_identified(items, unique(name, taken), not benchmark.version))
            benchmarks.append(to_translate(items, benchmark.given) if is_scored else items)
    _choose_items(suite, benchmarks, settings)
    return suite


def _with_one_kind_of_key(items: list[Item]) -> list[Item]:
    """If any question has several right options, all are asked so, or the instruction would tell which ones do."""
    if not any(item.right_options for item in items):
        return items
    return [
        item._replace(kind="choices", prompt=None, right_options=item.right_options or [item.choices.right])
        if item.choices and item.choices.right >= 0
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
        # A circular question goes whole, since it would be easier with a pass missing.
        gone = {item.first_pass or item.id for item in sample if unwanted & {item.id, full_id(item)}}
        ids = [item.id for item in sample if (item.first_pass or item.id) in gone]
        if len(ids) == len(sample):
            raise UserError(f"leave_out names every item of {name}, which leaves nothing to score.")
        suite.items.extend(item for item in sample if (item.first_pass or item.id) not in gone)
        if ids:
            suite.left_out[name] = ids
            suite.warnings.append(
                f"The scores of {name} leave out {len(ids):,} of its {len(sample):,} items: {', '.join(ids)}."
            )


def unique(name: str, taken: Counter[str]) -> str:
    taken[name] += 1
    return name if taken[name] == 1 else unique(f"{name}~{taken[name]}", taken)


def _name(item: Item) -> str:
    is_by_file = item.layout in _NAMED_BY_FILE or ".tsv" in item.source_file.lower()
    return _FILE_ENDING.sub("", item.source_file) if is_by_file else item.layout


def _read_file(source: Input, store: str | None, is_scored: bool, part: Part) -> _File:
    name, path = part.names[0], part.files[0].path
    layout: str | None = source.given.layout
    items, problems, notes, not_plain = [], [], list[str](), 0
    held: dict[str, File] = {}  # the images that it holds, by what stands for each in a row
    sizes: dict[File, Size] = {}
    hold = partial(_hold, store, held, sizes)
    for row, fields in read_rows(part, source.given, hold, notes):
        try:
            if isinstance(fields, BadRow):
                raise fields
            if not (layout := layout or recognise(fields, path)):
                raise BadRow("unknown_layout", "It has the fields of no benchmark.")
            if layout == "pdf" and fields["rejected_by"]:
                continue
            if layout == "twins" and read_conversation(fields).special_fields:
                not_plain += 1
                continue
            item = _read_item(fields, layout, name, source.given, is_scored)
            references = [hold(image) if isinstance(image, bytes) else image for image in item.references]
            items.append(
                item._replace(
                    id=item.id or f"{name}#{row}",
                    source_row=row,
                    references=[b"" if reference in held else reference for reference in references],
                    files=[held[reference] for reference in references if reference in held],
                )
            )
        except BadRow as bad:
            problems.append((row, bad))
    if problems and (layout or any(bad.reason != "unknown_layout" for _, bad in problems)):
        row, first = problems[0]
        raise UserError(
            f"{path} has {len(problems):,} row{'s' * (len(problems) > 1)} that cannot be read"
            f"{f' as {layout}' if layout else ''}. Row {row:,}: {first.detail} Mend or remove such rows, since a score "
            "without them is of another benchmark."
        )
    if layout == "short" and is_scored and not source.given.layout:
        _refuse_long_answers(path, items)
    items, on_boxes = with_settled_targets(path, source.given, _located(source, path, items), sizes)
    if lost := sum(item.kind == "choice" and item.choices is not None and item.choices.right < 0 for item in items):
        notes.append(f"Questions of {name} whose right option is empty count as wrong, as in VLMEvalKit: {lost:,}.")
    if not_plain:
        notes.append(f"Rows of {name} with weights, tools or `objects` have no plain answer to score: {not_plain:,}.")
    return _File(items, notes + on_boxes)


def _read_item(fields: Fields, layout: str, file: str, given: Benchmark, is_scored: bool) -> Item:
    if given.first_option is not None:
        fields = with_lettered_key(fields, given.first_option)
    if not is_scored and all(fields.get(name) in _NO_ANSWER for name in ("answer", "answers", "label")):
        fields = fields | {"answer": "A", "answers": ["A"] * 10, "label": "A"}  # a test split's images still count
    item = LAYOUTS[layout].read(fields, file)
    if is_scored and layout in ("choice", "mmmu", "muirbench", "short", "open"):
        refuse_unasked(fields, item)
    id = item.id or next(filter(None, (as_id(fields.get(name)) for name in _ID_FIELDS)), "")
    if not id and layout not in _ID_ONLY_FROM_USUAL_FIELDS:
        id = next(filter(None, (as_id(fields.get(name)) for name in _MORE_ID_FIELDS if fields.get(name) != -1)), "")
    return item._replace(id=id, layout=layout, source_file=file, first_pass=as_id(fields.get("g_index")))


def _refuse_long_answers(path: str, items: list[Item]) -> None:
    if 2 * sum(len(item.answers[0].split()) > _SHORT_WORDS for item in items) > len(items):
        raise UserError(
            f"Most answers of {path} have over {_SHORT_WORDS} words, so no reply would match them. Set layout=open to "
            "have a judge model rate the replies, or layout=short to compare their text all the same."
        )


def _hold(store: str | None, held: dict[str, File], sizes: dict[File, Size], content: bytes) -> str:
    if (name := f"held/{xxhash.xxh3_128_hexdigest(content)}") not in held:
        look = inspect_image(content)
        if look.problem:
            raise BadRow("bad_image", f"It holds an image that cannot be used ({look.problem}).")
        held[name] = File(f"{store}/{look.location}", len(content), "", 0)
        sizes[held[name]] = look.width or 0, look.height or 0
        if store:
            storage.write(held[name].path, content, durable=False)
    return name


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
        # VLMEvalKit unpacks the images of NAME.tsv into images/NAME, and lists them in NAME_local.tsv.
        unpacked = "/images/" + _FILE_ENDING.sub("", path.rpartition("/")[2]).removesuffix("_local")
        roots = [folder + below for folder in folders for below in (*_IMAGE_FOLDERS, unpacked)]
        root = best_root(roots, references) or folders[0]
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
    for item in with_circular_passes(items):
        id, partner = unique(item.id, taken), item.counterpart or partners.get(item.id)
        shares_image = item.files and (item.target or (item.prompt is not None and not item.choices))
        image = shares_image and str(item.references[0] or item.files[0].path.rpartition("/")[2])
        subject = min(item.id, partner) if partner else item.first_pass or item.document or image or id
        groups = [*item.groups, *[f"file={_FILE_ENDING.sub('', item.source_file)}"] * by_file]
        result.append(item._replace(id=id, benchmark=benchmark, subject=subject, groups=groups, counterpart=partner))
    return result


def _sample(items: list[Item], settings: EvaluateSettings) -> list[Item]:
    """Twins stay together, so an odd limit may be passed by one. The passes of a circular question count as one."""
    if settings.limit is None:
        return items
    draws = [
        fingerprint(settings.seed, item.subject if item.counterpart else item.first_pass or item.id) for item in items
    ]
    last = sorted(set(draws) if items[0].first_pass else draws)[: settings.limit][-1]
    return [item for item, draw in zip(items, draws, strict=True) if draw <= last]
