"""Train and score variants of one run side by side."""

from jori.flows.skeleton import committing, step, subflow
from jori.schemas.ablation import AblationSettings
from jori.schemas.manifest import Manifest
from jori.tasks.ablation.plan import START, Variant, comparable_variants, evaluation, list_variants, start_evaluation
from jori.tasks.ablation.version import Trial, seal_ablation
from jori.tasks.engine.run import Run
from jori.tasks.evaluation.asking import settings_under


@committing
def make_version(run: Run[AblationSettings]) -> Manifest:
    listed = list_variants(run.source.given, run.settings)
    settings, variants = step(comparable_variants, run.output, run.settings, listed)
    with settings_under("evaluate"):
        start = subflow(START, "evaluate", None, *start_evaluation(run.output, settings, variants))
        trials = [try_out(run.output, settings, variant, seed) for seed in settings.all_seeds for variant in variants]
    return step(seal_ablation, run, start, trials)


def try_out(output: str, settings: AblationSettings, variant: Variant, seed: int) -> Trial:
    name, model = f"{variant.name}, seed {seed}", variant.output(output, seed, "train")
    trained = subflow(name, "train", None, model, variant.seeded(settings, seed))
    scored = subflow(name, "evaluate", None, variant.output(output, seed, "evaluate"), evaluation(settings, model))
    return Trial(variant.name, trained, scored)
