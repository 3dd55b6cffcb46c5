"""What the points and boxes of a file say against the coordinate convention that they are read by.

Evidence that is not proof is weighed as odds, in powers of ten, so that the odds of independent labels add up.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

# The spaces that count to the same number on any screenshot.
SCALES = {"0-1": 1, "0-100": 100, "0-1000": 1000}
STATED_SIZE = "stated-size"
BOX_FORMS = {"xyxy": "two corners (xyxy)", "xywh": "a corner and a size (xywh)"}
# How unlikely it is for a box to have its corners swapped, in a layout that is known to have such boxes, and in others.
SWAPS_OCCUR, SWAPS_ARE_RARE = 0.3, 1.3

_MARGIN = 0.02  # published boxes run a few pixels past the edge
_MOST_ODDS_PER_BOX, _ODDS_OFF_SCREEN = 2.5, 2.0
_DOUBTFUL, _CONVINCING, _OVERWHELMING = 1.0, 4.0, 30.0
_TOLERATED_SHARE = 0.2  # of bad labels in a stretch of rows


class Labels(NamedTuple):
    """A file's places in their order, with the convention that is being tried on them."""

    places: np.ndarray  # (labels, 4), as written; a point is repeated
    is_box: np.ndarray  # (labels,)
    extents: np.ndarray  # (labels, 2): what the far corner of each screenshot counts; NaN if that is not known
    sizes: np.ndarray  # (labels, 2): each screenshot's pixels, or NaN
    space: str
    box: str
    swap_odds: float = SWAPS_OCCUR

    @property
    def other_box(self) -> str:
        return "xywh" if self.box == "xyxy" else "xyxy"

    def corners(self) -> tuple[np.ndarray, np.ndarray]:
        """Top left and bottom right, each (labels, 2)."""
        first, second = self.places[:, :2], self.places[:, 2:]
        if self.box == "xywh":
            second = second + first * self.is_box[:, None]
        return np.minimum(first, second), np.maximum(first, second)

    def overhang(self) -> np.ndarray:
        """Whether each reaches off its screenshot."""
        start, end = self.corners()
        return ((start < -_MARGIN * self.extents) | (end > (1 + _MARGIN) * self.extents)).any(1)

    def outside(self) -> np.ndarray:
        """Whether each lies wholly off its screenshot."""
        start, end = self.corners()
        return ((end < -_MARGIN * self.extents) | (start > (1 + _MARGIN) * self.extents)).any(1)

    def unordered(self) -> np.ndarray:
        """Whether each, taken as two corners, ends before it starts."""
        return (self.places[:, 2] < self.places[:, 0]) | (self.places[:, 3] < self.places[:, 1])

    def fractions(self) -> np.ndarray:
        largest = np.abs(self.places).max(1)
        return (largest > 0) & (largest <= 1 + _MARGIN)

    def distinct(self) -> np.ndarray:
        """Whether each is the first with its numbers. Several questions on one element are one piece of evidence."""
        is_first = np.zeros(len(self.places), bool)
        is_first[np.unique(np.ascontiguousarray(self.places).view("V32"), return_index=True)[1]] = True
        return is_first


class Contradiction(NamedTuple):
    label: int  # an example, by its index
    why: str  # follows "row 7 has the place [1, 2], and"


def as_arrays(places: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    """`places` and `is_box` of Labels."""
    numbers = np.array([[*place[:2], *place[-2:]] for place in places], float).reshape(-1, 4)
    return numbers, np.array([len(place) == 4 for place in places], bool)


def _strongest_run(weights: np.ndarray) -> tuple[float, slice]:
    """The consecutive weights with the largest sum."""
    sums = np.concatenate([[0], np.cumsum(weights)])
    end = int(np.argmax(sums - np.minimum.accumulate(sums)))
    start = int(np.argmin(sums[: end + 1]))
    return float(sums[end] - sums[start]), slice(start, end)


def first_of_many(flags: np.ndarray, least: float) -> int | None:
    """The first flagged label of a stretch in which `least` more are flagged than bad data would explain."""
    total, run = _strongest_run(np.where(flags, 1, -_TOLERATED_SHARE / (1 - _TOLERATED_SHARE)))
    return run.start if total >= least else None


def odds_of_other_box(labels: Labels) -> np.ndarray:
    """For each label, the odds that it is in the other box form.

    Elements are small. If the chance of a side goes by one over its length, the odds are the ratio of the two areas.
    """
    first, second = labels.places[:, :2], labels.places[:, 2:]
    shortest = np.where(labels.fractions(), 0.001, 1.0)[:, None]
    ratio = np.maximum(np.abs(second), shortest) / np.maximum(np.abs(second - first), shortest)
    for_corners = np.log10(ratio).sum(1).clip(-_MOST_ODDS_PER_BOX, _MOST_ODDS_PER_BOX)
    for_corners -= labels.swap_odds * labels.unordered()
    overhangs = [labels._replace(box=box).overhang().astype(float) for box in ("xywh", "xyxy")]
    for_corners += _ODDS_OFF_SCREEN * (overhangs[0] - overhangs[1])
    return (for_corners if labels.box == "xywh" else -for_corners) * (labels.is_box & labels.distinct())


def against_box(labels: Labels, as_a_whole: bool) -> Contradiction | None:
    """A stretch of rows must be convincing. With `as_a_whole`, the labels together need only raise a doubt."""
    if not labels.is_box.any():
        return None
    odds = odds_of_other_box(labels)
    total, run = _strongest_run(odds)
    # The longer the file, the longer a stretch that chance makes.
    if total < _CONVINCING + np.log10(max(len(odds) / 100, 1)) * 3 and not (as_a_whole and odds.sum() >= _DOUBTFUL):
        return None
    why = f"such boxes look like {BOX_FORMS[labels.other_box]}, not {BOX_FORMS[labels.box]}"
    return Contradiction(run.start + int(np.argmax(odds[run])), why)


def against_extent(labels: Labels, least: float, is_space_set: bool, is_box_set: bool) -> Contradiction | None:
    """Labels off the screen. The settings excuse those that they could explain, but not most of the file."""
    outside = labels.outside()
    is_lost = 2 * outside.sum() > len(outside)
    suspect = np.where(outside, is_lost or not is_space_set, labels.overhang() & ~(labels.is_box & is_box_set))
    if labels.space == "0-1":  # no other space has such numbers: these are below the fold
        suspect &= ~outside | (labels.places.max(1) > 2)
    if (label := first_of_many(suspect, least)) is None:
        return None
    form = f" as {BOX_FORMS[labels.box]}" * bool(labels.is_box[label])
    width, height = labels.extents[label]
    return Contradiction(label, f"read{form} in the space {labels.space}, it leaves the screen of {width:g}×{height:g}")


def against_fractions(labels: Labels, least: float) -> Contradiction | None:
    label = None if labels.space == "0-1" else first_of_many(labels.fractions(), least)
    return None if label is None else Contradiction(label, f"such places look like the space 0-1, not {labels.space}")


def against_larger_space(labels: Labels) -> Contradiction | None:
    """Labels that keep to the top left of their screens, as those of a space that counts less far would."""
    start, end = labels.corners()
    for space, extents in _rival_spaces(labels):
        ratio = (labels.extents / extents).prod(1)
        fits = (end <= (1 + _MARGIN) * extents).all(1)
        if not (ratio > 1).any() or not fits.any():
            continue
        # Many elements do sit at the top left, so no label counts for much. Percentages are seldom whole numbers.
        odds = np.log10(np.nan_to_num(ratio, nan=1)).clip(max=1)
        if space == "0-100":
            odds += (ratio >= 4) * (labels.places % 1 != 0).any(1)
        total, run = _strongest_run(np.where(fits, odds * labels.distinct(), -1e9))
        if fits.all():
            is_enough = total >= _CONVINCING
        else:
            is_enough = total >= _OVERWHELMING and run.stop - run.start >= len(fits) / 10
        if is_enough and ((start[run] + end[run]) > extents[run] * 0.8).any(0).all():  # and they fill that space
            label = run.start + int(np.argmax(odds[run]))
            return Contradiction(label, f"such places all keep within the space {space}, not {labels.space}")
    return None


def _rival_spaces(labels: Labels) -> Iterator[tuple[str, np.ndarray]]:
    for space in ("0-100", "0-1000"):
        if space != labels.space:
            yield space, np.full_like(labels.extents, SCALES[space])
    if labels.space == "0-1000":
        yield "pixels", labels.sizes


def other_size(stated: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Whether each row's stated size, (labels, 2) or NaN, is not that of its screenshot."""
    return (np.abs(stated - sizes) > 0.005 * sizes).any(1)


def size_contradiction(stated: np.ndarray, sizes: np.ndarray, label: int) -> Contradiction:
    said, real = ("×".join(f"{side:g}" for side in size[label]) for size in (stated, sizes))
    return Contradiction(label, f"says that its screenshot has {said} pixels, though it has {real}")
