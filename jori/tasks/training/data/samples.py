"""From a row to samples that fit a pack."""

import bisect
import functools
import itertools
import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from jori.infra import storage
from jori.infra.errors import RunError
from jori.infra.placeholders import as_text
from jori.schemas.conversations import IMAGE_MARK
from jori.schemas.train import Method
from jori.tasks.gui.conventions import in_convention
from jori.tasks.pdf.chunks import page_label
from jori.tasks.readers.parquet import open_parquet
from jori.tasks.readers.records import BadRow
from jori.tasks.training.data import lessons
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.images import Sized, look_ahead, measure
from jori.tasks.training.data.layouts import Conversation, Turn, Unfit, marked, own_conversation, users_conversation
from jori.tasks.training.data.order import Entry
from jori.tasks.training.data.plan import PlannedIngredient
from jori.tasks.training.data.text import Piece
from jori.tasks.training.packs import ImageUse, Sample, UnreadableImage
from jori.tasks.training.rewards import Problem

_PAGES_AT_ONCE = 32


class Made(NamedTuple):
    samples: list[Sample]
    skipped: str | None = None  # one of SKIPS; a document that lost an image has samples as well
    detail: str = ""
    together: bool = False  # whether its samples must share a pack

    @property
    def pieces(self) -> list[list[Sample]]:
        return [self.samples] if self.together else [[sample] for sample in self.samples]


class Maker(NamedTuple):
    encoder: Encoder
    ingredient: PlannedIngredient
    max_length: int
    seed: int
    method: Method = "sft"
    reply_tokens: int = 0

    def make(self, entry: Entry, epoch: int) -> Made:
        try:
            return self._samples(entry, epoch)
        except Unfit as problem:
            return Made([], "unfit", str(problem))
        except UnreadableImage as problem:
            return Made([], "unreadable_image", str(problem))

    def prepare(self, entries: Sequence[Entry]) -> None:
        dataset = self.ingredient.dataset
        if dataset.flow in ("gui", "interleaved"):  # their tables have the sizes
            return
        images: list[str | bytes] = []
        for _, _, row in entries:
            if dataset.flow and isinstance(row, dict):
                images += row["images"] or []
            elif storage.is_remote(dataset.image_root):
                with suppress(Unfit):
                    images += lessons.users_images(self.method, row)
        look_ahead(dataset, images)

    def _samples(self, entry: Entry, epoch: int) -> Made:
        row, flow = entry.row, self.ingredient.dataset.flow
        if isinstance(row, BadRow):
            raise Unfit(row.detail)
        if self.method == "dpo":
            return self._pair(
                row["id"] if flow else entry.name, (lessons.own_pair if flow else lessons.users_pair)(row)
            )
        if flow is None and self.method == "grpo":
            return self._problem(entry.name, *lessons.users_problem(row))
        if flow is None:
            return self._conversation(entry.name, users_conversation(row))
        if "texts" in row:
            return self._document(row)
        if flow == "gui":
            width, height = self.encoder.vision.frame(row["width"], row["height"])
            written = in_convention(row | {"width": width, "height": height}, self.encoder.vision.convention)
            if self.method == "grpo":
                return self._problem(row["id"], *lessons.own_problem(written), row)
            return self._conversation(row["id"], own_conversation(written), row)
        if self.method == "grpo":
            return self._problem(row["id"], *lessons.own_problem(row))
        conversation = own_conversation(row)
        if flow == "reasoning" and row["kind"] == "corrected":
            conversation.turns[-1] = _without_opening(conversation.turns[-1], as_text(row["short"]))
        if self.ingredient.context == "document" and row["standalone"]:
            return self._whole_pdf(row, _pages_beside(entry.file)[row["document"]], epoch)
        return self._conversation(row["id"], conversation)

    def _use(self, image: str | bytes, size: dict[str, Any] | None = None) -> ImageUse:
        return self.encoder.vision.use(self._sized(image, size))

    def _sized(self, image: str | bytes, size: dict[str, Any] | None) -> Sized:
        dataset = self.ingredient.dataset
        if isinstance(image, str) and size and size["width"] and size["height"]:
            return Sized(storage.resolve(dataset.image_root, image), size["width"], size["height"])
        return measure(dataset, image)

    def _last_turn(self, id: str, turns: Sequence[Turn], images: Sequence[ImageUse]) -> Sample:
        """Earlier answers are only context."""
        sample = self.encoder.conversation(id, turns, images)
        sample.learned[: np.flatnonzero(sample.learned[1:] & ~sample.learned[:-1])[-1]] = False
        return sample

    def _pair(self, id: str, pair: Sequence[Conversation]) -> Made:
        images = [self._use(image) for image in pair[0].images]
        samples = [self._last_turn(id, one.turns, images) for one in pair]
        if (tokens := sum(len(sample.tokens) for sample in samples)) > self.max_length:
            return Made([], "too_long", f"One pair takes {tokens:,} tokens.")
        return Made(samples, together=True)

    def _problem(self, id: str, asked: Conversation, problem: Problem, size: dict[str, Any] | None = None) -> Made:
        sizes = [self._sized(image, size) for image in asked.images]
        prompt = self.encoder.conversation(id, asked.turns, [self.encoder.vision.use(one) for one in sizes])
        if len(prompt.tokens) + self.reply_tokens > self.max_length:
            return Made([], "too_long", f"One takes {len(prompt.tokens):,} tokens, and grpo.max_tokens more.")
        if problem.target:
            problem = problem._replace(frame=self.encoder.vision.frame(sizes[-1].width, sizes[-1].height))
        return Made([prompt._replace(learned=np.zeros_like(prompt.learned), problem=problem)])

    def _longest(self, build: Callable[[int], Sample], most: int) -> Made:
        """The last of the growing samples 0 to `most` that fits."""
        build = functools.cache(build)
        if len(build(most).tokens) > self.max_length:
            most = bisect.bisect(range(most), self.max_length, key=lambda count: len(build(count).tokens)) - 1
        if most < 0:
            return Made([], "too_long", f"One takes {len(build(0).tokens):,} tokens.")
        return Made([build(most)])

    def _conversation(self, id: str, conversation: Conversation, size: dict[str, Any] | None = None) -> Made:
        images = [self._use(image, size) for image in conversation.images]
        ends = [number for number, turn in enumerate(conversation.turns, 1) if turn.role == "assistant"]

        def build(last: int) -> Sample:
            turns = conversation.turns[: ends[last]]
            return self.encoder.conversation(id, turns, images[: sum(turn.parts.count(None) for turn in turns)])

        return self._longest(build, len(ends) - 1)

    def _whole_pdf(self, row: dict[str, Any], pages: list[str | None], epoch: int) -> Made:
        chunk, rng = row["pages"], random.Random(f"{self.seed} {epoch} {row['id']}")
        present = {number: image for number, image in enumerate(pages, 1) if image}
        # Pages join from both sides at an even pace of their own, so the chunk may stand anywhere in a window.
        pace = rng.random()
        order = sorted(present, key=lambda page: max((chunk[0] - page) * pace, (page - chunk[-1]) * (1 - pace), 0))
        order.sort(key=lambda page: page not in chunk)
        images: dict[int, ImageUse] = {}
        tokens = 0
        for number, page in enumerate(order):
            if number >= len(chunk) and tokens > self.max_length:
                break
            if number % _PAGES_AT_ONCE == 0:
                look_ahead(self.ingredient.dataset, [present[one] for one in order[number : number + _PAGES_AT_ONCE]])
            images[page] = self._use(present[page])
            tokens += images[page].tokens
        question, answer = row["messages"][0]["content"].rpartition(IMAGE_MARK)[2], row["messages"][1]["content"]

        def build(more: int) -> Sample:
            shown = sorted(order[: len(chunk) + more])
            marks = "\n".join(f"{page_label(page, row['language'])}\n{IMAGE_MARK}" for page in shown)
            turns = [Turn("user", marked(marks + question)), Turn("assistant", [answer])]
            return self.encoder.conversation(row["id"], turns, [images[page] for page in shown])

        return self._longest(build, len(images) - len(chunk))

    def _document(self, row: dict[str, Any]) -> Made:
        speller, vision = self.encoder.speller, self.encoder.vision
        blocks: list[str | ImageUse] = [
            self._use(image, size) if image else text
            for text, image, size in zip(row["texts"], row["images"], row["image_info"], strict=True)
            if text or image
        ]
        if not any(isinstance(block, str) for block in blocks):
            raise Unfit("A document has no text.")
        pieces: list[Piece] = []
        for number, (block, following) in enumerate(itertools.zip_longest(blocks, blocks[1:])):
            if isinstance(block, str):
                pieces.append((block + "\n\n" * isinstance(following, str), number))
            else:
                pieces += [(one, number) for one in speller.markup(vision.spelled(block))]
        tokens, owners = speller.spell(pieces)
        is_text = np.array([isinstance(block, str) for block in blocks])
        fits = is_text | (np.bincount(owners, minlength=len(blocks)) <= self.max_length)
        tokens, owners = tokens[fits[owners]], owners[fits[owners]]

        samples = []
        for start, end in itertools.pairwise(_cuts(np.bincount(owners).tolist(), self.max_length)):
            if (learned := is_text[owners[start:end]])[1:].any():
                images = [block for own in np.unique(owners[start:end]) if isinstance(block := blocks[own], ImageUse)]
                samples.append(self.encoder.sample(row["id"], tokens[start:end], learned, images))
        if not fits.all():
            return Made(samples, "too_long", "An image alone is longer than a pack.")
        return Made(samples) if samples else Made([], "unfit", "A document has no text to learn.")


def _cuts(lengths: list[int], most: int) -> list[int]:
    """Between blocks, but for one that no pack could hold."""
    cuts, end = [0], 0
    for length in lengths:
        start, end = end, end + length
        if length <= most < end - cuts[-1]:
            cuts.append(start)
        while end - cuts[-1] > most:
            cuts.append(cuts[-1] + most)
    return [*cuts, end]


def _without_opening(answer: Turn, opening: str) -> Turn:
    if (start := str(answer.parts[0]).find(opening)) < 0:
        raise Unfit("A corrected trace does not hold its wrong opening.")
    return answer._replace(unlearned=(start, start + len(opening)))


@functools.lru_cache(256)
def _pages_beside(questions: str) -> dict[str, list[str | None]]:
    """A document is in the file of `documents` that has the same name as the file of its questions."""
    version, _, name = questions.rsplit("/", 2)
    if not (file := storage.stat(path := f"{version}/documents/{name}")):
        raise RunError(f"{path} has gone. Run the pdf flow again.")
    with open_parquet(file) as parquet:
        return dict(zip(*parquet.read(["id", "images"]).to_pydict().values(), strict=True))
