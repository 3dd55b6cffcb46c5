"""Writes the tables, report and manifest of a finished training, and makes it the current version."""

import itertools
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from jori.infra import storage, versions
from jori.infra.dotted import dotted
from jori.infra.hashing import code_version
from jori.infra.overrides import settings_fields
from jori.schemas.base import FlowSettings
from jori.schemas.lineage import Lineage
from jori.schemas.manifest import Manifest, Stage, Table, TrainedOn, Training, Work
from jori.tasks.engine.report.charts import curve
from jori.tasks.engine.report.page import write_page
from jori.tasks.training.checkpoints import last_progress
from jori.tasks.training.job import Job, Progress, StepRow
from jori.tasks.training.models import model_folder
from jori.tasks.training.preparation import TrainingRun
from jori.tasks.training.reuse import JOB_FILE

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
        title: curve(
            [(value["stage"], value["step"], value[name]) for value in values if value[name] is not None], job.steps
        )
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


_STEPS = pa.schema(
    (name, pa.int64() if name in ("step", "stage", "tokens") else pa.float64()) for name in StepRow.model_fields
)
_HELD_OUT = pa.schema(_STEPS.field(name) for name in _STEPS.names if name.startswith(("step", "stage", "held_out_")))


def commit_training(run: TrainingRun) -> Manifest:
    """Returns this run's manifest, which for a version made earlier differs in the work done."""
    this_run = {"work": Work(), "warnings": run.warnings, **settings_fields(run.job.settings)}
    manifest = run.finished.model_copy(update=this_run) if run.finished else _seal(run)
    versions.commit(run.job.output, manifest, run.head)
    return manifest


def _seal(run: TrainingRun) -> Manifest:
    job = run.job
    progress = last_progress(job)
    assert progress, "the last step leaves a checkpoint"
    steps = [row for row in progress.steps if row.loss is not None]
    held_out = [row for row in progress.steps if row.held_out]
    last_stage = [row.held_out for row in held_out if row.stage == steps[-1].stage] or [{}]
    changes = {name: (last_stage[0][name], after) for name, after in last_stage[-1].items()}
    files, model = versions.files_of(job.output, job.version), model_folder(job.version)
    if idle := sorted({row.stage + 1 for row in steps} - {row.stage + 1 for row in steps if row.grad_norm}):
        run.warnings.append(
            f"Stage {idle[0]} learned nothing. In GRPO that means that the replies to each problem all had one reward: "
            "train by SFT first, or raise grpo.max_tokens."
        )
    skipped = dict(progress.skipped.most_common())
    if lost := {reason: count for reason, count in skipped.items() if reason != "not_checkable"}:
        counts = ", ".join(f"{reason} {count:,}" for reason, count in lost.items())
        run.warnings.append(
            " ".join([f"Of {progress.samples:,} rows read, some were skipped: {counts}.", *progress.causes])
        )
    if progress.shortened:
        run.warnings.append(
            f"Of {progress.samples:,} rows read, {progress.shortened:,} lost their last exchanges to max_length."
        )
    manifest = Manifest(
        flow="train",
        version=job.version,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        source=", ".join(dict.fromkeys(dataset.source for dataset in job.plan.datasets)),
        **settings_fields(job.settings),
        stages=_funnel(progress),
        tables={
            "steps": _write_table(job, "steps", _STEPS, steps),
            "held_out": _write_table(job, "held_out", _HELD_OUT, held_out),
        },
        work=Work(measured=progress.samples),
        report=f"versions/{job.version}/report.html",
        warnings=run.warnings,
        training=Training(
            model=model,
            model_files=sorted(
                name for name in files if name.startswith(f"{model}/") and not name.endswith(".partial")
            ),
            base_model=job.model.name,
            base_revision=job.model.revision,
            datasets=[TrainedOn.model_validate(dataset, from_attributes=True) for dataset in job.plan.datasets],
            tokens=sum(row.tokens or 0 for row in steps),
            loss=steps[-1].loss,
            held_out_loss=changes.get("held_out_loss"),
            held_out_margin=changes.get("held_out_margin"),
            held_out_reward=changes.get("held_out_reward"),
            tensorboard=job.board if any(name.startswith(f"{job.board}/") for name in files) else None,
        ),
    )
    storage.write(f"{job.output}/versions/{job.version}/{JOB_FILE}", job.model_dump_json().encode())
    write_report(job, manifest, progress.steps)
    versions.seal(job.output, manifest, Lineage(code=code_version(), inputs={}, files={}))
    return manifest


def _funnel(progress: Progress) -> list[Stage]:
    """Packing reads ahead, so the last rows that a stage reads are never trained on."""
    skipped, unused = progress.skipped, sum(progress.read_ahead.values())
    entered, reasons = progress.samples, dict(skipped.most_common())
    read = Stage(name="read", unit="rows", entered=entered, rejected=skipped.total(), reasons=reasons)
    entered, reasons = entered - read.rejected, {"read_ahead": unused} if unused else {}
    return [read, Stage(name="train", unit="rows", entered=entered, rejected=unused, reasons=reasons)]


def _write_table(job: Job, table: str, schema: pa.Schema, rows: Sequence[StepRow]) -> Table:
    name, sink = f"versions/{job.version}/{table}/00000.parquet", pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist([row.model_dump() for row in rows], schema), sink, compression="zstd")
    storage.write(f"{job.output}/{name}", memoryview(sink.getvalue()))
    return Table(rows=len(rows), files=[name])
