"""Every page to Markdown. Workers draw ahead, while this keeps the reader busy."""

import asyncio
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress

from jori.infra import cache, storage
from jori.infra.concurrency import Limiter, in_store
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Bill, Client, unfenced
from jori.infra.models.requests import Picture, Request
from jori.infra.models.roles import identity
from jori.infra.models.service import BadReply
from jori.infra.progress import progress
from jori.tasks.data.prompts import fill, named
from jori.tasks.data.readers.records import Part
from jori.tasks.data.text.normal import nfc
from jori.tasks.data.text.prompt_language import language_of
from jori.tasks.engine.models import with_client
from jori.tasks.engine.rules import Verdict
from jori.tasks.engine.run import Run
from jori.tasks.recipes.pdf import staging
from jori.tasks.recipes.pdf.pii_verdicts import VerdictStore, verdict_store
from jori.tasks.recipes.pdf.records import Document, Metadata, Page
from jori.tasks.recipes.pdf.setup import Setup
from jori.tasks.recipes.pdf.stale import stale_entries

_TURN = re.compile(r"\W*ROTATE (90|180|270)\W*")
_BLANK = re.compile(r"\W*BLANK PAGE\W*")
_REFUSAL = re.compile(
    r"(?=(?:I['’]m |I am )?(?:sorry|unable)|I (?:can['’]t|cannot)|죄송)"
    r"(?=.{0,300}(?:assist|help|transcribe|process|도와|옮겨|처리|변환)).{0,300}",
    re.IGNORECASE | re.DOTALL,
)
_METADATA_TOKENS = 2048


def sampled(parts: list[Part], count: int | None) -> list[Part]:
    """Spread over the source, and a larger sample holds a smaller one."""
    if count is None:
        return parts
    return sorted(sorted(parts, key=lambda part: fingerprint(part.name))[:count], key=lambda part: part.name)


def _keys(run: Run, setup: Setup) -> dict[str, Part]:
    settings = setup.settings
    how = fingerprint(
        run.recipe.revisions[staging.STEP],
        [settings.render, settings.markdown.model_dump(exclude={"max_unread_share"}), settings.pii, settings.language],
        [identity(setup.roles["reader"]), settings.models.retry_key],
        named(setup.prompts, "markdown", "sideways", "metadata"),
    )
    return {
        fingerprint(how, part.name, part.names, [(file.path, file.stamp) for file in part.files]): part
        for part in sampled(run.source.parts, settings.limit)
    }


def has_unread(run: Run, setup: Setup) -> bool:
    return bool(_keys(run, setup).keys() - cache.finished(run.output, staging.STEP).keys())


def read_documents(run: Run, setup: Setup, only_restore: bool) -> dict[str, cache.Entry]:
    """Each document's cache entry, by its id. With `only_restore`, none is read but those whose images have gone."""
    parts = _keys(run, setup)
    entries = {key: entry for key, entry in cache.finished(run.output, staging.STEP).items() if key in parts}
    verdicts = verdict_store(run.output, setup.roles, setup.settings.pii.reject, with_stored=not only_restore)
    stale = stale_entries(run.runner, run.output, list(entries.values()), None if only_restore else verdicts)
    storage.delete([f"{run.output}/{name}" for name in stale.outdated])
    unread = {*map(cache.key_of, stale.incomplete), *(() if only_restore else parts.keys() - entries.keys())}
    run.work.measured += len(unread)
    unread.update(map(cache.key_of, stale.outdated))
    if wanted := [(key, part) for key, part in parts.items() if key in unread]:
        entries |= with_client(run, setup.roles, lambda client: _Reading(run, setup, verdicts, client).read_all(wanted))
    return {part.name: entries[key] for key, part in parts.items() if key in entries}


class _Reading:
    def __init__(self, run: Run, setup: Setup, verdicts: VerdictStore, client: Client) -> None:
        self.verdicts = verdicts
        self.run, self.setup, self.settings, self.client = run, setup, setup.settings, client
        self.drawing, self.asking = asyncio.Semaphore(run.runner.in_flight), Limiter(client.window)
        self.batches = Limiter(run.runner.in_flight)

    async def read_all(self, wanted: list[tuple[str, Part]]) -> dict[str, cache.Entry]:
        await self.client.ready(*self.setup.roles)
        for_writing = self.verdicts._replace(stored=frozenset())  # it is sent along with every document

        async def read(job: tuple[str, Part]) -> tuple[str, cache.Entry]:
            key, part = job
            folder = f"{self.run.scratch}/{key}"
            said: dict[int, list[str]] = defaultdict(list)
            document = await self.read(folder, part, said)
            entry = await self.client.compute(staging.finish, for_writing, folder, self.settings, key, document, said)
            advance()
            return key, entry

        with progress("markdown", len(wanted), "documents") as advance:
            return dict(await Limiter(self.client.window + self.run.runner.in_flight).map(read, wanted))

    async def read(self, folder: str, part: Part, said: dict[int, list[str]]) -> Document:
        """A document is drawn whole first, so that no call is spent on one that is then refused."""
        document = Document(id=part.name, source_file=part.names[0])
        draw = functools.partial(self.client.compute, staging.draw, folder, self.settings, part)
        async with self.drawing:
            batches = [await draw(1)]
            later = range(1 + staging.PAGES_A_TASK, batches[0].page_count + 1, staging.PAGES_A_TASK)
            batches += await self.batches.map(draw, later) if later else []
        if verdict := next((batch.verdict for batch in batches if batch.verdict), None):
            return document.model_copy(update={"verdict": verdict})

        drawn = [pair for batch in batches for pair in zip(batch.pages, batch.languages, strict=True)]
        document.pixels = fingerprint([page.image for page, _ in drawn])
        if name := self.verdicts.name_for(document.pixels):
            return document.model_copy(update=dict(await in_store(self.run.output, self.verdicts.read, name)))

        opening = next((page.number for page, _ in drawn if page.image and page.method != "blank"), None)
        document.bill = Counter()

        async def read_page(pair: tuple[Page, str]) -> Page:
            page, language = pair
            pictures = functools.cache(lambda image: Picture.stored(staging.waiting_path(folder, image)))
            if page.image and page.markdown is None:
                language = self.language(language)
                page = await self.transcribe(document.bill, folder, pictures, page, language, said[page.number])
            if page.number == opening:
                document.metadata = await self.describe(document.bill, pictures(page.image), page, said[page.number])
                said[page.number] += dict(document.metadata or ()).values()
            return page

        document.pages = await self.asking.map(read_page, drawn)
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
        said: list[str],
    ) -> Page:
        """Adds to `said` all that the reader said."""
        seen: list[str] = []

        async def ask(page: Page, may_turn: bool) -> str:
            sideways = fill(self.setup.prompts, "sideways", language) if may_turn else ""
            prompt = fill(self.setup.prompts, "markdown", language, sideways=sideways).strip()
            seen.append(str(page.image))
            request = Request(
                "markdown", [pictures(page.image), prompt], self.settings.markdown.max_tokens, transcript=said
            )
            return await self.client.ask(bill, "reader", request, _markdown)

        page, tried = drawn, {0}
        try:
            text = await ask(page, self.settings.markdown.straighten)
            while turn := _TURN.fullmatch(text):
                degrees = (page.rotation + int(turn[1])) % 360
                if degrees in tried:  # it is going round in circles
                    page, text = drawn, await ask(drawn, False)
                    break
                tried.add(degrees)
                page = await self.client.compute(staging.turn, folder, drawn, degrees)
                text = await ask(page, True)
            if _TURN.fullmatch(text):
                raise BadReply("not_upright", "The reader finds the page upright in no position.")
        except BadReply as bad:
            page = drawn.model_copy(update={"verdict": Verdict(stage="pages", reason=bad.reason, detail=bad.detail)})
        else:
            page = page.model_copy(update={"markdown": "" if _BLANK.fullmatch(text) else text, "method": "reader"})
        return page.model_copy(update={"other_rotations": [image for image in seen if image != page.image]})

    async def describe(self, bill: Bill, picture: Picture, page: Page, said: list[str]) -> Metadata | None:
        prompt = fill(self.setup.prompts, "metadata", self.language(language_of(page.markdown or "")))
        request = Request("metadata", [picture, prompt], _METADATA_TOKENS, transcript=said)
        with suppress(BadReply):  # questions can do without it
            return await self.client.ask_for(bill, "reader", request, Metadata)
        return None


def _markdown(reply: str) -> str:
    if not reply:
        raise BadReply("empty_reply", "The reader said nothing about a page that is not blank.")
    if _REFUSAL.fullmatch(reply):
        raise BadReply("refused", "The reader declines to transcribe the page.")
    return nfc(unfenced(reply.replace("\r\n", "\n"), "markdown", "md"))
