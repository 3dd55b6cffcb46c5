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
from jori.tasks.evaluation.answers import read_option
from jori.tasks.evaluation.items import Item, Shown
from jori.tasks.evaluation.judging import JUDGED, judge_request, read_verdict
from jori.tasks.evaluation.model import loadable_roles
from jori.tasks.evaluation.pictures import prepared
from jori.tasks.evaluation.pointing import place_request
from jori.tasks.evaluation.reading import Suite, full_id
from jori.tasks.evaluation.scoring import Answered
from jori.tasks.evaluation.setup import Setup
from jori.tasks.evaluation.translation import checked_translation, translation_request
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
        answered = [answer for _, answer in results if isinstance(answer, Answered)]
        run.warnings += _judge_failures(items, answered, run.settings.max_judge_failures)
        return answered, asker.bill

    return with_client(patient, loadable_roles(setup.model), work)


def _judge_failures(items: Sequence[Item], answers: Sequence[Answered], most: float) -> list[str]:
    """A warning per benchmark, or an error if the score would be of too few items to stand for it."""
    totals, warnings = Counter(item.benchmark for item in items), []
    failed = [(item.benchmark, answer) for item, answer in zip(items, answers, strict=True) if answer.judge_failed]
    for name, count in Counter(name for name, _ in failed).items():
        told = (
            f"The judge gave no verdict on {count:,} of the {totals[name]:,} item{'s' * (totals[name] > 1)} of {name}"
        )
        if count > most * totals[name]:
            example = next(answer.judgement or "" for benchmark, answer in failed if benchmark == name)
            raise RunError(
                f"{told}, which is over max_judge_failures={most:g}. One of its replies: {example[:200]!r}. Name a "
                "stronger models.judge, or raise models.attempts or max_judge_failures: the replies so far are kept."
            )
        warnings.append(f"{told}. Its scores are of the others, and the metric judge_failed gives their share.")
    return warnings


def _with_verdict(kind: str, reply: str) -> str:
    read_verdict(kind, reply)
    return reply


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
        try:
            translation = item.translation or (await self._translate(item) if item.language else "")
        except BadReply as bad:
            return Refused(f"the translator failed: {bad.detail}")
        answered = await self._answer(item._replace(question=translation or item.question))
        if isinstance(answered, Refused):
            return answered
        said = "" if answered.problem else outside_thinking(answered.reply).strip()
        # LLaVA-Bench needs its reference's score even beside a reply that counts as wrong.
        if item.kind in JUDGED and (said or item.kind == "llava_bench"):
            return await self._judge(item, answered, said)
        if said and self.setup.has_extractor and (text := self._for_extractor(item, said)):
            try:
                request = Request("extraction", [text], _EXTRACTED_TOKENS, must_be_unhindered=True)
                return answered._replace(extracted=await self.client.ask(self.bill, "extractor", request, _extracted))
            except BadReply as bad:
                return Refused(f"the extractor failed: {bad.detail}")
        return answered._replace(translation=translation)

    async def _translate(self, item: Item) -> str:
        request = translation_request(self.setup.prompts, item)
        return await self.client.ask(self.bill, "translator", request, partial(checked_translation, item))

    async def _judge(self, item: Item, answered: Answered, said: str) -> Answered | Refused:
        request = judge_request(self.setup.prompts, item, said, [self._picture(shown, None) for shown in item.shown])
        try:
            judgement = await self.client.ask(self.bill, "judge", request, partial(_with_verdict, item.kind))
        except BadReply as bad:
            if bad.is_the_servers:
                return Refused(f"the judge failed: {bad.detail}")
            return answered._replace(judgement=bad.said, judge_failed=True)
        return answered._replace(judgement=judgement)

    def _for_extractor(self, item: Item, said: str) -> str | None:
        if item.kind == "document":
            return fill(self.setup.prompts, "extract", "en", question=item.question, answer=said)
        choices = item.choices if (item.layout, item.kind) == ("vlmevalkit", "choice") else None
        if not choices or read_option(said, choices) is not None:
            return None
        return fill(self.setup.prompts, "extract_option", "en", question=item.text.replace(IMAGE_MARK, ""), answer=said)

    async def _answer(self, item: Item) -> Answered | Refused:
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
            return Answered(await self.client.ask(self.bill, "default", request, str))
        except BadReply as bad:
            return Refused(bad.detail) if bad.is_the_servers else Answered(bad.said, bad.reason)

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
        prompt = _PROMPTS.get(item.kind) if item.prompt is None else item.prompt
        if prompt and not (item.kind == "document" and self.setup.has_extractor):
            text = fill(prompts, prompt, language, question=text)
        pictures = [self._picture(shown, None) for shown in item.shown]
        pairs = itertools.zip_longest(text.split(IMAGE_MARK, len(pictures)), pictures)
        return Request("answer", [part for pair in pairs for part in pair if part], _MAX_TOKENS, system=item.system)
