"""Curate, train and score variants of one run side by side."""

from collections.abc import Iterator

from jori.flows.catalog import declared_tables, settings_class
from jori.flows.skeleton import committing, replacing_current, step, subflow
from jori.infra.errors import within
from jori.schemas.ablation import AblationSettings
from jori.schemas.manifest import Manifest
from jori.tasks.ablation.curation import CurationPlan, final_settings, plan_curation, with_curated_data
from jori.tasks.ablation.plan import START, Variant, comparable_variants, evaluation, list_variants, start_evaluation
from jori.tasks.ablation.version import Trial, seal_ablation
from jori.tasks.engine.run import Run
from jori.tasks.evaluation.asking import settings_under
from jori.tasks.pipeline.subflows import Done


@committing
def make_version(run: Run[AblationSettings]) -> Manifest:
    listed = list_variants(run.source.given, run.settings, settings_class)
    plan = plan_curation(run.source.given, run.output, run.settings, listed, settings_class, declared_tables)
    curated = with_curated_data(run, listed, plan, list(curate(run, plan)))
    settings, variants = step(comparable_variants, run.output, curated.settings, curated.to_train)
    with settings_under("evaluate"):
        start = subflow(START, "evaluate", None, *start_evaluation(run.output, settings, variants))
        trials = [try_out(run.output, settings, variant, seed) for seed in settings.all_seeds for variant in variants]
    return step(seal_ablation, run, curated, start, trials)


def curate(run: Run[AblationSettings], plan: CurationPlan) -> Iterator[Done]:
    for planned in plan.runs:
        name, (_, flow, source, output, *_) = planned.name, planned.step
        with within(f"the step {name}", planned.step.prefix), replacing_current(plan.becomes_current(planned)):
            done = subflow(name, flow, source, output, final_settings(run, plan, planned))
        yield done


def try_out(output: str, settings: AblationSettings, variant: Variant, seed: int) -> Trial:
    name, model = f"{variant.name}, seed {seed}", variant.output(output, seed, "train")
    trained = subflow(name, "train", None, model, variant.seeded(settings, seed))
    scored = subflow(name, "evaluate", None, variant.output(output, seed, "evaluate"), evaluation(settings, model))
    return Trial(variant.name, trained, scored)
