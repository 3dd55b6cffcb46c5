"""Thresholds as data. Signals are measured once; rules decide from them, and the funnel counts the verdicts."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel

from jori.schemas.manifest import Manifest, Stage

PLUGIN_STAGE, REWRITE_STAGE = "signals", "rewrite"
EXCLUDE_STAGE = "exclude"
OVERLAP_VERDICT = {"stage": EXCLUDE_STAGE, "reason": "benchmark_overlap"}
Reasons = Counter[tuple[str | None, str | None]]  # rows by stage and reason; both are None for the kept
ONLY_UNIT = ""  # stands for the unit of a recipe that counts one thing throughout


class Rule(NamedTuple):
    """A bound on a signal. A row that breaks it is rejected with `reason`."""

    setting: str  # such as quality.min_words: the stage, then a name that starts with min or max
    signal: str  # a column of the signals table
    reason: str
    threshold: float | None
    description: str = ""

    @property
    def stage(self) -> str:
        return self.setting.partition(".")[0] if "." in self.setting else "rules"

    @property
    def is_minimum(self) -> bool:
        return self.setting.rpartition(".")[2].startswith("min")

    def breaks(self, value: Any) -> Any:
        """For one value, or for each of an array."""
        if self.threshold is None:
            return np.zeros_like(value, bool)
        return value < self.threshold if self.is_minimum else value > self.threshold


class Verdict(BaseModel):
    stage: str
    reason: str
    value: float | None = None
    threshold: float | None = None
    duplicate_of: str | None = None
    detail: str | None = None


def stored_rules(manifest: Manifest) -> list[Rule]:
    return [Rule(**rule.model_dump()) for rule in manifest.rules or ()]


def first_broken(signals: pa.Table, rules: Sequence[Rule]) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the index of the first rule that it breaks (or -1) and its value there. A null breaks none."""
    broken, values = np.full(len(signals), -1), np.zeros(len(signals))
    for index, rule in reversed(list(enumerate(rules))):
        if rule.threshold is not None:
            signal = signals[rule.signal].to_numpy()
            breaks = rule.breaks(signal)
            broken[breaks], values[breaks] = index, signal[breaks]
    return broken, values


def passing(signals: pa.Table, rules: Sequence[Rule]) -> np.ndarray:
    return (first_broken(signals, rules)[0] < 0) & signals["problem"].is_null().to_numpy()


def apply_rules(signals: pa.Table, rules: Sequence[Rule]) -> pa.Table:
    """Sets the columns stage, reason, value and threshold of each row that has no stage yet and breaks a rule."""
    broken, values = first_broken(signals, rules)
    is_rejected = (broken >= 0) & signals["stage"].is_null().to_numpy()
    index = pa.array(broken, mask=~is_rejected)
    verdicts = {
        "stage": pa.array([rule.stage for rule in rules], pa.string()).take(index),
        "reason": pa.array([rule.reason for rule in rules], pa.string()).take(index),
        "value": pa.array(values),
        "threshold": pa.array([rule.threshold for rule in rules], pa.float64()).take(index),
    }
    return with_verdicts(signals, is_rejected, verdicts)


def revoke_rules(signals: pa.Table, rules: Sequence[Rule]) -> pa.Table:
    """Clears the verdicts that these rules gave, so that they can be applied again with other thresholds."""
    given = pc.binary_join_element_wise(signals["stage"], signals["reason"], "/")
    by_rule = np.zeros(len(signals), bool)
    for rule in rules:  # a plugin may have raised Reject with the same reason, and then there is no value
        has_reason = pc.equal(given, f"{rule.stage}/{rule.reason}").fill_null(False)
        by_rule |= pc.and_(has_reason, signals[rule.signal].is_valid()).to_numpy()
    return with_verdicts(signals, by_rule, dict.fromkeys(("stage", "reason", "value", "threshold")))


def with_verdicts(signals: pa.Table, where: np.ndarray, verdicts: Mapping[str, Any]) -> pa.Table:
    """Takes a value or an array per column. Columns that the table lacks are passed over."""
    for name in verdicts.keys() & set(signals.column_names):
        column = pc.if_else(pa.array(where, pa.bool_()), verdicts[name], signals[name])
        signals = signals.set_column(signals.schema.get_field_index(name), name, column)
    return signals


def count_reasons(verdicts: pa.Table) -> dict[str, Reasons]:
    """By the column `unit`, if there is one."""
    keys = [name for name in ("unit", "stage", "reason") if name in verdicts.column_names]
    reasons: dict[str, Reasons] = defaultdict(Counter)
    for row in verdicts.group_by(keys, use_threads=False).aggregate([([], "count_all")]).to_pylist():
        reasons[row.get("unit", ONLY_UNIT)][row["stage"], row["reason"]] = row["count_all"]
    return reasons


def funnel(stages: Mapping[str, str], reasons: Mapping[str, Reasons]) -> list[Stage]:
    """`stages` gives the unit that each stage counts, in order, and `reasons` is by unit."""
    by_unit = {unit: reasons.get(unit) or reasons.get(ONLY_UNIT) or Counter() for unit in stages.values()}
    remaining = {unit: counts.total() for unit, counts in by_unit.items()}
    result = []
    for name, unit in stages.items():
        commonest = sorted((-count, str(reason)) for (stage, reason), count in by_unit[unit].items() if stage == name)
        counts = {reason: -negated for negated, reason in commonest if negated}
        rejected = sum(counts.values())
        result.append(Stage(name=name, unit=unit, entered=remaining[unit], rejected=rejected, reasons=counts))
        remaining[unit] -= rejected
    return result
