"""Decides samples from their screenshot, label and points, and balances the domains, in a run and in `jori tune`."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jori.schemas.gui import BalanceSettings, GuiSettings, ScreenshotSettings
from jori.tasks.data.coordinates import conventions as marks
from jori.tasks.data.coordinates.conventions import Point, distance_to
from jori.tasks.data.images.load import smart_resize
from jori.tasks.engine.row_groups import redraw
from jori.tasks.engine.rules import with_verdicts

VERIFIERS = ("first", "second")
_FACTOR, _MIN_PIXELS = 28, 3136
_GRID = 50
_OVERHANG = 0.01  # the box of an element at the edge often runs a few pixels past it


class Decision(NamedTuple):
    stage: str | None = None
    reason: str | None = None
    value: float | None = None
    threshold: float | None = None
    type: str | None = None
    distance: float | None = None


_UNCHECKED, _OFF_SCREEN = Decision(), Decision("label", "off_screen")
LACKS_A_POINT = Decision(type="unknown")  # only in `jori tune`, since a run would have asked for it


def too_plain(settings: ScreenshotSettings, std: float, entropy: float) -> Decision | None:
    if std < (settings.min_std or 0):
        return Decision("screenshot", "low_std", std, settings.min_std)
    if entropy < (settings.min_entropy or 0):
        return Decision("screenshot", "low_entropy", entropy, settings.min_entropy)
    return None


def extent_of(space: str, max_pixels: int, width: int, height: int) -> tuple[int, int]:
    """What the far corner of a screenshot counts in a space."""
    if space == "resized":
        return smart_resize(width, height, _FACTOR, _MIN_PIXELS, max_pixels)
    return (width, height) if space == "pixels" else (1, 1)


def on_screen(place: Sequence[float], extent: tuple[int, int]) -> list[float] | None:
    """The place from 0 to 1, or None if it is off the screen."""
    if len(place) == 2:
        x, y = place[0] / extent[0], place[1] / extent[1]
        return [x, y] if 0 <= x <= 1 and 0 <= y <= 1 else None
    scaled = [value / extent[index % 2] for index, value in enumerate(place)]
    if scaled and (
        min(scaled) < -_OVERHANG or max(scaled) > 1 + _OVERHANG or max(scaled[:2]) > 1 or min(scaled[2:]) < 0
    ):
        return None
    return [min(max(value, 0.0), 1.0) for value in scaled]


def compared_content(samples: pa.Table) -> list[str]:
    """What two samples on copies of one screenshot must share to be duplicates. Places count to a fiftieth."""
    contents = []
    columns = samples.select(["task", "instruction", "target", "action", "space", "max_pixels", "width", "height"])
    episodes = zip(*samples.select(["goal", "previous_steps"]).to_pydict().values(), strict=True)
    for task, instruction, target, action, *space in zip(*columns.to_pydict().values(), strict=True):
        extent = extent_of(*space)
        places = [
            [round(_GRID * value / extent[index % 2]) for index, value in enumerate(place)]
            for place in (target, *marks.places(action or ""))
        ]
        said = instruction.casefold().split(), marks.rewrite(action or "", lambda _: "")
        # The same click for another goal, or after other steps, is another planning sample.
        contents.append(repr((task, *said, places, next(episodes))))
    return contents


def is_near(settings: GuiSettings, label: Sequence[float], point: Point) -> bool:
    # Rounded, so that 0.35 is within 0.05 of 0.3.
    return round(distance_to(label, point), 9) <= settings.cross_check.distance


def decide_sample(
    settings: GuiSettings,
    flaw: Decision | None,
    label: Sequence[float] | None,
    unchecked: str | None,
    first: Point,
    second: Point,
    refusal: str | None,
) -> Decision:
    """`flaw` is its screenshot's, `label` is None off the screen, and `refusal` says why a server gave no reply."""
    if flaw or label is None:
        return flaw or _OFF_SCREEN
    if unchecked or not settings.cross_check.enabled:
        return _UNCHECKED
    limit = settings.cross_check.distance
    distances = round(distance_to(label, first), 9), round(distance_to(label, second), 9)
    nearest = min(distances) if min(distances) < math.inf else None
    if min(distances) <= limit:
        return Decision(type="A/C" if second is None else "A" if max(distances) <= limit else "C", distance=nearest)
    if first is None or second is None:
        return LACKS_A_POINT
    if not first or not second:
        return Decision("cross_check", refusal or "unverified", distance=nearest)
    if distances[0] < math.inf and is_near(settings, first, second):
        kept = Decision(type="B", distance=nearest)
        return kept if settings.cross_check.keep_b else Decision("cross_check", "type_b", nearest, limit, "B", nearest)
    return Decision("cross_check", "type_d", nearest, limit, "D", nearest)


def balance_draw(draw: int) -> int:
    return redraw(draw, 1)


def passing_draws(settings: BalanceSettings, samples: pa.Table) -> dict[str, np.ndarray]:
    """By domain, the `balance_draw` of the samples that have no `stage`."""
    if not settings.enabled:
        return {}
    passing = samples.select(["domain", "balance_draw"]).filter(samples["stage"].is_null())
    domains = pc.unique(passing["domain"]).drop_null().to_pylist()
    return {name: passing["balance_draw"].filter(pc.equal(passing["domain"], name)).to_numpy() for name in domains}


def first_surplus_draws(settings: BalanceSettings, passing: Sequence[Mapping[str, np.ndarray]]) -> dict[str, int]:
    """For each domain that must be thinned, the lowest draw that goes. The scarcest for its weight keeps all it has."""
    domains = {domain for part in passing for domain in part}
    draws = {domain: np.concatenate([part[domain] for part in passing if domain in part]) for domain in domains}
    weights = {domain: getattr(settings, domain) for domain in domains}
    per_weight = min((len(draws[domain]) / weight for domain, weight in weights.items() if weight), default=0)
    staying = {domain: round(per_weight * weight) for domain, weight in weights.items()}
    return {
        name: int(np.partition(draws[name], count)[count])
        for name, count in staying.items()
        if count < len(draws[name])
    }


def reject_surplus(samples: pa.Table, first_surplus: Mapping[str, int]) -> pa.Table:
    if not first_surplus:
        return samples
    domains = pc.index_in(samples["domain"], pa.array(list(first_surplus)))
    is_over = pc.greater_equal(
        samples["balance_draw"], pa.array(list(first_surplus.values()), pa.uint64()).take(domains)
    )
    is_surplus = pc.and_(is_over.fill_null(False), samples["stage"].is_null())
    return with_verdicts(samples, is_surplus.to_numpy(), {"stage": "balance", "reason": "surplus"})
