"""Encodes a row as samples that fit a pack: a conversation, a document, a preference pair or a GRPO problem."""

import bisect
import functools
import itertools
import random
import string
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from jori.infra.escaping import as_text
from jori.schemas.conversations import GUI_COLUMNS, IMAGE_MARK
from jori.schemas.train import Method
from jori.tasks.data.conversations.conversation import (
    Conversation,
    Message,
    check_turns,
    page_label,
    split_at_marks,
    without_marks,
)
from jori.tasks.data.conversations.messages import unsupported
from jori.tasks.data.conversations.reader import read_conversation, read_pair, read_prompt
from jori.tasks.data.conversations.rewriting import with_objects_filled_in
from jori.tasks.data.coordinates.conventions import in_convention
from jori.tasks.data.fields import first_of, parsed
from jori.tasks.data.questions.choices import read_choice
from jori.tasks.data.questions.question import read_turn
from jori.tasks.data.readers.records import BadRow
from jori.tasks.training.data.content import document_pages, is_document
from jori.tasks.training.data.datasets import Dataset, Entry, Row
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.images import ImageInfo, image_info, prefetch_images
from jori.tasks.training.data.plan import MixtureEntry
from jori.tasks.training.data.text import Segment
from jori.tasks.training.packs import SHORTENED, NotCheckable, Sample, SampleImage, Unfit, UnreadableImage
from jori.tasks.training.rewards import Problem, final_answer


def curated_problem(row: dict[str, Any]) -> tuple[Conversation, Problem]:
    if "target" in row and (row.get("task") == "referring" or not row["target"]):
        raise NotCheckable("A GUI sample has nothing to click.")
    asked = _prompt(row)
    if "target" in row:
        return asked, Problem(asked.messages, target=row["target"])
    if "options" in row:
        return asked, Problem(asked.messages, row["answer"], row["options"])
    with suppress(Unfit):
        if (problem := _answered(asked, _last_reply(row))).options:
            return asked, problem
    raise NotCheckable("A question has no options, so its answer cannot be checked.")


def users_problem(row: dict[str, Any]) -> tuple[Conversation, Problem]:
    nested = [inner for name in ("reward_model", "extra_info") if isinstance(inner := parsed(row.get(name)), dict)]
    fields = {name: value for layer in (*nested, row) for name, value in layer.items() if value is not None}
    answer = first_of(fields, "answer", "solution", "ground_truth")
    if not isinstance(answer, str | int | float | None):
        raise Unfit("An answer is neither text nor a number.")
    asked = _prompt(row)
    if isinstance(target := parsed(first_of(fields, "target", "box", "bbox", "point")), list):
        in_range = all(type(number) in (int, float) and 0 <= number <= 1 for number in target)
        if (
            len(target) not in (2, 4)
            or not in_range
            or not asked.images
            or target[0] > target[-2]
            or target[1] > target[-1]
        ):
            raise Unfit(
                "A target is not [x, y] or [x1, y1, x2, y2], from 0 to 1, on an image. The gui flow converts others."
            )
        return asked, Problem(asked.messages, target=target)
    options = parsed(first_of(fields, "options", "choices"))
    options = list(map(str, options)) if isinstance(options, list) else []
    return asked, _answered(asked, _last_reply(row) if answer is None else str(answer), options)


def _prompt(row: dict[str, Any]) -> Conversation:
    asked = read_prompt(row)
    check_turns(asked.messages)
    if fields := [field for field in asked.special_fields if field != "weight"]:
        raise unsupported(fields[0], "which GRPO's prompts and rewards do not have")
    if not asked.messages or asked.messages[-1].role != "user":
        raise Unfit("A prompt does not end in a user's turn.")
    return asked


def _last_reply(row: dict[str, Any]) -> str:
    conversation = read_conversation(row)
    if (last := conversation.messages[-1]).role != "assistant":
        raise Unfit("A row has no `answer`, `solution` or last reply to check against.")
    if not last.weight:
        raise unsupported("loss", "or `weight` that marks its last reply as one not to learn")
    if conversation.objects or last.tool_calls:
        raise unsupported(conversation.special_fields[0], "which GRPO's prompts and rewards do not have")
    return last.text


def _answered(asked: Conversation, reply: str, options: list[str] | None = None) -> Problem:
    """Options that have no column may be written in the question."""
    if not (answer := final_answer(reply)):
        raise Unfit("A row has no one final answer.")
    if options:
        if (right := read_choice(answer, options)) is None:
            raise Unfit("An answer is not the letter or the text of one option.")
        return Problem(asked.messages, string.ascii_uppercase[right], options)
    with suppress(BadRow):
        choices = read_turn(asked.messages[-1].text, answer).choices
        if choices and choices.alphabet == string.ascii_uppercase:
            return Problem(asked.messages, choices.alphabet[choices.right], choices.options)
    return Problem(asked.messages, answer)


_PAGES_AT_ONCE = 32


class EncodedRow(NamedTuple):
    samples: list[Sample]
    skipped: str | None = None  # one of SKIPS, or SHORTENED; a document that lost an image has samples as well
    detail: str = ""
    together: bool = False  # whether its samples must share a pack

    @property
    def pieces(self) -> list[list[Sample]]:
        return [self.samples] if self.together else [[sample] for sample in self.samples]


def is_gui_sample(dataset: Dataset, row: Row) -> bool:
    """Such a row gives the size of its screenshot, and its places from 0 to 1."""
    return dataset.is_table and isinstance(row, dict) and row.keys() >= GUI_COLUMNS


class RowEncoder(NamedTuple):
    encoder: Encoder
    ingredient: MixtureEntry
    max_length: int
    seed: int
    method: Method = "sft"
    reply_tokens: int = 0
    file: str = ""  # that the row at hand is from
    only_required_pages: bool = False  # to measure what a pack has to hold

    def encode(self, entry: Entry, epoch: int) -> EncodedRow:
        try:
            return self._replace(file=entry.file)._samples(entry, epoch)
        except NotCheckable as problem:
            return EncodedRow([], "not_checkable", problem.detail)
        except BadRow as problem:
            return EncodedRow([], "unfit", problem.detail)
        except UnreadableImage as problem:
            return EncodedRow([], "unreadable_image", str(problem))

    def _samples(self, entry: Entry, epoch: int) -> EncodedRow:
        row, dataset = entry.row, self.ingredient.dataset
        if isinstance(row, BadRow):
            raise row
        if is_document(dataset):
            return self._document(row)
        id, size = row["id"] if dataset.is_table else entry.name, None
        if is_gui_sample(dataset, row):
            size, (width, height) = row, self.encoder.vision.frame(row["width"], row["height"])
            row = in_convention(row | {"width": width, "height": height}, self.encoder.vision.convention)
        if self.method == "dpo":
            return self._pair(id, read_pair(row))
        if self.method == "grpo":
            is_curated = dataset.traits.verifiable or (dataset.is_table and bool(row.get("options")))
            return self._problem(id, *(curated_problem if is_curated else users_problem)(row), size)
        if self.ingredient.context == "document" and row["standalone"]:
            pages = document_pages(dataset, entry.file, row[dataset.traits.group_by or ""])
            return self._pdf_question(row, {number: image for number, image in enumerate(pages, 1) if image}, epoch)
        if dataset.traits.documents_table and row.get("required_pages"):
            shown = row["required_pages" if self.only_required_pages else "pages"]
            own = zip(row["pages"], row["images"], strict=True)
            return self._pdf_question(row, {number: image for number, image in own if number in shown}, epoch)
        conversation = read_conversation(row)
        if dataset.is_table and row.get("kind") == "corrected" and "short" in row:
            conversation.messages[-1:] = _without_opening(conversation.messages[-1].text, row["short"])
        return self._conversation(id, conversation, size)

    def _sized(self, image: str | bytes, size: dict[str, Any] | None = None) -> ImageInfo:
        return image_info(self.ingredient.dataset, self.file, image, size)

    def _use(self, image: str | bytes, size: dict[str, Any] | None = None) -> SampleImage:
        return self.encoder.vision.use(self._sized(image, size))

    def _for_model(
        self, conversation: Conversation, size: dict[str, Any] | None = None
    ) -> tuple[Conversation, list[SampleImage]]:
        vision = self.encoder.vision
        images = [self._sized(picture.source, size) for picture in conversation.images]
        sizes = [(image.width, image.height) for image in images]
        return with_objects_filled_in(conversation, sizes, vision.convention, vision.frame), list(
            map(vision.use, images)
        )

    def _pair(self, id: str, pair: Sequence[Conversation]) -> EncodedRow:
        for side in pair:
            check_turns(side.messages)
            _ends_of_learned_turns(side.messages)
        samples = [self.encoder.conversation(id, *self._for_model(side)) for side in pair]
        if (tokens := sum(len(sample.tokens) for sample in samples)) > self.max_length:
            return EncodedRow([], "too_long", f"One pair takes {tokens:,} tokens.")
        return EncodedRow(samples, together=True)

    def _problem(
        self, id: str, asked: Conversation, problem: Problem, size: dict[str, Any] | None = None
    ) -> EncodedRow:
        prompt = self.encoder.conversation(id, *self._for_model(asked, size))
        if len(prompt.tokens) + self.reply_tokens > self.max_length:
            return EncodedRow([], "too_long", f"One takes {len(prompt.tokens):,} tokens, and grpo.max_tokens more.")
        if problem.target:
            screenshot = self._sized(asked.images[-1].source, size)
            problem = problem._replace(frame=self.encoder.vision.frame(screenshot.width, screenshot.height))
        return EncodedRow([prompt._replace(learned=np.zeros_like(prompt.learned), weights=None, problem=problem)])

    def _longest(self, build: Callable[[int], Sample], most: int, if_shorter: str | None = None) -> EncodedRow:
        """The last of the growing samples 0 to `most` that fits."""
        build = functools.cache(build)
        if len(build(most).tokens) <= self.max_length:
            return EncodedRow([build(most)])
        if fitting := bisect.bisect(range(most), self.max_length, key=lambda count: len(build(count).tokens)):
            return EncodedRow([build(fitting - 1)], if_shorter)
        return EncodedRow([], "too_long", f"One takes {len(build(0).tokens):,} tokens.")

    def _conversation(self, id: str, conversation: Conversation, size: dict[str, Any] | None = None) -> EncodedRow:
        check_turns(conversation.messages)
        ends = _ends_of_learned_turns(conversation.messages)
        conversation, images = self._for_model(conversation, size)

        def build(last: int) -> Sample:
            opening = conversation.first(ends[last])
            return self.encoder.conversation(id, opening, images[: len(opening.images)])

        return self._longest(build, len(ends) - 1, SHORTENED)

    def _pdf_question(self, row: dict[str, Any], present: dict[int, str], epoch: int) -> EncodedRow:
        """With the pages that it needs, and as many others of those `present` as fit."""
        chunk, rng = row.get("required_pages") or row["pages"], random.Random(f"{self.seed} {epoch} {row['id']}")
        # Pages join from both sides at an even pace of their own, so the chunk may stand anywhere in a window.
        pace = rng.random()
        order = sorted(present, key=lambda page: max((chunk[0] - page) * pace, (page - chunk[-1]) * (1 - pace), 0))
        if row.get("required_pages"):  # they lie far apart, and the pages beside them would mark their places
            rng.shuffle(order)
        order.sort(key=lambda page: page not in chunk)
        images: dict[int, SampleImage] = {}
        tokens = 0
        for number, page in enumerate(order):
            if number >= len(chunk) and tokens > self.max_length:
                break
            if number % _PAGES_AT_ONCE == 0:
                prefetch_images(
                    self.ingredient.dataset, [present[ahead] for ahead in order[number : number + _PAGES_AT_ONCE]]
                )
            images[page] = self._use(present[page])
            tokens += images[page].tokens
        question, answer = row["messages"][0]["content"].rpartition(IMAGE_MARK)[2], row["messages"][1]["content"]

        def build(more: int) -> Sample:
            shown = sorted(order[: len(chunk) + more])
            marks = "\n".join(f"{page_label(page, row['language'])}\n{IMAGE_MARK}" for page in shown)
            messages = [Message("user", split_at_marks(marks + question)), Message("assistant", [answer])]
            return self.encoder.conversation(row["id"], Conversation(messages, []), [images[page] for page in shown])

        return self._longest(build, len(images) - len(chunk))

    def _document(self, row: dict[str, Any]) -> EncodedRow:
        chat_tokenizer, vision = self.encoder.chat_tokenizer, self.encoder.vision
        blocks: list[str | SampleImage] = [
            self._use(image, size) if image else text
            for text, image, size in zip(row["texts"], row["images"], row["image_info"], strict=True)
            if text or image
        ]
        if not any(isinstance(block, str) for block in blocks):
            raise Unfit("A document has no text.")
        pieces: list[Segment] = []
        for number, (block, following) in enumerate(itertools.zip_longest(blocks, blocks[1:])):
            if isinstance(block, str):
                pieces.append((block + "\n\n" * isinstance(following, str), number))
            else:
                pieces += [(markup, number) for markup in chat_tokenizer.markup(vision.placeholder(block))]
        tokens, owners = chat_tokenizer.tokenize(pieces)
        opening = np.array(chat_tokenizer.opening, np.int64)  # such as Gemma's <bos>, which every sample needs
        most = self.max_length - len(opening)
        is_text = np.array([isinstance(block, str) for block in blocks])
        fits = is_text | (np.bincount(owners, minlength=len(blocks)) <= most)
        tokens, owners = tokens[fits[owners]], owners[fits[owners]]

        samples = []
        for start, end in itertools.pairwise(_cuts(np.bincount(owners).tolist(), most)):
            if (learned := np.pad(is_text[owners[start:end]], (len(opening), 0)))[1:].any():
                images = [
                    block for index in np.unique(owners[start:end]) if isinstance(block := blocks[index], SampleImage)
                ]
                samples.append(self.encoder.sample(row["id"], np.append(opening, tokens[start:end]), learned, images))
        if not fits.all():
            return EncodedRow(samples, "too_long", "An image alone is longer than a pack.")
        return EncodedRow(samples) if samples else EncodedRow([], "unfit", "A document has no text to learn.")


def _cuts(lengths: list[int], most: int) -> list[int]:
    """Where to split a document: between blocks, and within one only if no pack could hold it."""
    cuts, end = [0], 0
    for length in lengths:
        start, end = end, end + length
        if length <= most < end - cuts[-1]:
            cuts.append(start)
        while end - cuts[-1] > most:
            cuts.append(cuts[-1] + most)
    return [*cuts, end]


def _ends_of_learned_turns(messages: Sequence[Message]) -> list[int]:
    """Where the conversation may be cut. What follows the last of them teaches nothing."""
    ends, end = [], 0
    for role, group in itertools.groupby(messages, lambda message: message.role):
        turn = list(group)
        end += len(turn)
        if role == "assistant" and any(message.weight for message in turn):
            ends.append(end)
    if ends:
        return ends
    if any(message.role == "assistant" for message in messages):
        raise Unfit("Every reply of a row is marked, by `loss` or `weight`, as one not to learn.")
    raise Unfit("A row has no reply to learn.")


def _without_opening(answer: str, opening: str) -> list[Message]:
    # Versions of output format 1 may have every placeholder broken up.
    for spelling in (without_marks(opening), as_text(opening)):
        if spelling and spelling in answer:
            stretches = zip(answer.partition(spelling), (1.0, 0.0, 1.0), strict=True)
            return [Message("assistant", [text], weight) for text, weight in stretches if text]
    raise Unfit("A corrected trace does not hold its wrong opening.")
