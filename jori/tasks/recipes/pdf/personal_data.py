"""Documents that show an ID, card or account number: finding the number, storing the verdict, and purging the rest.

Pixels cannot be masked, so one finding costs a whole document. Its images and the replies about it are then deleted.
"""

import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from jori.infra import cache, storage, versions
from jori.infra.hashing import fingerprint
from jori.infra.models.provenance import forget_refusals
from jori.infra.models.replies import LOG_NAME, Reply, log_path, remove_replies
from jori.infra.models.requests import Picture, Request
from jori.infra.models.roles import identities, identity
from jori.infra.runner import batches
from jori.schemas.manifest import Manifest
from jori.schemas.pdf import MAX_CHUNK_PAGES
from jori.tasks.data.pii.mask import find_spans
from jori.tasks.data.text.normal import nfc
from jori.tasks.engine.lookup import read_columns, read_rows
from jori.tasks.engine.rules import Verdict
from jori.tasks.engine.run import Run
from jori.tasks.recipes.pdf.records import PAGES_STEP, QUESTIONS_STEP, Document, cross_page_subject, fetched_name

_CELL_ENDS = re.compile(r"\s*(?:</?t[dhr]\b[^<>]{0,100}>\s*)+")
_MARKUP = re.compile(r"[*_`\\]|</?[a-z]{1,6}\b[^<>]{0,100}>")
# Forms give each digit a box, which becomes a table cell or a space.
_BOXED_DIGITS = re.compile(r"(?<![\d.,])\d(?:[ |]{1,3}[\d-](?![\d.,])){9,}")
_LABELS = {
    "resident": re.compile(r"주민|외국인|resident", re.IGNORECASE),
    "card": re.compile(r"카드번호|card(?:number|no|#)", re.IGNORECASE),
    "account": re.compile(r"계좌|입금|송금|account(?:number|no|#)", re.IGNORECASE),
}
_LABELS["foreigner"] = _LABELS["resident"]
_BESIDE_BYTES, _ABOVE_BYTES = 90, 1500  # a label stands beside its number, or heads its column


def shown_numbers(text: str, kinds: Collection[str], where: str) -> Verdict | None:
    """Pages are full of figures, so a number counts only if it is also written, or labelled, as one of its kind."""
    plain = _MARKUP.sub(lambda markup: " " * (len(markup[0]) > 1), _CELL_ENDS.sub(" | ", nfc(text)))
    content = _BOXED_DIGITS.sub(_unboxed, plain).encode()
    for start, end, kind in find_spans(content) if kinds else ():
        if kind in kinds and _is_meant(
            kind, content[start:end].decode(), content[max(start - _ABOVE_BYTES, 0) : start]
        ):
            return Verdict(stage="pii", reason=kind, detail=f"{where} shows a number of the kind '{kind}'.")
    return None


def _unboxed(boxes: re.Match[str]) -> str:
    joined = re.sub("[ |]", "", boxes[0])
    beside = _squeezed(boxes.string[max(boxes.start() - 30, 0) : boxes.start()].encode())
    return joined if re.fullmatch(r"\d{6}-\d{7}", joined) or re.search(r"번호\W*$", beside) else boxes[0]


def _squeezed(content: bytes) -> str:
    """Forms space out their labels."""
    return "".join(content.decode(errors="ignore").split())


def _is_meant(kind: str, number: str, before: bytes) -> bool:
    digits, label = re.sub(r"\D", "", number), _LABELS.get(kind)
    if len(set(digits)) == 1:  # a form's example
        return False
    if label is None:
        return True
    labelled = bool(label.search(_squeezed(before[-_BESIDE_BYTES:] if kind == "card" else before)))
    if kind in ("resident", "foreigner") and not labelled and "법인등록번호" in _squeezed(before):
        return False
    return labelled or bool(re.search(r"[^\w\s]", number))


VERDICTS, PENDING = "cache/pii/verdicts", "cache/pii/pending"


class StoredVerdict(BaseModel):
    verdict: Verdict
    bill: Counter[str]


class PendingPurge(BaseModel):
    """What has yet to be deleted of one document. Images are relative to OUTPUT."""

    pages: dict[str, list[str]]  # each page's image, and the same page as the reader saw it before it was turned
    chunked: list[str]  # the images of the pages that questions may be about, in order
    fetched: str = ""  # the name that its PDF had in the scratch folder, if it was fetched


class VerdictStore(NamedTuple):
    """Verdicts take the place of the deleted replies.

    Like those, they go by the page images and the models, and so outlast a new file name, other thresholds and an
    upgrade.
    """

    output: str
    reader: str  # the fingerprint of the models behind a verdict on a page
    all_models: str  # and behind one on a question
    kinds: Sequence[str]
    stored: frozenset[str]

    def name_for(self, pixels: str | None) -> str | None:
        """The stored verdict on the document with these pixels, if its kind of number is still rejected."""
        if not (pixels and self.stored):
            return None
        keys = [fingerprint(pixels, models) for models in (self.reader, self.all_models)]
        return next((name for key in keys for kind in self.kinds if (name := f"{key}-{kind}") in self.stored), None)

    def contradicts(self, document: Document) -> bool:
        return bool(document.pixels) and bool(self.name_for(document.pixels)) != bool(document.verdict)

    def read(self, name: str) -> StoredVerdict:
        return StoredVerdict.model_validate_json(storage.read(f"{self.output}/{VERDICTS}/{name}"))

    def write(self, document: Document, found: StoredVerdict, in_question: bool) -> None:
        key = fingerprint(document.pixels, self.all_models if in_question else self.reader)
        pending = PendingPurge(
            pages={page.image: page.other_rotations for page in document.pages if page.image},
            chunked=[page.image for page in document.written_pages if page.image],
            fetched=fetched_name(document.id),
        )
        # In this order, so that after a kill no verdict is without its purge.
        storage.write(f"{self.output}/{PENDING}/{key}", pending.model_dump_json().encode())
        storage.write(f"{self.output}/{VERDICTS}/{key}-{found.verdict.reason}", found.model_dump_json().encode())


def verdict_store(run: Run, with_stored: bool) -> VerdictStore:
    files, roles = storage.list_files(f"{run.output}/{VERDICTS}") if with_stored else [], run.recipe.models
    models = fingerprint(identity(roles["reader"])), fingerprint(identities(roles))
    names = frozenset(file.path.rpartition("/")[2] for file in files)
    return VerdictStore(run.output, *models, run.settings.pii.reject, names)


# The kinds of number that no stored reply shows, apart from those of pending purges.
_CLEAN_OF = "cache/pii/clean-of.json"
_FILES_PER_TASK = 256
_FOLDERS_PER_TASK = 16


def clean_kinds(run: Run, will_ask: bool) -> set[str]:
    """Call before a run's first request. An earlier jori, a killed run or a looser `pii.reject` leaves fewer kinds."""
    path = f"{run.output}/{_CLEAN_OF}"
    if storage.stat(path):
        kinds = set(orjson.loads(storage.read(path)))
    else:
        is_new = run.head is None and not storage.list_files(f"{run.output}/cache/replies")
        kinds = set(run.settings.pii.reject if is_new else ())
    if will_ask:
        storage.write(path, b"[]")
    return kinds


def purge_rejected(run: Run, manifest: Manifest, was_clean_of: set[str]) -> None:
    """Takes the version that this run made or found: only then is it known which pages other documents share.

    Every part of it can be repeated, so the run after a killed one completes it.
    """
    kinds = set(run.settings.pii.reject)
    pending = storage.list_files(f"{run.output}/{PENDING}", lambda name: not name.endswith(".partial"))
    if pending or not (kinds <= was_clean_of or manifest.is_trial):
        listed = storage.list_files(f"{run.output}/versions", lambda name: name.endswith("/manifest.json"), depth=2)
        found = (versions.finished(run.output, file.path.split("/")[-2]) for file in listed)
        others = [other for other in found if other and other.version != manifest.version]
        _purge_pending(run, [file.path for file in pending], manifest, others)
        if held := _held_by_other_versions(run, manifest, others):
            was_clean_of = set()  # plugin signals may have asked models about its rows, in requests of any shape
        run.warnings += [
            f"Version {version} still holds {document}, which is now rejected for personal data. A version "
            "never changes; `jori gc --delete` removes it a day after it was replaced, unless it is pinned."
            for version, document in held.items()
        ]
    # A trial has not seen every document, so it would delete replies before their verdicts are stored.
    needs_sweep = not kinds <= was_clean_of and not manifest.is_trial
    if needs_sweep:
        _sweep(run, manifest)
    clean_of = kinds if needs_sweep else kinds & was_clean_of
    if clean_of != clean_kinds(run, will_ask=False):
        storage.write(f"{run.output}/{_CLEAN_OF}", orjson.dumps(sorted(clean_of)))


def _purge_pending(run: Run, paths: list[str], manifest: Manifest, others: list[Manifest]) -> None:
    output = run.output
    purges = storage.overlapped(output, lambda path: PendingPurge.model_validate_json(storage.read(path)), paths)
    if not purges:
        return
    images = {image for purge in purges for image in purge.pages}
    tables = [manifest.tables["signals"], *(other.tables["pages"] for other in others)]
    files = [f"{output}/{name}" for table in tables for name in table.files]
    find_used = partial(_used_images, pa.array(sorted(images), pa.string()))
    used = set[str]().union(*run.runner.map("purge", find_used, list(batches(files, lambda _: 1, _FILES_PER_TASK))))

    tasks = list(batches(purges, lambda purge: len(purge.pages), _FILES_PER_TASK))
    run.runner.map("purge", partial(_purge, output, run.settings.pii.reject, used), tasks)
    rotations = (image for purge in purges for page in purge.pages.values() for image in page)
    names = {_file_name(image) for image in (*images, *rotations) if image not in used}
    # A killed run leaves the PDFs that it had fetched and the pages that it had drawn.
    names.update(purge.fetched for purge in purges)
    left = storage.list_files(f"{output}/cache/scratch", lambda name: _file_name(name) in names)
    storage.delete([file.path for file in left])
    storage.delete(paths)


def _file_name(path: str) -> str:
    return path.rpartition("/")[2]


def _used_images(candidates: pa.Array, paths: list[str]) -> set[str]:
    used = set()
    for path in paths:
        images = pc.list_flatten(read_columns(path, ["images"])["images"])
        locations = pc.struct_field(images, "location") if pa.types.is_struct(images.type) else images
        used.update(locations.filter(pc.is_in(locations, candidates)).to_pylist())
    return used


def _purge(output: str, kinds: Collection[str], used: set[str], purges: list[PendingPurge]) -> None:
    unshared, shared = set[str](), set[str]()
    for purge in purges:
        for image, rotations in purge.pages.items():
            (shared if image in used else unshared).update(_log_of(output, [seen]) for seen in (image, *rotations))
        for chunk in _possible_chunks(purge.chunked):
            (shared if used.issuperset(chunk) else unshared).add(_log_of(output, chunk))
        across = log_path(output, Request("", [], 0, about=cross_page_subject(purge.chunked)).topic)
        (shared if used.issuperset(purge.chunked) else unshared).add(across)
        unshared.update(f"{output}/{image}" for image in purge.pages if image not in used)
    storage.delete(sorted(unshared - shared))
    forget_refusals(output, {_file_name(log).removesuffix(".jsonl") for log in unshared | shared})
    storage.overlapped(output, partial(remove_replies, partial(_shows_a_number, kinds)), shared)


def _possible_chunks(images: Sequence[str]) -> Iterator[Sequence[str]]:
    """Earlier runs may have split the pages in other ways."""
    for start in range(len(images)):
        for end in range(start + 2, min(start + MAX_CHUNK_PAGES, len(images)) + 1):
            yield images[start:end]


def _log_of(output: str, images: Sequence[str]) -> str:
    return log_path(output, Request("", [Picture.stored(image) for image in images], 0).topic)


def _shows_a_number(kinds: Collection[str], reply: Reply) -> bool:
    return shown_numbers(reply.whole_text, kinds, "") is not None


def _sweep(run: Run, manifest: Manifest) -> None:
    """Searches the cache for the numbers of documents that have left the source, or were read in another way."""
    output, kinds = run.output, run.settings.pii.reject
    folders = [f"{output}/cache/replies/{prefix:02x}" for prefix in range(256)]
    run.runner.map("purge", partial(_sweep_logs, kinds), list(batches(folders, lambda _: 1, _FOLDERS_PER_TASK)))

    lineage = versions.read_lineage(output, manifest.version)
    in_use = {f"{output}/{name}" for name in lineage.entries} if lineage else set()
    is_entry = partial(re.fullmatch, cache.ENTRY_NAME)
    listed = (
        file.path
        for step in (PAGES_STEP, QUESTIONS_STEP)
        for file in storage.list_files(f"{output}/cache/{step}", lambda name: bool(is_entry(name)))
    )
    unused = (path.removeprefix(f"{output}/") for path in listed if path not in in_use)
    run.runner.map("purge", partial(_sweep_entries, output, kinds), list(batches(unused, lambda _: 1, _FILES_PER_TASK)))


def _sweep_logs(kinds: Collection[str], folders: list[str]) -> None:
    listings = storage.overlapped(folders[0], storage.list_files, folders)
    logs = [file.path for file in itertools.chain(*listings) if re.search(f"{LOG_NAME}$", file.path)]
    storage.overlapped(folders[0], partial(remove_replies, partial(_shows_a_number, kinds)), logs)


def _sweep_entries(output: str, kinds: Collection[str], names: list[str]) -> None:
    def shows_a_number(name: str) -> bool:
        record = orjson.loads(cache.get(output, name)["json"][0].as_py())
        texts = _strings([[page["markdown"] for page in record.get("pages", ())], record.get("outcomes")])
        return shown_numbers("\n\n".join(texts), kinds, "") is not None

    showing = itertools.compress(names, storage.overlapped(output, shows_a_number, names))
    storage.delete([f"{output}/{name}" for name in showing])


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _strings(inner)


def _held_by_other_versions(run: Run, manifest: Manifest, others: list[Manifest]) -> dict[str, str]:
    """By version, one document that it keeps and that is now rejected."""

    def rows(version: Manifest, table: str, *columns: str) -> Iterator[dict[str, Any]]:
        return (row for name in version.tables[table].files for row in read_rows(f"{run.output}/{name}", columns))

    rejected = {row["id"] for row in rows(manifest, "rejected", "id", "stage") if row["stage"] == "pii"}
    first = {
        other.version: next((row["id"] for row in rows(other, "documents", "id") if row["id"] in rejected), None)
        for other in (others if rejected else ())
    }
    return {version: document for version, document in first.items() if document}
