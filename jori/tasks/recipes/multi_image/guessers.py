"""How well one could do on the kept multiple-choice questions from their options alone."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

COLUMNS = ("options", "right_option", "none_option", "shortened")
MARGIN = 0.05
_DEVIATIONS = 4  # among a few hundred questions, luck alone can pass the margin
GUESSERS = (
    'Pick "none" when it is offered',
    "Always the last option",
    "Always the first option",
    "Pick nothing when the list is one short",
)


def expected_hits(signals: pa.Table) -> Counter[str]:
    """By guesser, besides `questions` and `chance`. Where its rule says nothing, a guesser picks at random."""
    table = signals.filter(pc.and_(signals["options"].is_valid(), signals["stage"].is_null()))
    count, right, none = (table[name].fill_null(0).to_numpy() for name in COLUMNS[:3])
    at_random = (right > 0) / count
    hits = (
        np.where(none > 0, right == none, at_random),
        right == count,
        right == 1,
        np.where(table["shortened"].to_numpy() & (none == 0), right == 0, at_random),
    )
    sums = {name: own.sum() for name, own in zip(GUESSERS, hits, strict=True)} | {"chance": (1 / count).sum()}
    return Counter({name: float(own) for name, own in sums.items()} | {"questions": len(table)})


def warnings_about(hits: Mapping[str, float]) -> list[str]:
    questions = hits["questions"]
    return [
        f"The options give answers away: the rule '{name}' scores {hits[name] / questions:.1%}, and chance is "
        f"{hits['chance'] / questions:.1%}. Lower share, and leave options.shuffle and options.disguise on."
        for name in GUESSERS
        if hits[name] > hits["chance"] + max(MARGIN * questions, _DEVIATIONS * hits["chance"] ** 0.5)
    ]
