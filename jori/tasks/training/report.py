"""The report of the train flow."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jori.infra.dotted import dotted
from jori.schemas.base import FlowSettings
from jori.schemas.manifest import Manifest
from jori.tasks.engine.report.charts import curve
from jori.tasks.engine.report.page import write_page
from jori.tasks.training.job import Job, StepRow

_CURVES = {
    "loss": "Loss",
    "held_out_loss": "Held-out loss",
    "margin": "Preference margin",
    "held_out_margin": "Held-out preference margin",
    "reward": "Reward",
    "held_out_reward": "Held-out reward",
    "accuracy": "Accuracy",
    "held_out_accuracy": "Held-out accuracy",
    "reply_tokens": "Tokens in a reply",
    "kl": "KL divergence from the first model",
    "grad_norm": "Gradient norm, before clipping",
    "learning_rate": "Learning rate",
    "speed": "Tokens a second",
}


def write_report(job: Job, manifest: Manifest, rows: Sequence[StepRow]) -> None:
    values: list[dict[str, Any]] = [
        dict(row) | {"speed": row.tokens and row.seconds and row.tokens / row.seconds} for row in rows
    ]
    curves = {
        title: curve([(one["stage"], one["step"], one[name]) for one in values if one[name] is not None], job.steps)
        for name, title in _CURVES.items()
    }
    write_page(
        job.output,
        manifest,
        Path(__file__).with_name("report.html.jinja"),
        settings=dotted(job.settings.model_dump(mode="json", exclude=FlowSettings.OPERATIONAL)),
        curves=curves,
        stages=job.plan.stages,
        ends=list(itertools.accumulate(stage.steps for stage in job.plan.stages)),
        seconds=sum(row.seconds or 0 for row in rows),
        rule_anchors={},
    )
