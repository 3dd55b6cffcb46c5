"""Puts every item to the model, once and greedily."""

import dataclasses
import itertools
from collections import Counter
from functools import partial
from weakref import WeakValueDictionary

from jori.infra.gates import Gate
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Bill, Client
from jori.infra.models.requests import Picture, Request
from jori.infra.models.service import BadReply
from jori.infra.placeholders import as_text
from jori.infra.progress import progress
from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.evaluate import EvaluateSettings
from jori.tasks.asking import converse
from jori.tasks.evaluation.items import Item, Shown
from jori.tasks.evaluation.model import loadable_roles
from jori.tasks.evaluation.pictures import prepared
from jori.tasks.evaluation.pointing import place_request
from jori.tasks.evaluation.scoring import Answered
from jori.tasks.evaluation.setup import Setup
from jori.tasks.multi_image.wording import language_of_question
from jori.tasks.pdf.chunks import page_label
from jori.tasks.prompts import fill
from jori.tasks.run import Run
from jori.tasks.training.rewards import outside_thinking

_MAX_TOKENS, _EXTRACTED_TOKENS = 1024, 1024
_PROMPTS = {"choice": "choice", "open": "short", "short": "short", "slides": "short", "document": "document"}


def ask_all(run: Run[EvaluateSettings], setup: Setup, items: list[Item], sitting: str) -> tuple[list[Answered], Bill]:
    if not items:
        return [], Counter()
    # Bad replies are what is being measured, so no number of them stops the run.
    models = run.settings.models.model_copy(update={"give_up_after": None})
    patient = dataclasses.replace(run, settings=run.settings.model_copy(update={"models": models}))
    # Questions on the same images go together, for the prefix cache and so that each image is prepared once.
    order = sorted(range(len(items)), key=lambda place: [one.hash for one in items[place].shown[:2]])

    async def work(client: Client) -> tuple[list[Answered], Bill]:
        asker = _Asker(client, setup, run.settings, sitting)
        with progress("ask", len(items), "items") as advance:

            async def ask(place: int) -> Answered:
                answered = await asker.ask(items[place])
                advance()
                return answered

            answers = dict(zip(order, await Gate(client.window).map(ask, order), strict=True))
        return [answers[place] for place in range(len(items))], asker.bill

    return converse(patient, loadable_roles(setup.model), work)


class _Asker:
    def __init__(self, client: Client, setup: Setup, settings: EvaluateSettings, sitting: str) -> None:
        self.client, self.setup, self.settings, self.bill = client, setup, settings, Counter[str]()
        # A stored reply that is longer than max_tokens would not have been cut off, so the cap is part of its key.
        self._sample = int(fingerprint(sitting, settings.max_tokens)[:15], 16)
        self._pictures = WeakValueDictionary[str, Picture]()  # each lasts while an item that shows it is under way

    async def ask(self, item: Item) -> Answered:
        request = self._request(item)
        request = request._replace(
            max_tokens=self.settings.max_tokens or request.max_tokens,
            sample=self._sample,
            attempts=1,
            with_thinking=True,
            start_will_do=self.settings.score_cut_off,
        )
        try:
            reply = await self.client.ask(self.bill, "default", request, str)
        except BadReply as bad:
            return Answered(bad.said, bad.reason)
        if item.kind != "document" or not self.setup.has_extractor or not (said := outside_thinking(reply).strip()):
            return Answered(reply)
        text = fill(self.setup.prompts, "extract", "en", question=item.question, answer=said)
        try:
            extracting = Request("extraction", [text], _EXTRACTED_TOKENS)
            return Answered(reply, None, await self.client.ask(self.bill, "extractor", extracting, str))
        except BadReply as bad:
            return Answered(reply, f"extractor_{bad.reason}")

    def _picture(self, shown: Shown, frame: tuple[int, int] | None) -> Picture:
        most = self.settings.max_pixels
        load = partial(self.client.compute, prepared, shown, frame, most, self.settings.pages)
        hash = fingerprint(shown.hash, frame or most)
        return self._pictures.setdefault(hash, Picture(hash, load))

    def _request(self, item: Item) -> Request:
        prompts, pointer = self.setup.prompts, self.setup.pointer
        if item.target and pointer:
            return place_request(pointer, prompts, item, self._picture(item.shown[0], pointer.frame(item.shown[0])))
        language = language_of_question(item.question)
        pages = (f"{page_label(number, language)}\n{IMAGE_MARK}\n" for number in range(1, len(item.shown) + 1))
        text = item.text or "".join(pages) + as_text(item.question)
        if item.kind in _PROMPTS and not (item.kind == "document" and self.setup.has_extractor):
            text = fill(prompts, _PROMPTS[item.kind], language, question=text)
        pictures = [self._picture(shown, None) for shown in item.shown]
        pairs = itertools.zip_longest(text.split(IMAGE_MARK, len(pictures)), pictures)
        return Request("answer", [part for pair in pairs for part in pair if part], _MAX_TOKENS, system=item.system)
