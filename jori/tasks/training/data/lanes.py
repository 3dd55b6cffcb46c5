"""Packs from a stage's ingredients. A lane gives one pack of each step, whichever process reads it."""

import functools
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jori.infra.errors import UserError
from jori.tasks.training.data.content import KeySet, content_of, keys_of_copies, row_keys
from jori.tasks.training.data.datasets import Entry, Order, Place, sample_rows
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.images import look_ahead, perceptual_hashes
from jori.tasks.training.data.plan import Plan
from jori.tasks.training.data.samples import Made, Maker, is_gui_sample
from jori.tasks.training.data.split import is_in_fraction
from jori.tasks.training.packs import Pack, RowKeys, Sample

_LOOK_AHEAD = 32  # samples
_PREPARED_ROWS = 64
_MOST_SKIPPED_IN_A_ROW = 20_000
_MOST_HELD_OUT_WINDOWS = 32  # so that a tiny share does not have terabytes searched
_MOST_CAUSES = 10
_NOTHING = KeySet()
ADVICE = {
    "too_long": "its samples are too long. {} Raise max_length, or lower images.max_pixels.",
    "unreadable_image": "its images cannot be read. {}",
    "unfit": "its rows are unfit. {}",
    "not_checkable": "its rows are unfit. {}",
    None: "all its rows are held out or outside its `fraction`. Lower held_out.share, or raise that.",
}


class _Waiting(NamedTuple):
    ingredient: int
    place: Place
    piece: int  # of its row's
    samples: list[Sample]
    tokens: int


def _waiting(ingredient: int, place: Place, made: Made) -> list[_Waiting]:
    return [
        _Waiting(ingredient, place, piece, samples, sum(len(sample.tokens) for sample in samples))
        for piece, samples in enumerate(made.pieces)
    ]


class Feed:
    """One ingredient's rows for one lane, or, without a lane, its held-out rows."""

    def __init__(
        self, plan: Plan, stage: int, number: int, lane: int | None, encoder: Encoder, excluded: KeySet = _NOTHING
    ) -> None:
        """It passes over the rows that `excluded` recognises."""
        self.plan, self.ingredient, self.held_out = plan, plan.stages[stage].ingredients[number], lane is None
        lanes = 1 if lane is None else plan.lanes
        self.order = Order(self.ingredient.dataset, (plan.seed, stage, number), lane or 0, lanes)
        own = plan.stages[stage]
        self.maker = Maker(encoder, self.ingredient, own.max_length, plan.seed, own.method, plan.reply_tokens)
        self.place, self.excluded = Place(), excluded

    def made_at(self, place: Place) -> Made:
        dataset, entry = self.ingredient.dataset, self.order.rows(*place[:3])[place.row]
        content = content_of(dataset, self.maker.method, entry.row)
        return self._made(entry, place.epoch, row_keys(dataset, entry, content) if content else None)

    def _made(self, entry: Entry, epoch: int, keys: RowKeys | None) -> Made:
        made = self.maker.make(entry, epoch)
        return made._replace(samples=[sample._replace(keys=keys) for sample in made.samples])

    def _wanted(self, entries: dict[int, Entry]) -> dict[int, RowKeys | None]:
        """The keys of those that belong to this side of the split."""
        dataset, split = self.ingredient.dataset, self.plan.split
        contents = {
            number: content_of(dataset, self.maker.method, entry.row)
            for number, entry in entries.items()
            if self.held_out or is_in_fraction(entry, self.ingredient.fraction, self.plan.seed)
        }
        if not dataset.is_table:
            look_ahead(dataset, [content.images[0] for content in contents.values() if content and content.images])
        contents = {
            number: content
            for number, content in contents.items()
            if split.holds_out(dataset, entries[number], content) == self.held_out
        }
        unsized = [content for number, content in contents.items() if not is_gui_sample(dataset, entries[number].row)]
        look_ahead(dataset, [image for content in unsized if content for image in content.images])
        keys = {
            number: row_keys(dataset, entries[number], content) if content else None
            for number, content in contents.items()
        }
        return {number: row for number, row in keys.items() if not (row and self._is_excluded(row))}

    def _is_excluded(self, keys: RowKeys) -> bool:
        has_label = keys.label is not None and keys.label in self.excluded
        return self.excluded.has_row(keys) or (has_label and self._shares_rows_with_excluded)

    @functools.cached_property
    def _shares_rows_with_excluded(self) -> bool:
        """Only then does a label such as `document: 7` mean the same there as here."""
        dataset = self.ingredient.dataset
        contents = ((entry, content_of(dataset, self.maker.method, entry.row)) for entry in sample_rows(dataset))
        return any(content and row_keys(dataset, entry, content).row in self.excluded for entry, content in contents)

    def epoch(self, most_windows: int | None = None) -> Iterator[tuple[Place, Made]]:
        for start in itertools.islice(self.order.windows_from(self.place), most_windows):
            rows = self.order.rows(*start[:3])
            for first in range(start.row, len(rows), _PREPARED_ROWS):
                for number, keys in self._wanted(dict(enumerate(rows[first : first + _PREPARED_ROWS], first))).items():
                    self.place = start._replace(row=number + 1)
                    made = self._made(rows[number], start.epoch, keys)
                    if not any(map(self.excluded.has_near_copy, made.samples[:1])):
                        yield start._replace(row=number), made

    def rows(self) -> Iterator[tuple[Place, Made]]:
        if self.held_out:
            yield from self.epoch(_MOST_HELD_OUT_WINDOWS)
            return
        skipped: Counter[str | None] = Counter()
        details: dict[str | None, str] = {}
        last_useful = self.place.epoch
        # Of a small dataset, a lane has seen every row only after as many epochs as there are lanes.
        while self.place.epoch - last_useful <= self.plan.lanes and skipped.total() < _MOST_SKIPPED_IN_A_ROW:
            for place, made in self.epoch():
                yield place, made
                if made.samples:
                    skipped, last_useful = Counter(), place.epoch
                    continue
                skipped[made.skipped] += 1
                details[made.skipped] = made.detail
                if skipped.total() >= _MOST_SKIPPED_IN_A_ROW:
                    break
            self.place = Place(self.place.epoch + 1)
        cause = max(skipped, key=skipped.__getitem__, default=None)
        raise UserError(
            f"Nothing in {self.ingredient.dataset.name} can be used: {ADVICE[cause].format(details.get(cause))}"
        )


class Lane:
    def __init__(
        self,
        plan: Plan,
        stage: int,
        lane: int | None,
        encoder: Encoder,
        state: Any | None = None,
        excluded: KeySet | Mapping[str, KeySet] = _NOTHING,
    ) -> None:
        """The lane None holds the held-out rows, and ends with empty packs. `excluded` may be per dataset name."""
        self._max_length = plan.stages[stage].max_length
        names = [ingredient.dataset.name for ingredient in plan.stages[stage].ingredients]
        self._feeds = [
            Feed(plan, stage, number, lane, encoder, excluded if isinstance(excluded, KeySet) else excluded[name])
            for number, name in enumerate(names)
        ]
        # Counted when a row is read, as its skip is, and so ahead of the packs.
        self.rows_read = self.rows_with_images = 0
        self.causes: list[str] = []  # why rows were unfit
        # Tokens over share. They start apart, or all lanes would turn to the same ingredient in the same step.
        rng = random.Random(f"{plan.seed} {stage} {lane}")
        self._drawn = [rng.random() * self._max_length for _ in self._feeds]
        self._waiting: list[_Waiting] = []
        if state is not None:
            self._restore(state)
        self._rows = {number: feed.rows() for number, feed in enumerate(self._feeds)}

    def state(self) -> Any:
        rows = itertools.groupby(self._waiting, lambda one: (one.ingredient, *one.place))
        return {
            "places": [list(feed.place) for feed in self._feeds],
            "drawn": list(self._drawn),
            "waiting": [[*row, [one.piece for one in own]] for row, own in rows],
        }

    def _restore(self, state: Any) -> None:
        self._drawn = list(state["drawn"])
        for feed, place in zip(self._feeds, state["places"], strict=True):
            feed.place = Place(*place)
        for number, *where, pieces in state["waiting"]:
            made = self._feeds[number].made_at(place := Place(*where))
            self._waiting += [one for one in _waiting(number, place, made) if one.piece in pieces]

    def next_pack(self) -> tuple[Pack, Counter[str]]:
        """Samples go in as they came while they fit, so that none waits long. The best fits then fill the rest."""
        pack: Pack = []
        room, skipped = self._max_length, Counter[str]()
        while True:
            self._refill(skipped)
            lengths = [one.tokens for one in self._waiting]
            if not (fitting := [length for length in lengths if length <= room]):
                return pack, skipped
            chosen = 0 if lengths[0] <= room else lengths.index(max(fitting))
            pack += self._waiting.pop(chosen).samples
            room -= lengths[chosen]

    def next_samples(self, count: int) -> tuple[Pack, Counter[str]]:
        """As they come, whatever their length."""
        samples: Pack = []
        skipped = Counter[str]()
        while len(samples) < count:
            self._refill(skipped)
            if not self._waiting:
                break
            samples += self._waiting.pop(0).samples
        return samples, skipped

    def _refill(self, skipped: Counter[str]) -> None:
        while len(self._waiting) < _LOOK_AHEAD and self._rows:
            number = min(self._rows, key=self._drawn.__getitem__)
            if (row := next(self._rows[number], None)) is None:
                del self._rows[number]
                continue
            place, made = row
            self.rows_read += 1
            self.rows_with_images += made.skipped == "unreadable_image" or any(sample.images for sample in made.samples)
            if made.skipped:
                skipped[made.skipped] += 1
            if made.skipped == "unfit":
                self.causes = first_causes([*self.causes, made.detail])
            self._waiting += _waiting(number, place, made)
            tokens = sum(len(sample.tokens) for sample in made.samples)
            self._drawn[number] += tokens / self._feeds[number].ingredient.share


def first_causes(causes: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(causes))[:_MOST_CAUSES]


def held_out_packs(plan: Plan, stage: int, encoder: Encoder, trained_before: KeySet = _NOTHING) -> list[Pack]:
    """`trained_before` has the keys of what the model had learned when the run began."""
    if not plan.held_out.share or not plan.knows_earlier_rows:
        return []
    lane = Lane(plan, stage, None, encoder, excluded=trained_before)
    return list(itertools.takewhile(bool, (lane.next_pack()[0] for _ in range(plan.held_out.packs))))


def reserved_rows(plan: Plan, measured: Sequence[Sample]) -> dict[str, KeySet]:
    """By a dataset's name, the measured rows that no stage may train on, though its split would let it.

    A copy may stand in another group, as under another `document`, and a near copy in another dataset, as in an export.
    """
    rows = [(sample.keys, sample.images) for sample in measured if sample.keys]
    copies = []
    for keys, images in rows if len(plan.datasets) > 1 else ():
        hashes = perceptual_hashes(image.path for image in images if keys.image_contexts)
        copies.append((keys.dataset, list(keys_of_copies(keys, hashes))))
    exact = [keys.row for keys, _ in rows]
    return {
        dataset.name: KeySet(exact, *(stored for name, stored in copies if name != dataset.name))
        for dataset in plan.datasets
    }
