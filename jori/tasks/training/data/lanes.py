"""Packs from a stage's ingredients. A lane gives one pack of each step, whichever process reads it."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from jori.infra.errors import UserError
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.order import Order, Place
from jori.tasks.training.data.plan import Plan
from jori.tasks.training.data.samples import Made, Maker
from jori.tasks.training.data.split import is_held_out, is_in_fraction
from jori.tasks.training.packs import Pack, Sample

_LOOK_AHEAD = 32  # samples
_PREPARED_ROWS = 64
_MOST_SKIPPED_IN_A_ROW = 20_000
_MOST_HELD_OUT_WINDOWS = 32  # so that a tiny share does not have terabytes searched
_ADVICE = {
    "too_long": "its samples are too long. {} Raise max_length, or lower images.max_pixels.",
    "unreadable_image": "its images cannot be read. {}",
    "unfit": "its rows are unfit. {}",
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


class _Feed:
    """One ingredient's rows for one lane, or, without a lane, its held-out rows."""

    def __init__(self, plan: Plan, stage: int, number: int, lane: int | None, encoder: Encoder) -> None:
        self.plan, self.ingredient, self.held_out = plan, plan.stages[stage].ingredients[number], lane is None
        lanes = 1 if lane is None else plan.lanes
        self.order = Order(self.ingredient.dataset, (plan.seed, stage, number), lane or 0, lanes)
        own = plan.stages[stage]
        self.maker = Maker(encoder, self.ingredient, own.max_length, plan.seed, own.method, plan.reply_tokens)
        self.place = Place()

    def made_at(self, place: Place) -> Made:
        return self.maker.make(self.order.rows(*place[:3])[place.row], place.epoch)

    def _epoch(self, most_windows: int | None = None) -> Iterator[tuple[Place, Made]]:
        ingredient, plan = self.ingredient, self.plan
        for start in itertools.islice(self.order.windows_from(self.place), most_windows):
            rows = self.order.rows(*start[:3])
            for first in range(start.row, len(rows), _PREPARED_ROWS):
                wanted = {
                    number: entry
                    for number, entry in enumerate(rows[first : first + _PREPARED_ROWS], first)
                    if is_held_out(ingredient.dataset, entry, plan.held_out.share, plan.held_out_seed) == self.held_out
                    and (self.held_out or is_in_fraction(entry, ingredient.fraction, plan.seed))
                }
                self.maker.prepare(list(wanted.values()))
                for number, entry in wanted.items():
                    self.place = start._replace(row=number + 1)
                    yield start._replace(row=number), self.maker.make(entry, start.epoch)

    def rows(self) -> Iterator[tuple[Place, Made]]:
        if self.held_out:
            yield from self._epoch(_MOST_HELD_OUT_WINDOWS)
            return
        skipped: Counter[str | None] = Counter()
        details: dict[str | None, str] = {}
        last_useful = self.place.epoch
        # Of a small dataset, a lane has seen every row only after as many epochs as there are lanes.
        while self.place.epoch - last_useful <= self.plan.lanes and skipped.total() < _MOST_SKIPPED_IN_A_ROW:
            for place, made in self._epoch():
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
            f"Nothing in {self.ingredient.dataset.name} can be used: {_ADVICE[cause].format(details.get(cause))}"
        )


class Lane:
    def __init__(self, plan: Plan, stage: int, lane: int | None, encoder: Encoder, state: Any | None = None) -> None:
        """The lane None holds the held-out rows, and ends with empty packs."""
        self._max_length = plan.stages[stage].max_length
        count = len(plan.stages[stage].ingredients)
        self._feeds = [_Feed(plan, stage, number, lane, encoder) for number in range(count)]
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
            if made.skipped:
                skipped[made.skipped] += 1
            self._waiting += _waiting(number, place, made)
            tokens = sum(len(sample.tokens) for sample in made.samples)
            self._drawn[number] += tokens / self._feeds[number].ingredient.share


def held_out_packs(plan: Plan, stage: int, encoder: Encoder) -> list[Pack]:
    if not plan.held_out.share:
        return []
    lane = Lane(plan, stage, None, encoder)
    return list(itertools.takewhile(bool, (lane.next_pack()[0] for _ in range(plan.held_out.packs))))
