"""What other thresholds would keep in the reasoning flow, from a version's signals."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from jori.infra.errors import UserError
from jori.schemas.reasoning import ReasoningSettings
from jori.tasks.engine.lookup import read_rows
from jori.tasks.engine.rules import Reasons, Rule
from jori.tasks.engine.tune import Forecast
from jori.tasks.recipes.reasoning.rules import all_rules

Outcome = tuple[str | None, str | None]  # a stage and a reason
_KEPT: Outcome = None, None
_UNKNOWN = {
    "dedup": "{:,} more questions count as near-duplicates. Without them, the other questions on their images would be "
    "compared, composed and solved anew; those are counted as they are now.",
    "inconsistent": "{:,} composed problems would come back that have no rollouts. They are counted as passing, "
    "without traces.",
    "too_easy": "{:,} problems would come back whose traces were never written. Those traces are not counted.",
}


def decide_again(settings: ReasoningSettings, forecast: Forecast) -> None:
    output, manifest = forecast.output, forecast.manifest
    rules = all_rules(settings)
    forecast.allow_only(*(rule.setting for rule in rules))
    _refuse_what_was_not_measured(forecast.before, settings)
    reasons: dict[str, Reasons] = defaultdict(Counter)
    unknown: Counter[str | None] = Counter()
    for name in manifest.tables["signals"].files:
        dropped = set()  # a problem's traces follow it in its file
        for row in read_rows(f"{output}/{name}", ["id", "unit", "stage", "reason", *(rule.signal for rule in rules)]):
            if row["unit"] == "traces" and row["id"].rpartition("/")[0] in dropped:
                continue
            stored = row["stage"], row["reason"]
            outcome = _decide(rules, row)
            reasons[row["unit"]][outcome] += 1
            if outcome == _KEPT:
                unknown[row["reason"]] += 1
            elif outcome != stored:
                dropped.add(row["id"])
                unknown[outcome[0]] += 1
    sentences = [sentence.format(unknown[why]) for why, sentence in _UNKNOWN.items() if unknown[why]]
    forecast.reasons, forecast.unknown = reasons, sentences


def _refuse_what_was_not_measured(before: ReasoningSettings, after: ReasoningSettings) -> None:
    old, new = before.dedup.max_similarity, after.dedup.max_similarity
    if old != new and (old is None or new is None or new > old):
        raise UserError(
            "Stored signals can only tell what a lower dedup.max_similarity would keep, and only if the version was "
            "made with one. Use `jori run`."
        )


def _decide(rules: Sequence[Rule], row: dict[str, Any]) -> Outcome:
    """Only problems have the rules' signals, and only as far as they got."""
    for rule in rules:
        if row[rule.signal] is not None and rule.breaks(row[rule.signal]):
            return rule.stage, rule.reason
    return _KEPT if row["reason"] in {rule.reason for rule in rules} else (row["stage"], row["reason"])
