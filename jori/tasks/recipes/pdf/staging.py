"""The workers' part in reading a document.

Page images wait in the run's scratch folder, and move to OUTPUT/images only once the document is known to be free of
personal data.
"""

from collections.abc import Mapping
from typing import NamedTuple

import xxhash

from jori.infra import cache, storage
from jori.schemas.pdf import DocumentSettings
from jori.tasks.data.pdf import render
from jori.tasks.data.readers.records import BadRow, Part
from jori.tasks.data.text.prompt_language import language_of
from jori.tasks.engine.rules import Verdict
from jori.tasks.recipes.pdf.numbers import shown_numbers
from jori.tasks.recipes.pdf.pii_verdicts import StoredVerdict, VerdictStore
from jori.tasks.recipes.pdf.records import Document, Page

STEP = "pages"
PAGES_A_TASK = 4


class Drawn(NamedTuple):
    page_count: int
    pages: list[Page]
    languages: list[str]  # by their text layers
    verdict: Verdict | None = None


def warm_up() -> None:
    render.warm_up()
    shown_numbers("900101-1234567", ["resident"], "")
    signature("가 a")


def draw(folder: str, settings: DocumentSettings, part: Part, first: int) -> Drawn:
    try:
        rendered = render.render_pages(part, first, PAGES_A_TASK, settings.render, settings.markdown.text_layer)
    except BadRow as bad:
        return Drawn(0, [], [], Verdict(stage="read", reason=bad.reason, detail=bad.detail))
    # What the text layer gives away is never sent to a model.
    if verdict := _first_shown(settings, {page.number: page.text for page in rendered.pages}):
        return Drawn(0, [], [], verdict)
    pages = storage.overlapped(folder, lambda page: _waiting(folder, page), rendered.pages)
    return Drawn(rendered.page_count, pages, [language_of(page.text) for page in rendered.pages])


def _first_shown(settings: DocumentSettings, texts: Mapping[int, str]) -> Verdict | None:
    found = (shown_numbers(text, settings.pii.reject, f"Page {number}") for number, text in texts.items())
    return next(filter(None, found), None)


def _waiting(folder: str, drawn: render.RenderedPage) -> Page:
    if drawn.problem:
        verdict = Verdict(stage="pages", reason=drawn.problem, detail="The page could not be drawn.")
        return Page(number=drawn.number, verdict=verdict)
    page = Page(number=drawn.number, image=_put(folder, drawn.jpeg), width=drawn.width, height=drawn.height)
    if drawn.markdown:
        page.markdown, page.method = drawn.markdown, "text_layer"
    if drawn.blank:
        page.markdown, page.method = "", "blank"
    return page


def _put(folder: str, jpeg: bytes) -> str:
    digest = xxhash.xxh3_128_hexdigest(jpeg)
    storage.write(waiting_path(folder, location := f"images/{digest[:2]}/{digest}.jpg"), jpeg)
    return location


def waiting_path(folder: str, location: str | None) -> str:
    return f"{folder}/{(location or '').rpartition('/')[2]}"


def turn(folder: str, page: Page, degrees: int) -> Page:
    image = _put(folder, render.turned(storage.read(waiting_path(folder, page.image)), degrees))
    width, height = (page.width, page.height) if degrees == 180 else (page.height, page.width)
    return page.model_copy(update={"image": image, "width": width, "height": height, "rotation": degrees})


def count_pages(settings: DocumentSettings, part: Part) -> int:
    try:
        return render.render_pages(part, 1, 0, settings.render, False).page_count
    except BadRow:
        return 0


def finish(
    verdicts: VerdictStore,
    folder: str,
    settings: DocumentSettings,
    key: str,
    document: Document,
    said: Mapping[int, list[str]],
) -> cache.Entry:
    """`said` is all that the reader said of each page, whether or not it could be used."""
    output, text = verdicts.output, document.text
    if shown := _first_shown(settings, {number: "\n\n".join(said[number]) for number in sorted(said)}):
        verdicts.write(document, StoredVerdict(verdict=shown, bill=document.bill), in_question=False)
    if verdict := document.verdict or shown:
        document = Document(**document.model_dump(include={"id", "source_file", "pixels", "bill"}), verdict=verdict)
    else:
        document.language = language_of(text) if settings.language == "auto" else settings.language
        document.signature = signature(text)

    def keep(location: str) -> None:
        if storage.is_remote(output) or not storage.stat(f"{output}/{location}"):  # asking S3 costs as much as copying
            storage.link(waiting_path(folder, location), f"{output}/{location}")

    images = {page.image for page in document.pages if page.image}
    storage.overlapped(output, keep, images)
    entry = cache.put_record(output, STEP, key, str(len(document.pages)), document)
    if verdict:
        storage.delete_folder(folder)
    else:  # with no listing; a page as it was before turning goes when the run ends
        storage.delete([waiting_path(folder, image) for image in images])
    return entry


def signature(text: str) -> str | None:
    # Numba takes a while to import, and only workers need it.
    from jori.tasks.data.dedup.minhash import sign
    from jori.tasks.data.text import tokens

    return sign(tokens.scan(tokens.pack([text])))[0].tobytes().hex() if any(map(str.isalnum, text)) else None
