"""Packs sequences from the dataset mixture.

The data is divided into `packs_a_step` lanes. Each gives one pack per step, whichever process reads it.
"""

import functools
import itertools
import random
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jori.infra.errors import UserError
from jori.tasks.training.data.content import KeySet, content_of, keys_of_copies, row_keys
from jori.tasks.training.data.datasets import Cursor, Entry, ShuffledRows, sample_rows
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.images import perceptual_hashes, prefetch_images
from jori.tasks.training.data.plan import Plan
from jori.tasks.training.data.samples import EncodedRow, RowEncoder, is_gui_sample
from jori.tasks.training.data.split import is_in_fraction
from jori.tasks.training.packs import Pack, RowKeys, Sample, image_tokens

_BUFFER_SAMPLES = 32
_PREPARED_ROWS = 64
_MAX_SKIPPED_IN_A_ROW = 20_000
_MAX_HELD_OUT_WINDOWS = 32  # so that a tiny share does not have terabytes searched
_MAX_CAUSES = 10
_NOTHING = KeySet()
ADVICE = {
    "too_long": "its samples are too long. {} Raise max_length, or lower images.max_pixels.",
    "unreadable_image": "its images cannot be read. {}",
    "unfit": "its rows are unfit. {}",
    "not_checkable": "its rows are unfit. {}",
    None: "all its rows are held out or outside its `fraction`. Lower held_out.share, or raise that.",
}


class _Buffered(NamedTuple):
    ingredient: int
    cursor: Cursor
    piece: int  # of its row's
    samples: list[Sample]
    tokens: int
    image_tokens: int
    pieces_in_row: int


def _buffered(ingredient: int, cursor: Cursor, encoded: EncodedRow) -> list[_Buffered]:
    pieces = encoded.pieces
    tokens = [sum(len(sample.tokens) for sample in samples) for samples in pieces]
    return [
        _Buffered(ingredient, cursor, piece, samples, tokens[piece], image_tokens(samples), len(pieces))
        for piece, samples in enumerate(pieces)
    ]


class RowReader:
    """One ingredient's rows for one lane, or, without a lane, its held-out rows."""

    def __init__(
        self, plan: Plan, stage: int, number: int, lane: int | None, encoder: Encoder, excluded: KeySet = _NOTHING
    ) -> None:
        """It passes over the rows that `excluded` recognises."""
        self.plan, self.ingredient, self.held_out = plan, plan.stages[stage].ingredients[number], lane is None
        lanes = 1 if lane is None else plan.lanes
        self.order = ShuffledRows(self.ingredient.dataset, (plan.seed, stage, number), lane or 0, lanes)
        planned = plan.stages[stage]
        self.row_encoder = RowEncoder(
            encoder, self.ingredient, planned.max_length, plan.seed, planned.method, plan.reply_tokens
        )
        self.cursor, self.excluded = Cursor(), excluded

    def encoded_at(self, cursor: Cursor) -> EncodedRow:
        dataset, entry = self.ingredient.dataset, self.order.rows(*cursor[:3])[cursor.row]
        content = content_of(dataset, self.row_encoder.method, entry.row)
        return self._encode(entry, cursor.epoch, row_keys(dataset, entry, content) if content else None)

    def _encode(self, entry: Entry, epoch: int, keys: RowKeys | None) -> EncodedRow:
        encoded = self.row_encoder.encode(entry, epoch)
        return encoded._replace(samples=[sample._replace(keys=keys) for sample in encoded.samples])

    def _wanted(self, entries: dict[int, Entry]) -> dict[int, RowKeys | None]:
        """The keys of the entries that belong to this side of the split."""
        dataset, split = self.ingredient.dataset, self.plan.split
        contents = {
            number: content_of(dataset, self.row_encoder.method, entry.row)
            for number, entry in entries.items()
            if self.held_out or is_in_fraction(entry, self.ingredient.fraction, self.plan.seed)
        }
        if not dataset.is_table:
            prefetch_images(dataset, [content.images[0] for content in contents.values() if content and content.images])
        contents = {
            number: content
            for number, content in contents.items()
            if split.holds_out(dataset, entries[number], content) == self.held_out
        }
        unsized = [content for number, content in contents.items() if not is_gui_sample(dataset, entries[number].row)]
        prefetch_images(dataset, [image for content in unsized if content for image in content.images])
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
        contents = ((entry, content_of(dataset, self.row_encoder.method, entry.row)) for entry in sample_rows(dataset))
        return any(content and row_keys(dataset, entry, content).row in self.excluded for entry, content in contents)

    def epoch(self, max_windows: int | None = None) -> Iterator[tuple[Cursor, EncodedRow]]:
        for start in itertools.islice(self.order.windows_from(self.cursor), max_windows):
            rows = self.order.rows(*start[:3])
            for first in range(start.row, len(rows), _PREPARED_ROWS):
                for number, keys in self._wanted(dict(enumerate(rows[first : first + _PREPARED_ROWS], first))).items():
                    self.cursor = start._replace(row=number + 1)
                    encoded = self._encode(rows[number], start.epoch, keys)
                    if not any(map(self.excluded.has_near_copy, encoded.samples[:1])):
                        yield start._replace(row=number), encoded

    def rows(self) -> Iterator[tuple[Cursor, EncodedRow]]:
        if self.held_out:
            yield from self.epoch(_MAX_HELD_OUT_WINDOWS)
            return
        skipped: Counter[str | None] = Counter()
        details: dict[str | None, str] = {}
        last_useful = self.cursor.epoch
        # Of a small dataset, a lane has seen every row only after as many epochs as there are lanes.
        while self.cursor.epoch - last_useful <= self.plan.lanes and skipped.total() < _MAX_SKIPPED_IN_A_ROW:
            for cursor, encoded in self.epoch():
                yield cursor, encoded
                if encoded.samples:
                    skipped, last_useful = Counter(), cursor.epoch
                    continue
                skipped[encoded.skipped] += 1
                details[encoded.skipped] = encoded.detail
                if skipped.total() >= _MAX_SKIPPED_IN_A_ROW:
                    break
            self.cursor = Cursor(self.cursor.epoch + 1)
        cause = max(skipped, key=skipped.__getitem__, default=None)
        raise UserError(
            f"Nothing in {self.ingredient.dataset.name} can be used: {ADVICE[cause].format(details.get(cause))}"
        )


class Packer:
    """Mixes the datasets of one lane by their shares of tokens, and packs their samples."""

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
        self._readers = [
            RowReader(plan, stage, number, lane, encoder, excluded if isinstance(excluded, KeySet) else excluded[name])
            for number, name in enumerate(names)
        ]
        # Counted when a row is read, as its skip is, and so ahead of the packs.
        self.rows_read = self.rows_with_images = 0
        self.causes: list[str] = []  # why rows were unfit
        # Tokens over share. They start apart, or all lanes would turn to the same ingredient in the same step.
        rng = random.Random(f"{plan.seed} {stage} {lane}")
        self._drawn = [rng.random() * self._max_length for _ in self._readers]
        self._buffer: list[_Buffered] = []
        self._balances_images = lane is not None
        if state is not None:
            self._restore(state)
        self._rows = {number: reader.rows() for number, reader in enumerate(self._readers)}

    def state(self) -> Any:
        rows = itertools.groupby(self._buffer, lambda item: (item.ingredient, *item.cursor))
        return {
            "places": [list(reader.cursor) for reader in self._readers],
            "drawn": list(self._drawn),
            "balances_images": self._balances_images,
            "waiting": [[*row, [item.piece for item in group]] for row, group in rows],
        }

    def rows_read_ahead(self) -> int:
        """The rows of which no part has gone into a pack yet."""
        waiting = Counter((item.ingredient, item.cursor, item.pieces_in_row) for item in self._buffer)
        return sum(count == pieces for (*_, pieces), count in waiting.items())

    def _restore(self, state: Any) -> None:
        self._drawn = list(state["drawn"])
        # A run that began without it keeps its order, since DPO has stored the reference of just those pairs.
        self._balances_images = state.get("balances_images", False)
        for reader, cursor in zip(self._readers, state["places"], strict=True):
            reader.cursor = Cursor(*cursor)
        for number, *where, pieces in state["waiting"]:
            encoded = self._readers[number].encoded_at(cursor := Cursor(*where))
            self._buffer += [item for item in _buffered(number, cursor, encoded) if item.piece in pieces]

    def next_pack(self) -> tuple[Pack, Counter[str]]:
        """Samples go in as they came while they fit, so that none waits long. The best fits then fill the rest."""
        pack: Pack = []
        room, images, skipped = self._max_length, 0, Counter[str]()
        while True:
            self._refill(skipped)
            lengths = [item.tokens for item in self._buffer]
            if not (fitting := [index for index, length in enumerate(lengths) if length <= room]):
                return pack, skipped
            preferred = self._balancing(images, self._max_length - room)
            if not (candidates := [index for index in preferred if lengths[index] <= room]):
                preferred, candidates = [0], fitting
            chosen = preferred[0] if preferred[0] in candidates else max(candidates, key=lengths.__getitem__)
            item = self._buffer.pop(chosen)
            pack += item.samples
            room, images = room - item.tokens, images + item.image_tokens

    def _balancing(self, images: int, tokens: int) -> list[int]:
        """The waiting samples that would bring a pack's share of image tokens nearer to the share in all that wait.

        Ranks wait for each other at every pack, and an image token costs several times as much as one of text.
        """
        all_images = sum(item.image_tokens for item in self._buffer)
        all_tokens = sum(item.tokens for item in self._buffer)
        excess = (images * all_tokens - all_images * tokens) * self._balances_images
        return [
            index
            for index, item in enumerate(self._buffer)
            if excess * (item.image_tokens * all_tokens - all_images * item.tokens) <= 0
        ]

    def next_samples(self, count: int) -> tuple[Pack, Counter[str]]:
        """The next samples in reading order, without packing."""
        samples: Pack = []
        skipped = Counter[str]()
        while len(samples) < count:
            self._refill(skipped)
            if not self._buffer:
                break
            samples += self._buffer.pop(0).samples
        return samples, skipped

    def _refill(self, skipped: Counter[str]) -> None:
        while len(self._buffer) < _BUFFER_SAMPLES and self._rows:
            number = min(self._rows, key=self._drawn.__getitem__)
            if (row := next(self._rows[number], None)) is None:
                del self._rows[number]
                continue
            cursor, encoded = row
            self.rows_read += 1
            self.rows_with_images += encoded.skipped == "unreadable_image" or any(
                sample.images for sample in encoded.samples
            )
            if encoded.skipped:
                skipped[encoded.skipped] += 1
            if encoded.skipped == "unfit":
                self.causes = first_causes([*self.causes, encoded.detail])
            self._buffer += _buffered(number, cursor, encoded)
            tokens = sum(len(sample.tokens) for sample in encoded.samples)
            self._drawn[number] += tokens / self._readers[number].ingredient.share


def first_causes(causes: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(causes))[:_MAX_CAUSES]


def held_out_packs(plan: Plan, stage: int, encoder: Encoder, trained_before: KeySet = _NOTHING) -> list[Pack]:
    """`trained_before` has the keys of what the model had learned when the run began."""
    if not plan.held_out.share or not plan.knows_earlier_rows:
        return []
    lane = Packer(plan, stage, None, encoder, excluded=trained_before)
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
