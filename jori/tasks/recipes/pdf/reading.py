"""Every page to Markdown. Workers draw pages ahead of the reader model, and store each document when it is read.

Page images wait in the run's scratch folder, and move to OUTPUT/images only once the document is known to be free of
personal data.
"""

import asyncio
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from jori.infra import cache, storage
from jori.infra.concurrency import Limiter, in_store
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Bill, Client, unfenced
from jori.infra.models.requests import Picture, Request
from jori.infra.models.roles import identity
from jori.infra.models.service import BadReply
from jori.infra.runner import Runner, batches, shares
from jori.schemas.pdf import DocumentSettings
from jori.tasks.data.pdf import render
from jori.tasks.data.prompts import fill, named
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.data.text.normal import nfc
from jori.tasks.data.text.prompt_language import language_of
from jori.tasks.engine.models import ModelStep, ask_groups
from jori.tasks.engine.rules import Verdict
from jori.tasks.engine.run import Run
from jori.tasks.recipes.pdf.fetching import Job, group_jobs, open_jobs
from jori.tasks.recipes.pdf.filters import minhash
from jori.tasks.recipes.pdf.originals import Original
from jori.tasks.recipes.pdf.personal_data import StoredVerdict, VerdictStore, shown_numbers, verdict_store
from jori.tasks.recipes.pdf.records import PAGES_STEP, Document, Metadata, Page

_TURN = re.compile(r"\W*ROTATE (90|180|270)\W*")
_BLANK = re.compile(r"\W*BLANK PAGE\W*")
_REFUSAL = re.compile(
    r"(?=(?:I['’]m |I am )?(?:sorry|unable)|I (?:can['’]t|cannot)|죄송)"
    r"(?=.{0,300}(?:assist|help|transcribe|process|도와|옮겨|처리|변환)).{0,300}",
    re.IGNORECASE | re.DOTALL,
)
_METADATA_TOKENS = 2048
_ENTRIES_PER_TASK = 1000
_PAGES_PER_DRAW_TASK = 4
_PAGES_PER_CHECK_TASK = 20_000
_PAGES_WORTH_A_LISTING = 1000  # which takes a request for each of 256 folders


def sampled(originals: list[Original], count: int | None) -> list[Original]:
    """Spread over the source, and a larger sample holds a smaller one."""
    if count is None:
        return originals
    return sorted(sorted(originals, key=lambda each: fingerprint(each.name))[:count], key=lambda each: each.name)


def _originals_by_key(run: Run, originals: list[Original]) -> dict[str, Original]:
    recipe, settings = run.recipe, run.settings
    step_key = fingerprint(
        recipe.revisions[PAGES_STEP],
        [settings.render, settings.markdown.model_dump(exclude={"max_unread_share"}), settings.pii, settings.language],
        [identity(recipe.models["reader"]), settings.models.retry_key],
        named(recipe.prompts, "markdown", "sideways", "metadata"),
    )
    return {original.key(step_key, settings.download): original for original in sampled(originals, settings.limit)}


def has_unread(run: Run) -> bool:
    """Before any engine starts, so it looks into no list and no WARC."""
    originals = [Original(part.name, part) for part in run.source.parts]
    if not all(original.is_in_source for original in originals):
        return run.previous is None or run.previous.inputs != run.source.stamps
    return bool(_originals_by_key(run, originals).keys() - cache.finished(run.output, PAGES_STEP).keys())


def read_downloads(run: Run, originals: list[Original]) -> list[str]:
    """Reads the documents, trying again those whose download failed. Returns the ids of those that still fail."""
    by_key, finished = _originals_by_key(run, originals), cache.finished(run.output, PAGES_STEP)
    before = {original.name: finished[key] for key, original in by_key.items() if key in finished}
    storage.delete([f"{run.output}/{before[id].name}" for id in _failed_downloads(run, before)])
    failed = _failed_downloads(run, read_documents(run, originals, False))
    if 2 * len(failed) > len(by_key):
        reason, _ = Counter(failed.values()).most_common(1)[0]
        run.warnings.append(
            f"{len(failed):,} of {len(by_key):,} downloads failed, most often as {reason}. Check the `download` "
            "settings, and that the workers reach those hosts. The next run tries them again."
        )
    return [f"{id} {reason}" for id, reason in failed.items()]


def _failed_downloads(run: Run, entries: Mapping[str, cache.Entry]) -> dict[str, str]:
    """The reasons, by id."""
    without_pages = [entry.name for entry in entries.values() if entry.note == "0"]
    tasks = list(batches(without_pages, lambda _: 1, _ENTRIES_PER_TASK))
    return dict(itertools.chain(*run.runner.map("downloads", partial(_download_failures, run.output), tasks)))


def _download_failures(output: str, names: list[str]) -> list[tuple[str, str]]:
    documents = storage.overlapped(output, lambda name: cache.get_record(output, name, Document), names)
    verdicts = {document.id: document.verdict for document in documents if document.verdict}
    return [(id, verdict.reason) for id, verdict in verdicts.items() if verdict.reason.startswith("download_")]


def read_documents(run: Run, originals: list[Original], only_restore: bool) -> dict[str, cache.Entry]:
    """Each document's cache entry, by its id. With `only_restore`, none is read but those whose images have gone."""
    by_key = _originals_by_key(run, originals)
    entries = {key: entry for key, entry in cache.finished(run.output, PAGES_STEP).items() if key in by_key}
    verdicts = verdict_store(run, with_stored=not only_restore)
    stale = stale_entries(run.runner, run.output, list(entries.values()), None if only_restore else verdicts)
    storage.delete([f"{run.output}/{name}" for name in stale.outdated])
    unread = {*map(cache.key_of, stale.incomplete), *(() if only_restore else by_key.keys() - entries.keys())}
    run.work.measured += len(unread)
    unread.update(map(cache.key_of, stale.outdated))
    if unread:
        reader, settings = _Reader(run, verdicts), run.settings.download
        settings = settings.model_copy(update={"crawl": settings.crawl and storage.absolute(settings.crawl)})
        opening = partial(open_jobs, run.scratch, settings)
        step: ModelStep = ModelStep(
            "markdown", "documents", len, opening, reader.read_and_store, _by_key, reader.prepare, uses_workers=True
        )
        for stored in ask_groups(run, run.recipe.models, step, group_jobs(by_key, unread, entries)):
            entries |= stored
    return {original.name: entries[key] for key, original in by_key.items() if key in entries}


def _by_key(_: object, entries: list[cache.Entry]) -> dict[str, cache.Entry]:
    return {cache.key_of(entry.name): entry for entry in entries}


class _Reader:
    """The driver's part in reading documents."""

    def __init__(self, run: Run, verdicts: VerdictStore) -> None:
        self.run, self.settings, self.prompts, self.verdicts = run, run.settings, run.recipe.prompts, verdicts
        self.firsts: dict[str, asyncio.Future[str]] = {}  # by digest, the cache entry of the first such file

    async def prepare(self, client: Client) -> None:
        self.client, self.asking = client, Limiter(client.window)
        tasks = self.run.runner.in_flight
        self.drawing_documents, self.drawing_batches = asyncio.Semaphore(tasks), Limiter(tasks)
        await client.ready(*client.roles)

    async def read_and_store(self, client: Client, job: Job) -> cache.Entry:
        """Of files with the same bytes, the first is read, and the others take its result."""
        source = job.copy_of
        if job.digest and not source:
            if job.digest not in self.firsts:
                first = self.firsts[job.digest] = asyncio.get_running_loop().create_future()
                first.set_result((entry := await self.read_first(job)).name)
                return entry
            source = await asyncio.shield(self.firsts[job.digest])
        if source:
            return await client.compute(_store_copy, self.run.output, source, job)
        return await self.read_first(job)

    async def read_first(self, job: Job) -> cache.Entry:
        folder = f"{self.run.scratch}/{job.key}"
        transcripts: dict[int, list[str]] = defaultdict(list)
        document = await self.read(folder, job, transcripts)
        verdicts = self.verdicts._replace(stored=frozenset())  # which is sent along with every document
        store = partial(store_document, verdicts, folder, self.settings)
        return await self.client.compute(store, job.key, document, transcripts)

    async def read(self, folder: str, job: Job, transcripts: dict[int, list[str]]) -> Document:
        """A document is drawn whole first, so that no call is spent on one that is then refused."""
        document = Document(id=job.original.name, source_file=job.original.part.names[0], verdict=job.verdict)
        if job.verdict:
            return document
        draw = partial(self.client.compute, _draw, folder, self.settings, job.fetched or job.original.part)
        async with self.drawing_documents:
            drawn = [await draw(1)]
            later = range(1 + _PAGES_PER_DRAW_TASK, drawn[0].page_count + 1, _PAGES_PER_DRAW_TASK)
            drawn += await self.drawing_batches.map(draw, later) if later else []
        await in_store(folder, job.discard_fetched)
        if verdict := next((batch.verdict for batch in drawn if batch.verdict), None):
            return document.model_copy(update={"verdict": verdict})

        pages = [pair for batch in drawn for pair in zip(batch.pages, batch.languages, strict=True)]
        document.pixels = fingerprint([page.image for page, _ in pages])
        if name := self.verdicts.name_for(document.pixels):
            return document.model_copy(update=dict(await in_store(self.run.output, self.verdicts.read, name)))

        opening = next((page.number for page, _ in pages if page.image and page.method != "blank"), None)
        document.bill = Counter()

        async def read_page(pair: tuple[Page, str]) -> Page:
            page, language = pair
            pictures = functools.cache(lambda image: Picture.stored(_scratch_path(folder, image)))
            if page.image and page.markdown is None:
                transcript = transcripts[page.number]
                page = await self.transcribe(document.bill, folder, pictures, page, self.language(language), transcript)
            if page.number == opening:
                transcript = transcripts[page.number]
                document.metadata = await self.describe(document.bill, pictures(page.image), page, transcript)
                transcript += dict(document.metadata or ()).values()
            return page

        document.pages = await self.asking.map(read_page, pages)
        return document

    def language(self, guessed: str) -> str:
        return guessed if self.settings.language == "auto" else self.settings.language

    async def transcribe(
        self,
        bill: Bill,
        folder: str,
        pictures: Callable[[str | None], Picture],
        drawn: Page,
        language: str,
        transcript: list[str],
    ) -> Page:
        seen: list[str] = []

        async def ask(page: Page, may_turn: bool) -> str:
            sideways = fill(self.prompts, "sideways", language) if may_turn else ""
            parts = pictures(page.image), fill(self.prompts, "markdown", language, sideways=sideways).strip()
            seen.append(str(page.image))
            request = Request("markdown", [*parts], self.settings.markdown.max_tokens, transcript=transcript)
            return await self.client.ask(bill, "reader", request, _parse_markdown)

        page, tried = drawn, {0}
        try:
            text = await ask(page, self.settings.markdown.straighten)
            while turn := _TURN.fullmatch(text):
                degrees = (page.rotation + int(turn[1])) % 360
                if degrees in tried:  # it is going round in circles
                    page, text = drawn, await ask(drawn, False)
                    break
                tried.add(degrees)
                page = await self.client.compute(_turn, folder, drawn, degrees)
                text = await ask(page, True)
            if _TURN.fullmatch(text):
                raise BadReply("not_upright", "The reader finds the page upright in no position.")
        except BadReply as bad:
            page = drawn.model_copy(update={"verdict": Verdict(stage="pages", reason=bad.reason, detail=bad.detail)})
        else:
            page = page.model_copy(update={"markdown": "" if _BLANK.fullmatch(text) else text, "method": "reader"})
        return page.model_copy(update={"other_rotations": [image for image in seen if image != page.image]})

    async def describe(self, bill: Bill, picture: Picture, page: Page, transcript: list[str]) -> Metadata | None:
        prompt = fill(self.prompts, "metadata", self.language(language_of(page.markdown or "")))
        request = Request("metadata", [picture, prompt], _METADATA_TOKENS, transcript=transcript)
        with suppress(BadReply):  # questions can do without it
            return await self.client.ask_for(bill, "reader", request, Metadata)
        return None


def _parse_markdown(reply: str) -> str:
    if not reply:
        raise BadReply("empty_reply", "The reader said nothing about a page that is not blank.")
    if _REFUSAL.fullmatch(reply):
        raise BadReply("refused", "The reader declines to transcribe the page.")
    return nfc(unfenced(reply.replace("\r\n", "\n"), "markdown", "md"))


# The workers' part.


class _Drawn(NamedTuple):
    page_count: int
    pages: list[Page]
    languages: list[str]  # by their text layers
    verdict: Verdict | None = None


def _draw(folder: str, settings: DocumentSettings, part: Part, first: int) -> _Drawn:
    try:
        rendered = render.render_pages(part, first, _PAGES_PER_DRAW_TASK, settings.render, settings.markdown.text_layer)
    except BadRow as bad:
        return _Drawn(0, [], [], Verdict(stage="read", reason=bad.reason, detail=bad.detail))
    # What the text layer gives away is never sent to a model.
    if verdict := _first_number_shown(settings, {page.number: page.text for page in rendered.pages}):
        return _Drawn(0, [], [], verdict)
    pages = storage.overlapped(folder, partial(_stage_page, folder), rendered.pages)
    return _Drawn(rendered.page_count, pages, [language_of(page.text) for page in rendered.pages])


def _first_number_shown(settings: DocumentSettings, texts: Mapping[int, str]) -> Verdict | None:
    found = (shown_numbers(text, settings.pii.reject, f"Page {number}") for number, text in texts.items())
    return next(filter(None, found), None)


def _stage_page(folder: str, drawn: render.RenderedPage) -> Page:
    if drawn.problem:
        verdict = Verdict(stage="pages", reason=drawn.problem, detail="The page could not be drawn.")
        return Page(number=drawn.number, verdict=verdict)
    page = Page(number=drawn.number, image=_stage_image(folder, drawn.jpeg), width=drawn.width, height=drawn.height)
    if drawn.markdown:
        page.markdown, page.method = drawn.markdown, "text_layer"
    if drawn.blank:
        page.markdown, page.method = "", "blank"
    return page


def _stage_image(folder: str, jpeg: bytes) -> str:
    """Returns where in OUTPUT it will be."""
    digest = xxhash.xxh3_128_hexdigest(jpeg)
    storage.write(_scratch_path(folder, location := f"images/{digest[:2]}/{digest}.jpg"), jpeg)
    return location


def _scratch_path(folder: str, location: str | None) -> str:
    return f"{folder}/{(location or '').rpartition('/')[2]}"


def _turn(folder: str, page: Page, degrees: int) -> Page:
    image = _stage_image(folder, render.turned(storage.read(_scratch_path(folder, page.image)), degrees))
    width, height = (page.width, page.height) if degrees == 180 else (page.height, page.width)
    return page.model_copy(update={"image": image, "width": width, "height": height, "rotation": degrees})


def count_pages(settings: DocumentSettings, part: Part) -> int:
    try:
        return render.render_pages(part, 1, 0, settings.render, False).page_count
    except BadRow:
        return 0


def _store_copy(output: str, source: str, job: Job) -> cache.Entry:
    job.discard_fetched()
    names = {"id": job.original.name, "source_file": job.original.part.names[0]}
    document = cache.get_record(output, source, Document).model_copy(update=names)
    return cache.put_record(output, PAGES_STEP, job.key, str(len(document.pages)), document)


def store_document(
    verdicts: VerdictStore,
    folder: str,
    settings: DocumentSettings,
    key: str,
    document: Document,
    transcripts: Mapping[int, list[str]],
) -> cache.Entry:
    """`transcripts` has all that the reader said of each page, whether or not it could be used."""
    output, text = verdicts.output, document.text
    replies = {number: "\n\n".join(transcripts[number]) for number in sorted(transcripts)}
    if shown := _first_number_shown(settings, replies):
        verdicts.write(document, StoredVerdict(verdict=shown, bill=document.bill), in_question=False)
    if verdict := document.verdict or shown:
        document = Document(**document.model_dump(include={"id", "source_file", "pixels", "bill"}), verdict=verdict)
    else:
        document.language = language_of(text) if settings.language == "auto" else settings.language
        document.signature = minhash(text)

    def keep(location: str) -> None:
        if storage.is_remote(output) or not storage.stat(f"{output}/{location}"):  # asking S3 costs as much as copying
            storage.link(_scratch_path(folder, location), f"{output}/{location}")

    images = {page.image for page in document.pages if page.image}
    storage.overlapped(output, keep, images)
    entry = cache.put_record(output, PAGES_STEP, key, str(len(document.pages)), document)
    if verdict:
        storage.delete_folder(folder)
    else:  # with no listing; a page as it was before turning goes when the run ends
        storage.delete([_scratch_path(folder, image) for image in images])
    return entry


class Stale(NamedTuple):
    """The cache entries of documents that were read, but must be read again."""

    incomplete: list[str]  # their images are no longer all there, or they lacked a font
    outdated: list[str]  # a stored verdict on personal data has come to apply, or no longer does


def stale_entries(runner: Runner, output: str, entries: Sequence[cache.Entry], verdicts: VerdictStore | None) -> Stale:
    """Without `verdicts`, only lost images are looked for."""
    groups = shares(entries, lambda entry: int(entry.note) + 1, _PAGES_PER_CHECK_TASK, runner.workers)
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
