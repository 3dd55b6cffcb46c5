"""Says which variant is best, or that the runs cannot tell."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

from jori.schemas.manifest import Comparison, Verdict
from jori.tasks.ablation.plan import START
from jori.tasks.evaluation.compare import FAULTS, estimate

_NOT_RANKED = (*FAULTS, "gap")
_NAMED_RIVALS = 5


def give_verdicts(
    totals: Sequence[Comparison], scored: Mapping[str, Sequence[pa.Table]], same_as: Mapping[str, str]
) -> list[Verdict]:
    """One per benchmark and metric. `scored` has each variant's replies, a table per seed.

    The variant with the best mean wins if its paired difference from every other leaves out 0. Since all of those
    tests must pass, more variants do not make a false winner more likely, and no correction is applied.
    """

    @functools.cache
    def differences(variant: str, other: str) -> dict[tuple[str, str], dict[str, Any]]:
        rows = estimate(scored[variant], scored[other], 0)
        return {(row["benchmark"], row["metric"]): row for row in rows if row["group"] == "all"}

    ranked = [row for row in totals if row.variant not in (START, *same_as) and row.metric not in _NOT_RANKED]
    verdicts = []
    for benchmark, metric in dict.fromkeys((row.benchmark, row.metric) for row in ranked):
        alike = (row for row in ranked if (row.benchmark, row.metric) == (benchmark, metric))
        best, *others = sorted(alike, key=lambda row: row.value, reverse=metric != "loss")
        paired = {other.variant: differences(best.variant, other.variant)[benchmark, metric] for other in others}
        verdicts.append(_verdict(best, paired, [name for name, first in same_as.items() if first == best.variant]))
    return verdicts


def _verdict(best: Comparison, paired: Mapping[str, Mapping[str, Any]], equals: Sequence[str]) -> Verdict:
    """`paired` has the difference from each other variant, the runner-up first."""
    rivals = [name for name, row in paired.items() if best.seeds < 2 or not _leaves_out_zero(row)]
    if not paired:
        text = "Cannot tell. All variants keep the same rows, so there is nothing to compare."
    elif best.seeds < 2:
        text = f"Cannot tell. {best.variant} scored best, but with one seed that may be chance. Set `seeds`."
    elif rivals:
        more = f" and {len(rivals) - _NAMED_RIVALS} more" * (len(rivals) > _NAMED_RIVALS)
        text = (
            f"Cannot tell. {best.variant} has the best mean, but is not clearly better than "
            f"{'; '.join(rivals[:_NAMED_RIVALS])}{more}. {_difference(rivals[0], paired)}"
        )
    else:
        text = f"{best.variant} wins. {_difference(next(iter(paired)), paired)}"
    if paired and equals:
        text += f" These keep the same rows as {best.variant}: {'; '.join(equals)}."
    wins = bool(paired) and not rivals
    return Verdict(benchmark=best.benchmark, metric=best.metric, best=best.variant, wins=wins, rivals=rivals, text=text)


def _leaves_out_zero(row: Mapping[str, Any]) -> bool:
    return row["difference_low"] is not None and (row["difference_low"] > 0 or row["difference_high"] < 0)


def _difference(other: str, paired: Mapping[str, Mapping[str, Any]]) -> str:
    row = paired[other]
    ends = "" if row["difference_low"] is None else f" ({row['difference_low']:+.3f} to {row['difference_high']:+.3f})"
    return f"Its difference from {other} is {row['difference']:+.3f}{ends}."
