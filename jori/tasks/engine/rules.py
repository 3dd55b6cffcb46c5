"""Thresholds as data. Signals are measured once; rules decide from them, and the report draws them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pydantic import BaseModel


class Rule(NamedTuple):
    setting: str  # such as quality.min_words: the stage, then a bound
    signal: str
    reason: str
    threshold: float | None

    @property
    def stage(self) -> str:
        return self.setting.partition(".")[0]

    @property
    def is_minimum(self) -> bool:
        return ".min_" in self.setting

    def breaks(self, value: Any) -> Any:
        """For one value, or for each of an array."""
        if self.threshold is None:
            return np.zeros_like(value, bool)
        return value < self.threshold if self.is_minimum else value > self.threshold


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


def verdicts(signals: pa.Table, rules: Sequence[Rule]) -> dict[str, pa.Array]:
    """The columns stage, reason, value and threshold. A row with a `problem` is rejected at stage read."""
    broken, values = first_broken(signals, rules)
    unread = signals["problem"].is_valid().to_numpy()
    broken[unread] = -1
    rule = pa.array(broken, mask=broken < 0)
    stage = pa.array(np.where(unread, len(rules), broken), mask=(broken < 0) & ~unread)
    reasons = pa.array([rule.reason for rule in rules]).take(rule)
    return {
        "stage": pa.array([*(rule.stage for rule in rules), "read"]).take(stage),
        "reason": reasons.fill_null(signals["problem"].combine_chunks()),
        "value": pa.array(values, mask=broken < 0),
        "threshold": pa.array([rule.threshold for rule in rules], pa.float64()).take(rule),
    }


class Verdict(BaseModel):
    stage: str
    reason: str
    value: float | None = None
    threshold: float | None = None
    duplicate_of: str | None = None
    detail: str | None = None
