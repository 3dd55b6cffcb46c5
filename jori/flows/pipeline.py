"""Curate, train on the result and score the model, redoing only what changed."""

from jori.flows.catalog import declared_tables, settings_class
from jori.flows.skeleton import committing, step, subflow
from jori.infra.errors import within
from jori.schemas.manifest import Manifest
from jori.schemas.pipeline import PipelineSettings
from jori.tasks.engine.run import Run
from jori.tasks.evaluation.asking import settings_under
from jori.tasks.pipeline.learning import evaluations, training
from jori.tasks.pipeline.steps import plan_steps, sparing_benchmarks
from jori.tasks.pipeline.version import seal_pipeline


@committing
def make_version(run: Run[PipelineSettings]) -> Manifest:
    steps = plan_steps(run.source.given, run.output, run.settings, settings_class, declared_tables)
    curated = []
    for planned in steps:
        with within(f"the step {planned.name}", planned.prefix):
            settings = sparing_benchmarks(planned, steps, run.output, run.settings)
            curated.append(subflow(planned.name, planned.flow, planned.source, planned.output, settings))
    done = [*curated, subflow("train", "train", None, f"{run.output}/train", training(run, curated))]
    for name, scoring in evaluations(run, curated, done[-1]).items():
        with settings_under("evaluate"):
            done.append(subflow(name, "evaluate", None, f"{run.output}/{name}", scoring))
    return step(seal_pipeline, run, done)
