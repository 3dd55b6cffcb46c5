"""A pipeline's version names those of its steps."""

from collections.abc import Sequence
from pathlib import Path

from jori.infra import versions
from jori.infra.dotted import dotted
from jori.schemas.manifest import Manifest, Stage
from jori.schemas.pipeline import PipelineSettings
from jori.tasks.engine.publish import new_manifest, seal, version_id
from jori.tasks.engine.report.page import write_page
from jori.tasks.engine.run import Run
from jori.tasks.pipeline.steps import BASE_EVALUATION
from jori.tasks.pipeline.subflows import Done, take_over


def seal_pipeline(run: Run[PipelineSettings], done: Sequence[Done]) -> Manifest:
    parts = take_over(run, done)
    if manifest := versions.finished(run.output, version := version_id(run, parts)):
        return manifest
    manifest = new_manifest(run, version, [_summary(name, result) for name, _, result in done], {})
    manifest.parts, manifest.evaluation = parts, done[-1][2].evaluation
    manifest.base_evaluation = next((result.evaluation for name, _, result in done if name == BASE_EVALUATION), None)
    settings = dotted(run.settings.model_dump(mode="json", exclude_defaults=True))
    write_page(run.output, manifest, Path(__file__).with_name("report.html.jinja"), settings=settings, rule_anchors={})
    return seal(run, manifest, files={})


def _summary(name: str, manifest: Manifest) -> Stage:
    """A step's funnel as one stage, in the unit of its last stage."""
    stages = [stage for stage in manifest.stages if stage.unit == manifest.stages[-1].unit]
    kept, reasons = (
        stages[-1].entered - stages[-1].rejected,
        {stage.name: stage.rejected for stage in stages if stage.rejected},
    )
    rejected = sum(reasons.values())
    return Stage(name=name, unit=stages[-1].unit, entered=kept + rejected, rejected=rejected, reasons=reasons)
