"""Puts every item to the model, once and greedily. There is no score while a server leaves any item unanswered."""

import dataclasses
import itertools
import json
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from jori.infra.concurrency import Limiter
from jori.infra.errors import RunError
from jori.infra.escaping import as_text
from jori.infra.hashing import fingerprint
from jori.infra.models.client import Bill, Client
from jori.infra.models.requests import Picture, Request
from jori.infra.models.service import BadReply, ServerFault
from jori.infra.progress import progress
from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.evaluate import EvaluateSettings
from jori.tasks.data.conversations.conversation import page_label
from jori.tasks.data.prompts import fill
from jori.tasks.data.questions.wording import language_of_question
from jori.tasks.engine.models import with_client
from jori.tasks.engine.run import Run
from jori.tasks.evaluation.items import Item, Shown
from jori.tasks.evaluation.model import loadable_roles
from jori.tasks.evaluation.pictures import prepared
from jori.tasks.evaluation.pointing import place_request
from jori.tasks.evaluation.reading import Suite, full_id
from jori.tasks.evaluation.scoring import Answered
from jori.tasks.evaluation.setup import Setup
from jori.tasks.training.rewards import outside_thinking

_SETTING = "leave_out"
_CAUSES_SHOWN = 3


class Unanswered(RunError):
    """Its message ends in the setting that leaves the items out."""


def unanswered(suite: Suite, left_out: Sequence[str], refusals: Sequence[tuple[Item, str]]) -> RunError:
    """`refusals` has each item with what the server said."""
    causes = Counter(cause for _, cause in refusals).most_common()
    told = "; ".join(f"{count:,} × {cause.rstrip('.')}" for cause, count in causes[:_CAUSES_SHOWN])
    message = (
        f"There is no score yet, because {len(refusals):,} of the {len(suite.items):,} items got no answer "
        f"({told}{'; and others' * (len(causes) > _CAUSES_SHOWN)}). Raise the server's limits, or lower max_pixels or "
        "pages.longest_side, and run the same command: the replies so far are kept."
    )
    if len(refusals) == len(suite.items):
        return RunError(message)
    ids = [full_id(item) if item.id in suite.shared_ids else item.id for item, _ in refusals]
    value = shlex.quote(json.dumps([*left_out, *ids], ensure_ascii=False))
    return Unanswered(f"{message} Or score the other items alone, with:\n--set {_SETTING}={value}")


@contextmanager
def settings_under(section: str) -> Iterator[None]:
    """For a flow that has evaluate's settings as one of its sections."""
    try:
        yield
    except Unanswered as error:
        raise RunError(str(error).replace(f"\n--set {_SETTING}=", f"\n--set {section}.{_SETTING}=")) from None


_MAX_TOKENS, _EXTRACTED_TOKENS = 1024, 1024
_TOO_MUCH = (400, 413, 422, 500)  # what a server answers to a request beyond its limits or its memory
_PROMPTS = {"choice": "choice", "open": "short", "short": "short", "slides": "short", "document": "document"}
_PROMPTS |= {"choices": "choices"}


class Refused(NamedTuple):
    cause: str


def ask_all(
    run: Run[EvaluateSettings], setup: Setup, items: list[Item], reply_scope: str
) -> tuple[list[Answered], Bill]:
    if not items:
        return [], Counter()
    # Bad replies are what is being measured, so no number of them stops the run.
    models = run.settings.models.model_copy(update={"give_up_after": None})
    patient = dataclasses.replace(run, settings=run.settings.model_copy(update={"models": models}))
    # Questions on the same images go together, for the prefix cache and so that each image is prepared once.
    order = sorted(range(len(items)), key=lambda place: [image.hash for image in items[place].shown[:2]])

    async def work(client: Client) -> tuple[list[Answered], Bill]:
        asker = _Asker(client, setup, run.settings, reply_scope)
        with progress("ask", len(items), "items") as advance:

            async def ask(place: int) -> Answered | Refused:
                answered = await asker.ask(items[place])
                advance()
                return answered

            answers = dict(zip(order, await Limiter(client.window).map(ask, order), strict=True))
        results = [(items[place], answer) for place, answer in sorted(answers.items())]
        if refusals := [(item, answer.cause) for item, answer in results if isinstance(answer, Refused)]:
            raise unanswered(setup.suite, run.settings.leave_out, refusals)
        return [answer for _, answer in results if isinstance(answer, Answered)], asker.bill

    return with_client(patient, loadable_roles(setup.model), work)


def _extracted(reply: str) -> str:
    if not reply:
        raise BadReply("empty", "The reply is empty.")
    return reply


class _Asker:
    def __init__(self, client: Client, setup: Setup, settings: EvaluateSettings, reply_scope: str) -> None:
        self.client, self.setup, self.settings, self.bill = client, setup, settings, Counter[str]()
        # A stored reply that is longer than max_tokens would not have been cut off, so the cap is part of its key.
        self._sample = int(fingerprint(reply_scope, settings.max_tokens)[:15], 16)
        self._pictures = WeakValueDictionary[str, Picture]()  # each lasts while an item that shows it is under way

    async def ask(self, item: Item) -> Answered | Refused:
        try:
            return await self._ask(item)
        except ServerFault as fault:
            # Such as too many images. Other flows stop at that, but here it may be a few items of many.
            if fault.answer.status in _TOO_MUCH:
                return Refused(fault.answer.message)
            raise

    async def _ask(self, item: Item) -> Answered | Refused:
        request = self._request(item)
        request = request._replace(
            max_tokens=self.settings.max_tokens or request.max_tokens,
            sample=self._sample,
            attempts=1,
            with_thinking=True,
            start_will_do=self.settings.score_cut_off,
            must_be_unhindered=True,
        )
        try:
            reply = await self.client.ask(self.bill, "default", request, str)
        except BadReply as bad:
            return Refused(bad.detail) if bad.is_the_servers else Answered(bad.said, bad.reason)
        if item.kind != "document" or not self.setup.has_extractor or not (said := outside_thinking(reply).strip()):
            return Answered(reply)
        text = fill(self.setup.prompts, "extract", "en", question=item.question, answer=said)
        try:
            extracting = Request("extraction", [text], _EXTRACTED_TOKENS, must_be_unhindered=True)
            return Answered(reply, None, await self.client.ask(self.bill, "extractor", extracting, _extracted))
        except BadReply as bad:
            return Refused(f"the extractor failed: {bad.detail}")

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
        text = item.text or "".join(pages) + as_text(item.with_context or item.question)
        if item.kind in _PROMPTS and not (item.kind == "document" and self.setup.has_extractor):
            text = fill(prompts, _PROMPTS[item.kind], language, question=text)
        pictures = [self._picture(shown, None) for shown in item.shown]
        pairs = itertools.zip_longest(text.split(IMAGE_MARK, len(pictures)), pictures)
        return Request("answer", [part for pair in pairs for part in pair if part], _MAX_TOKENS, system=item.system)
