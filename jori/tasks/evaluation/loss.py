"""The metric `loss`, on the held-out rows of a flow's OUTPUT."""

import math
from collections import Counter
from contextlib import closing
from typing import Any

from jori.infra import storage
from jori.infra.concurrency import run_loop
from jori.infra.errors import UserError
from jori.schemas.evaluate import EvaluateSettings
from jori.tasks.engine.run import Run
from jori.tasks.evaluation.reading import unique
from jori.tasks.evaluation.scoring import listed
from jori.tasks.evaluation.setup import Setup

_MEASURER = "jori.tasks.training.held_out_loss:HeldOutLoss"


def measure_losses(run: Run[EvaluateSettings], setup: Setup) -> list[dict[str, Any]]:
    """Measures each OUTPUT's held-out loss, as rows of the table `replies`."""
    if not setup.suite.losses:
        return []
    model, split, rows = setup.model, run.settings.held_out, []
    most = min(split.rows, run.settings.limit or split.rows)
    revision, trained_on = (
        None if model.is_folder else model.role.revision,
        list(map(storage.absolute, run.settings.trained_on)),
    )
    with closing(run.runner.host(_MEASURER, model.name, revision, trained_on)) as host:
        for name, benchmark in setup.suite.losses.items():
            measured = run_loop(host.call("measure", benchmark.given.source, split.share, split.seed, most, split.by))
            if not any(row["tokens"] for row in measured):
                raise UserError(
                    f"No row of {benchmark.given.source} is held out. Raise held_out.share; 1 takes all rows that the "
                    "model was not trained on."
                )
            if not all(math.isfinite(row["loss"]) for row in measured):
                from jori.infra.models.loading import not_finite

                raise not_finite(model.name, f"its loss on {benchmark.given.source} is")
            taken = Counter[str]()
            rows += [
                {
                    "benchmark": name,
                    "id": unique(row["id"], taken),
                    "subject": str(row["subject"]),
                    "groups": [],
                    "parsed": True,
                    "score": row["loss"] / row["tokens"],
                    "scores": listed({"loss": (row["loss"], row["tokens"])}),
                }
                for row in measured
                if row["tokens"]
            ]
    return rows
