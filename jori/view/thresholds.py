"""Thresholds to drag. The count comes at once from the rules alone, and then exactly from `jori tune`'s forecast."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from starlette.responses import Response

from jori.api import Output, recipe_of
from jori.flows.unnamed_settings import command_for
from jori.infra.dotted import dotted
from jori.infra.errors import UserError
from jori.tasks.engine.rules import Rule, apply_rules, revoke_rules, with_verdicts
from jori.view.cards import cards_at
from jori.view.version import Version
from jori.view.visit import Visit

Thresholds = Mapping[str, float | None]  # by setting; None turns a rule off

# These run from 0 to 1 and bound no stored signal, so only the forecast can tell what they would keep.
_WITHOUT_SIGNAL = ("dedup.threshold", "share")
_BARS, _SAMPLED_ROWS = 40, 50_000
_CROSSING_SHOWN, _ROWS_AT_ONCE = 4, 100_000


class Slider(NamedTuple):
    setting: str
    rule: Rule | None
    now: float | None
    value: float | None
    low: float
    high: float
    step: float
    bars: list[float]  # heights from 0 to 1
    rejected: int


class Crossing(NamedTuple):
    """Places in `signals`, those nearest to a new threshold first."""

    gained: np.ndarray
    lost: np.ndarray
    unmeasured: int  # the gained rows that lack the signal of a later rule


def _thresholds_now(version: Version) -> dict[str, float | None]:
    settings = dotted(version.manifest.settings)
    others = {name: settings[name] for name in _WITHOUT_SIGNAL if name in settings}
    return {rule.setting: rule.threshold for rule in version.rules} | others


def changed_thresholds(visit: Visit) -> dict[str, float | None]:
    """Only thresholds are taken from an address. Any other setting could name a plugin, and so run code."""
    changed = {}
    for setting, now in _thresholds_now(visit.version).items():
        if setting in visit.query and (value := _number(setting, visit.query[setting])) != now:
            changed[setting] = value
    return changed


def _number(setting: str, text: str) -> float | None:
    if not text:
        return None
    with suppress(ValueError):
        if abs(value := float(text)) < 1e15:
            return int(value) if value.is_integer() else value
    raise UserError(f"{setting} must be a number under 1e15, or empty to turn it off.")


def find_crossing(version: Version, changed: Thresholds) -> Crossing:
    """Applies all rules again to the rows on which a changed one now differs. Other verdicts stay as they are."""
    signals, before = version.signals, version.rules
    rules = [rule._replace(threshold=changed.get(rule.setting, rule.threshold)) for rule in before]
    distance, is_revoked = np.full(signals.rows, np.inf), np.zeros(signals.rows, bool)
    for old, new in zip(before, rules, strict=True):
        if old != new:
            values = signals.numbers(new.signal)
            crosses = old.breaks(values) != new.breaks(values)
            distance[crosses] = np.abs(values[crosses] - (old.threshold if new.threshold is None else new.threshold))
            # A recipe may give one rule's rejections several reasons, as `gui` does with its types B and D.
            is_its_verdict = (signals.numbers("value") == values) & (signals.numbers("threshold") == old.threshold)
            is_revoked |= is_its_verdict & signals.is_in("stage", [old.stage])
    places = np.flatnonzero(np.isfinite(distance))
    columns = signals.columns("stage", "reason", *(rule.signal for rule in rules))
    passes, unmeasured = np.zeros(len(places), bool), np.zeros(len(places), bool)
    for start in range(0, len(places), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        rows = columns.take(places[some])
        rows = rows.cast(pa.schema([("stage", pa.string()), ("reason", pa.string()), *list(rows.schema)[2:]]))
        rows = with_verdicts(rows, is_revoked[places[some]], {"stage": None, "reason": None})
        passes[some] = apply_rules(revoke_rules(rows, rules), rules)["stage"].is_null().to_numpy()
        for rule in rules:
            if rule.threshold and "unit" not in signals.schema.names:  # with several units, most rules judge others
                unmeasured[some] |= rows[rule.signal].is_null().to_numpy()
    was_kept, order = version.is_kept[places], np.argsort(distance[places], kind="stable")
    gained, lost = passes & ~was_kept, ~passes & was_kept
    return Crossing(places[order[gained[order]]], places[order[lost[order]]], int((gained & unmeasured).sum()))


def thresholds_page(visit: Visit) -> Response:
    version, changed = visit.version, changed_thresholds(visit)
    rules = {rule.setting: rule for rule in version.rules}
    version.signals.columns(*(rule.signal for rule in version.rules))
    rejected = {(stage.name, reason): n for stage in version.manifest.stages for reason, n in stage.reasons.items()}
    sliders = []
    for setting, now in _thresholds_now(version).items():
        value, rule = changed.get(setting, now), rules.get(setting)
        scale = _scale(version.signals.numbers(rule.signal), now, value) if rule else (0.0, 1.0, 0.01, [])
        count = rejected.get((rule.stage, rule.reason), 0) if rule else 0
        sliders.append(Slider(setting, rule, now, value, *scale, count))
    return visit.render("thresholds", sliders=sliders, **_estimate(visit))


def _scale(values: np.ndarray, *thresholds: float | None) -> tuple[float, float, float, list[float]]:
    """A range that holds most of the values and is fine enough around the thresholds, its step, and a histogram."""
    values = values[:: max(len(values) // _SAMPLED_ROWS, 1)]
    values, given = values[np.isfinite(values)], [value for value in thresholds if value is not None]
    low, middle, high = np.quantile(values, [0, 0.5, 0.98]).tolist() if len(values) else (0, 0, 0)
    low, high = min([low, 0, *given]), min(high, 4 * middle) if middle > 0 else high
    high = max([high, *(1.25 * value for value in given)])
    high = 1 if high <= low or (high > 0.5 and values.max(initial=0) <= 1 and max([0, *given]) <= 1) else high
    step = 10.0 ** math.floor(math.log10((high - low) / 50))
    if np.all(values == values.round()) and all(value == round(value) for value in given) and values.any():
        step = max(step, 1)
    low, high = math.floor(low / step) * step, math.ceil(high / step) * step
    counts, _ = np.histogram(values.clip(low, high), _BARS, (low, high))
    return low, high, step, np.sqrt(counts / max(counts.max(), 1)).round(3).tolist()


def _estimate(visit: Visit) -> dict[str, Any]:
    version, changed = visit.version, changed_thresholds(visit)
    kept_now, query = version.manifest.tables["kept"].rows, {name: _as_text(value) for name, value in changed.items()}
    if not changed:
        return {"changed": query, "kept_now": kept_now}
    try:
        settings = recipe_of(version.manifest, changed).settings if version.recipe else None
    except UserError as error:
        return {"changed": query, "kept_now": kept_now, "refusal": version.shown(error)}
    crossing = find_crossing(version, changed)
    signals = [rule.signal for rule in version.rules if rule.setting in changed]
    sides = {"gained": crossing.gained, "lost": crossing.lost}
    cards = {side: cards_at(visit, rows[:_CROSSING_SHOWN].tolist(), measures=signals) for side, rows in sides.items()}
    gained, lost = (int(version.is_final[rows].sum()) for rows in sides.values())
    # Where a document or an image crosses, only the recipe knows what that does to the rows made of it.
    is_countable = gained + lost == sum(map(len, sides.values())) and len(signals) == len(changed)
    return {
        "changed": query,
        "kept_now": kept_now,
        "kept": kept_now + gained - lost if is_countable else None,
        "crossing": crossing,
        "cards": cards,
        "command": settings and version.shown(command_for(version.output, version.manifest, settings)),
    }


def _as_text(value: float | None) -> str:
    return "" if value is None else str(value)


def estimate_part(visit: Visit) -> Response:
    return visit.render("estimate", **_estimate(visit))


def exact_part(visit: Visit) -> Response:
    """One forecast runs at a time, for memory's sake, and one that a later request has overtaken is not begun."""
    state, version = visit.state, visit.version
    state.latest_forecast = ticket = object()
    with state.forecasting:
        if state.latest_forecast is not ticket:
            return visit.render("exact", refusal="A later change took this one's turn.")
        pa.default_memory_pool().release_unused()
        try:
            tuning = Output(version.output, version.manifest).tune(changed_thresholds(visit))
        except UserError as error:
            return visit.render("exact", refusal=version.shown(error))
    return visit.render("exact", tuning=tuning)
