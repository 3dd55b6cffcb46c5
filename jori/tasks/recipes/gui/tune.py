"""What other thresholds would keep in the gui flow, from a version's signals."""

from collections import Counter
from typing import Any

from jori.schemas.gui import GuiSettings
from jori.tasks.engine.lookup import read_rows
from jori.tasks.engine.rules import Reasons
from jori.tasks.engine.tune import Forecast
from jori.tasks.recipes.gui import verdicts
from jori.tasks.recipes.gui.balance import allowances
from jori.tasks.recipes.gui.verdicts import Decision

_COLUMNS = ("stage", "reason", "domain", "target", "unchecked", "std", "entropy", "first_point", "second_point")
_UNKNOWN = Decision(type="unknown")


def decide_again(settings: GuiSettings, forecast: Forecast) -> None:
    output, manifest = forecast.output, forecast.manifest
    forecast.allow_only("screenshot", "cross_check", "balance", "translate")
    reasons: Reasons = Counter()
    passing: Counter[str] = Counter()
    unknown = 0
    for name in manifest.tables["signals"].files:
        for row in read_rows(f"{output}/{name}", _COLUMNS):
            decision = _decide(settings, row)
            reasons[decision.stage, decision.reason] += 1
            unknown += decision is _UNKNOWN
            if row["domain"] and not decision.stage:
                passing[row["domain"]] += 1
    if surplus := sum(passing[domain] - count for domain, count in allowances(settings.balance, passing).items()):
        reasons.update({("balance", "surplus"): surplus, (None, None): -surplus})
    sentence = f"{unknown:,} samples would need a point that this version does not hold. They are counted as passing."
    forecast.reasons["samples"], forecast.unknown = reasons, [sentence] * bool(unknown)


def _decide(settings: GuiSettings, row: dict[str, Any]) -> Decision:
    if row["std"] is None:
        return Decision(row["stage"], row["reason"])
    if flaw := verdicts.too_plain(settings.screenshot, row["std"], row["entropy"]):
        return flaw
    label, first, second = row["target"], row["first_point"], row["second_point"]
    if label is None:
        return verdicts.OFF_SCREEN
    if row["unchecked"] or not settings.cross_check.enabled:
        return Decision()
    if first is None or (second is None and not verdicts.is_near(settings, label, first)):
        return _UNKNOWN
    decision = verdicts.classify(settings, label, first, second)
    was_refused = decision.reason == "unverified" and row["stage"] == "cross_check"
    return decision._replace(reason=row["reason"]) if was_refused else decision
