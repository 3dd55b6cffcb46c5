"""What the report of the pdf and benchmark flows counts in the signals table, and which rows it picks."""

from collections import Counter

import numpy as np
import pyarrow.compute as pc

from jori.schemas.pdf import QUESTION_TYPES
from jori.tasks.engine.report.summary import SignalsBatch, SummarySpec

PAGES_SHOWN = 16
_REASONING, _FALLBACKS, _OF_A_TYPE = 8, 4, 2
_OF_A_REASON = {"pii": 20, "pages": 4, "markdown": 4, "exclude": 4, "edu": 2, "questions": 2, "review": 2}
_TALLIED = ("kind", "type", "difficulty")


def _look(batch: SignalsBatch) -> None:
    staying = batch.where("unit", "documents") & batch.where("stage", None)
    batch.choose(("documents", ""), PAGES_SHOWN, staying)
    for stage, size in _OF_A_REASON.items():
        batch.choose_by_reason(stage, size, stage)

    # An item at the stage review has passed the verifier.
    verified = ~batch.where("unit", "documents") & (batch.where("stage", None) | batch.where("stage", "review"))
    attempts = batch.table["attempts"].filter(verified).combine_chunks()
    last = attempts.flatten().take(np.cumsum(pc.list_value_length(attempts).to_numpy()) - 1)
    for name in _TALLIED:
        batch.summary.tallies[name] = Counter(last.field(name).to_pylist())
    reasons = batch.table["reason"].filter(verified).to_pylist()
    batch.summary.tallies["standing"] = Counter(zip(last.field("type").to_pylist(), reasons, strict=True))

    def having(name: str, value: str) -> np.ndarray:
        found = verified.copy()
        found[verified] = pc.equal(last.field(name), value).to_numpy(zero_copy_only=False)
        return found

    chunks = batch.where("unit", "chunks")
    for kind, size in (("reasoning", _REASONING), ("basic", _FALLBACKS)):
        batch.choose(("verified", kind), size, chunks & having("kind", kind))
    items = ~chunks & ~batch.where("reason", "reviewer_rejected")
    for type in QUESTION_TYPES:
        batch.choose(("verified", type), _OF_A_TYPE, items & having("type", type))


SURVEY = SummarySpec(_look, ("unit", *(f"attempts.list.element.{name}" for name in _TALLIED)), spread_over="document")
